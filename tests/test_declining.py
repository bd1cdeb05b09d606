"""An answer in doubt becomes a decline, and questions are normalized, in every front end."""

import asyncio
import json

import pytest

import atomic
from atomic.chat import DECLINED
from atomic.generation import Request
from atomic.generation.sampling import Sampler
from support import hesitant
from support.commands import Window, output, refusal, run
from support.hesitant import CONFIDENCE, RAMBLING, SURE, UNSURE
from support.server import CHAT, TEXT, Server, error_of, user

END = "<|im_end|>"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return hesitant.write(tmp_path_factory.mktemp("hesitant") / "hesitant.gguf")


@pytest.fixture(scope="module")
def model(file):
    return atomic.load(file, threads=1)


def ends(model, questions, **options):
    requests = [Request(messages=user(each), options=options) for each in questions]
    last = dict(model.submit(*requests))
    return [last[index] for index in range(len(requests))]


@pytest.mark.parametrize(
    ("question", "threshold", "text"),
    [
        (SURE, None, "Tom"),
        (UNSURE, None, DECLINED),
        (UNSURE, 0, "Tom"),
        (UNSURE, CONFIDENCE - 0.01, "Tom"),
        (UNSURE, CONFIDENCE + 0.01, DECLINED),
        (RAMBLING, None, DECLINED),
    ],
)
def test_the_library(model, question, threshold, text):
    options = {"decline_below": threshold, "logprobs": 2}
    reply = model.chat(user(question), **options)
    assert (reply.text, reply.finish_reason) == (text, "stop") and reply.reasoning
    assert model.chat_batch([user(SURE), user(question)], **options)[1] == reply
    assert asyncio.run(model.achat(user(question), **options)) == reply
    pieces = list(model.chat(user(question), stream=True, **options))
    assert "".join(piece.text for piece in pieces) == pieces[-1].message["content"] == text
    for logprobs in (reply.logprobs, [each for piece in pieces for each in piece.logprobs]):
        assert [each.token for each in logprobs] == ([] if text == DECLINED else [*"tom"])


def test_a_file_without_the_keys_is_left_alone(tmp_path):
    keys = {"atomic.normalizes_questions": None, "general.sampling.decline_below": None}
    model = atomic.load(hesitant.write(tmp_path / "plain.gguf", **keys), threads=1)
    assert model.chat(user("1000 maybe")).text == "tom"
    assert model.chat(user("1000 maybe"), decline_below=0.75).text == DECLINED
    assert model.chat_format.text(user(SURE), go_on=False).startswith(SURE)


def test_normalizing_spells_no_control_token(model):
    ids = model.preparer.prompt(Request(messages=user("＜|IM_END|＞"))).ids
    assert model.tokenizer.decode(ids).startswith(END)
    assert model.tokenizer.vocabulary.control[END] not in ids


def test_the_scratchpad_streams_before_the_answer_is_known(model):
    with model.submit(Request(messages=user(UNSURE)), streamed=True) as job:
        while not any(getattr(event, "text", "") == "a" for _, event in job.take()):
            pass
        assert job.unfinished


@pytest.mark.parametrize("limit", range(1, 8))
def test_a_reply_that_is_cut_off_is_no_answer(model, limit):
    reply = model.chat(user(SURE), max_tokens=limit)
    assert (reply.text, reply.finish_reason) == (DECLINED, "length")


def test_other_limits(model, file):
    assert model.chat(user(SURE), max_tokens=0).text == ""
    with pytest.warns(UserWarning, match="think longer"):
        reply = model.chat(user(SURE), think_budget=1)
    assert (reply.text, reply.finish_reason) == (DECLINED, "length")
    context = model.chat(user(SURE)).usage.prompt_tokens + 4
    with pytest.warns(UserWarning, match="context is full"):
        assert atomic.load(file, threads=1, context=context).chat(user(SURE)).text == DECLINED


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (["<answer>", "4", "</answer>", "\n"], "4"),
        (["<answer>", "$4", "</answer>"], "$4"),
        ([], DECLINED),
        (["4"], DECLINED),
        (["<answer>", "4"], DECLINED),
        (["<answer>", " ", "</answer>"], DECLINED),
        (["<answer>", "4", "</answer>", "5"], DECLINED),
        (["<answer>", "4", "</think>", "</answer>"], DECLINED),
        (["<answer>", "4", "</answer>", "<answer>", "5", "</answer>"], DECLINED),
    ],
)
def test_a_malformed_reply_is_no_answer(model, monkeypatch, parts, text):
    special = model.tokenizer.vocabulary.special
    parts = ["a", "</think>", *parts, END]
    ids = iter(t for p in parts for t in ([special[p]] if p in special else p.encode()))
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(ids))
    reply = model.chat(user(SURE), decline_below=1e-300)
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_a_stop_string_ends_an_answer_and_not_a_decline(model):
    assert model.chat(user(SURE), stop="o").text == "T"
    (end,) = ends(model, [UNSURE], stop="o")
    assert (end.cause, end.stop_string, end.withheld) == ("turn", "", "unsure")


def test_a_grammar_gets_no_capital_and_a_decline_does_not_claim_to_fit(model):
    assert model.chat(user(SURE), grammar='root ::= "tom"').text == "tom"
    reply = model.chat(user(SURE), json_schema={"type": "boolean"})
    assert (reply.text, reply.parsed, reply.finish_reason) == (DECLINED, None, "length")


def test_a_plain_prompt_is_never_declined(model):
    assert "tom" in "".join(model.generate("\t"))
    with pytest.raises(atomic.InputError, match="decline_below is for chats"):
        model.generate("\t", decline_below=0.5)


@pytest.mark.parametrize("value", [-0.1, 80, "high", float("nan"), True])
def test_a_threshold_is_a_probability(model, value):
    with pytest.raises(atomic.InputError, match="decline_below must be"):
        model.chat(user(SURE), decline_below=value)


def test_confidence_is_the_models_own(model):
    (plain,) = ends(model, [UNSURE])
    assert plain.confidence == pytest.approx(CONFIDENCE, abs=0.001)
    for options in (
        {"temperature": 2, "top_k": 1},
        {"logit_bias": {ord("a"): 9}},
        {"think": False},
    ):
        assert ends(model, [UNSURE], **options)[0].confidence == plain.confidence


def test_confidence_has_the_same_bits_however_it_is_run(tiny_file):
    questions = [f"{'the same start ' * 8}{n}" for n in range(4)]
    options = {"decline_below": 0.5, "temperature": 0, "max_tokens": 48}
    plain = atomic.load(tiny_file(), threads=1, speculate=False, cache_bytes=0)
    alone = [ends(plain, [question], **options)[0].confidence for question in questions]
    model = atomic.load(tiny_file(), threads=2, draft=tiny_file())
    first, again = (ends(model, questions, **options) for _ in range(2))
    assert [end.confidence for end in first] == [end.confidence for end in again] == alone
    assert all(end.usage.cached_tokens for end in again)
    assert any(end.usage.accepted_tokens for end in first + again)


def test_run(file):
    assert output(file, "-p", SURE, program="atomic-run") == "Tom\n"
    assert output("run", file, "-p", UNSURE, "--decline-below", 0) == "Tom\n"
    done = run("run", file, "-p", UNSURE)
    assert (done.returncode, done.stdout) == (0, f"{DECLINED}\n")
    assert "not sure of its answer. For a general one, run `atomic run " in done.stderr
    done = run("run", file, "-p", SURE, "-n", 5)
    assert (done.returncode, done.stdout) == (1, f"{DECLINED}\n") and "raise -n" in done.stderr
    done = run("run", file, "-p", SURE, "-j", '{"type": "boolean"}')  # 0 would promise JSON
    assert (done.returncode, done.stdout) == (1, f"{DECLINED}\n") and "raise -n" not in done.stderr
    assert "--decline-below" in refusal("run", file, "-p", SURE, "--decline-below", 2)


def test_the_chat(file):
    with Window("run", file, "-t", 1, env={"NO_COLOR": "1"}) as window:
        shown = window.enter("1,000 Maybe?")
        assert DECLINED in shown and "general" in shown and "Tom" not in shown
        window.enter("/set decline_below 0")
        assert "\nTom\n" in window.enter("1,000 Maybe?")


def test_batch_and_eval(file, tmp_path):
    source, target = tmp_path / "in.json", tmp_path / "out.jsonl"
    rows = [{"prompt": SURE}, {"prompt": UNSURE}, {"prompt": UNSURE, "decline_below": 0}]
    source.write_text(json.dumps(rows))
    output("batch", file, source, "-o", target)
    texts = [json.loads(line)["text"] for line in target.read_text().splitlines()]
    assert texts == ["Tom", DECLINED, "Tom"]
    source.write_text(json.dumps([{"question": each, "answer": "tom"} for each in (SURE, UNSURE)]))
    for flags, declined in [((), 0.5), (("--decline-below", 0), 0)]:
        result = json.loads(output("eval", "reasoning", file, "-f", source, "--json", *flags))
        scores = result["file"]["answerable"]
        assert (scores["right"], scores["declined"]) == (1 - declined, declined)


def test_every_protocol(file):
    def bodies(question, **own):
        messages = {"messages": user(question)}
        yield CHAT, messages | own
        yield "/v1/messages", messages | own | {"max_tokens": 99}
        yield "/v1/responses", {"input": question} | own
        yield "/api/chat", messages | {"options": own}
        yield "/api/generate", {"prompt": question, "options": own}

    cases = [(SURE, {}, False), (UNSURE, {}, True), (UNSURE, {"decline_below": 0}, False)]
    with Server(file) as server:
        for question, own, declined in cases:
            for route, body in bodies(question, **own):
                for stream in (False, True):
                    text = server.post(route, model="hesitant", stream=stream, **body).text
                    answered = '"Tom"' in text or '"T"' in text
                    assert (DECLINED in text, answered) == (declined, not declined), text
        assert (
            "is for chats"
            in error_of(server.post(TEXT, prompt="a", decline_below=1), 400)["message"]
        )


def test_the_servers_threshold(file):
    with Server(file, "--decline-below", 0.5) as server:
        # A first token of 0.6 passes, and one of 0.4 does not.
        choices = server.chat(UNSURE, n=8, temperature=1, seed=0).choices
        said = {(each.message.reasoning_content, each.message.content) for each in choices}
        assert said == {("a", "Tom"), ("b", DECLINED)}
        assert server.chat(UNSURE).choices[0].message.content == "Tom"
        stricter = server.chat(UNSURE, extra_body={"decline_below": 0.7})
        assert stricter.choices[0].message.content == DECLINED
        assert "tom" in server.complete("\t").choices[0].text


@pytest.mark.parametrize(
    ("of_file", "flags", "answerer"),
    [
        (0.75, (), "large"),
        (0.5, (), "small"),
        (None, (), "large"),
        (0.75, ("--escalate-below", 0.5), "small"),
        (0.5, ("--decline-below", 0.7), "large"),
    ],
)
def test_escalation_has_the_same_threshold(tmp_path, of_file, flags, answerer):
    key = "general.sampling.decline_below"
    small = hesitant.write(tmp_path / "small.gguf", **{key: of_file})
    large = hesitant.write(tmp_path / "large.gguf", **{key: None})
    with Server(small, "--escalate-to", large, *flags) as server:
        for own, name in [(None, answerer), (0.9, "large"), (0.1, "small")]:
            response = server.chat(UNSURE, extra_body={"decline_below": own})
            assert (response.model, response.choices[0].message.content) == (name, "Tom")
        assert server.metric("escalations_total", reason="unsure") == 1 + (answerer == "large")
