"""The scratchpad and the answer stay apart."""

import random

import pytest

import atomic
from atomic.generation.sampling import Sampler
from support import constraints, tiny
from support.chats import REWRITING, user

HELLO = [user("hello")]
END = "<|im_end|>"


@pytest.fixture
def saying(tmp_path, monkeypatch):
    """Gives a model that says the parts in turn: each a special token, or else plain letters."""

    def load(*parts, template=tiny.CHATML, tokens=("</think>",), kind=constraints.USER_DEFINED):
        blueprint = constraints.blueprint(template, tokens, kind)
        if "</think>" not in tokens:
            blueprint.keys["tokenizer.ggml.tokens"][258] = "<other>"
        model = constraints.load(blueprint, tmp_path)
        special = model.tokenizer.vocabulary.special
        ids = iter(t for p in parts for t in ([special[p]] if p in special else p.encode()))
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(ids))
        return model

    return load


def test_a_stop_string_applies_to_the_answer_alone(saying):
    reply = saying("<think>", "a. b.", "</think>", "\n\n42. More", END).chat(
        HELLO, stop=[".", "\n"]
    )
    assert (reply, reply.finish_reason) == (atomic.Reply("42", "a. b."), "stop")


def test_a_turn_that_ends_in_the_scratchpad_goes_on_to_an_answer(saying):
    reply = saying("hm", END, "42", END, template=REWRITING).chat(HELLO)
    assert (reply, reply.finish_reason) == (atomic.Reply("42", "hm"), "stop")


@pytest.mark.parametrize("ending", [[END, END], ["</think>", "\n", END]])
def test_a_scratchpad_without_an_answer_is_no_finished_reply(saying, ending):
    with pytest.warns(UserWarning, match="no answer"):
        reply = saying("<think>", "hm", *ending).chat(HELLO)
    assert (reply, reply.finish_reason) == (atomic.Reply("", "hm"), "length")


def test_the_letters_of_a_tag_that_is_a_token_are_text(saying):
    model = saying("<think>", "it ends with </think> always", "</think>", "x ", "</think>", END)
    assert model.chat(HELLO) == atomic.Reply("x </think>", "it ends with </think> always")


def test_tags_that_only_the_template_knows_count_as_letters(saying):
    model = saying("a </think> b", END, template=REWRITING, tokens=())
    assert model.chat(HELLO) == atomic.Reply("b", "a")


@pytest.mark.parametrize("text", ["<answer>42</answer> is the tag", "<think>a</think> is the tag"])
def test_a_model_without_the_convention_keeps_its_text(saying, text):
    assert saying(text, END, tokens=()).chat(HELLO) == atomic.Reply(text)


def test_mistrals_control_tokens(saying):
    parts = "[THINK]", "a", "[/THINK]", "b", END
    model = saying(*parts, tokens=("[THINK]", "[/THINK]"), kind=constraints.CONTROL)
    reply = model.chat(HELLO, logprobs=0)
    assert reply == atomic.Reply("b", "a") and [each.token for each in reply.logprobs] == ["b"]


@pytest.mark.parametrize("opened", [False, True])
def test_gemma_4s_channel_name_is_no_part_of_its_thought(saying, opened):
    template = REWRITING.replace("<think>", "<|channel>thought") if opened else tiny.CHATML
    parts = ["<|channel>", "thought\n"] * (not opened) + ["thoughts", "<channel|>", "b", END]
    model = saying(*parts, template=template, tokens=("<|channel>", "<channel|>"))
    assert model.chat(HELLO) == atomic.Reply("b", "thoughts")


@pytest.mark.parametrize(
    ("options", "thought"), [({"think_budget": 3}, "aba"), ({"think": False}, "")]
)
def test_a_budget_closes_the_scratchpad(saying, options, thought):
    model = saying(thought, "z", END, template=REWRITING)
    assert model.chat(HELLO, **options) == atomic.Reply("z", thought)


@pytest.fixture(scope="module")
def bundled():
    return atomic.load(threads=1)


def test_the_bundled_model_with_a_stop_string(bundled):
    assert bundled.chat([user("What is 347 times 26?")], stop=["."]).text == "9022"


@pytest.mark.parametrize("off", [{"think": False}, {"think_budget": 0}])
def test_the_bundled_model_is_right_without_showing_its_scratchpad(bundled, off):
    rng = random.Random(0)
    pairs = [(rng.randrange(100), rng.randrange(100)) for _ in range(20)]
    replies = bundled.chat_batch([[user(f"What is {a} plus {b}?")] for a, b in pairs], **off)
    assert replies == [atomic.Reply(str(a + b)) for a, b in pairs]


def test_the_bundled_model_does_not_guess_when_its_budget_is_spent(bundled):
    with pytest.warns(UserWarning, match="no answer"):
        reply = bundled.chat([user("What is 347 times 26?")], think_budget=9, decline_below=0)
    assert (reply.text, reply.finish_reason) == ("", "length")


def test_the_bundled_model_ends_even_in_a_loop(bundled):
    endings = dict.fromkeys(bundled.tokenizer.vocabulary.endings, -1000)
    reply = bundled.chat([user("What is 1 plus 1?")], logit_bias=endings, think=False)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 8192)
