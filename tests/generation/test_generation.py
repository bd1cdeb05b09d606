from array import array

import numpy as np
import pytest

import atomic
from atomic import _kernels
from atomic.generation import End, Request, SamplingParams
from atomic.generation.sampling import Sampler
from support import tiny

HELLO = [{"role": "user", "content": "hello"}]
END = 257


@pytest.fixture
def model(family, tiny_file):
    return atomic.load(tiny_file(family))


@pytest.fixture
def saying(tmp_path):
    """Loads a llama model that follows `>` with these tokens."""

    def load(*tokens, **options):
        script = [ord(">"), *tokens]
        return atomic.load(
            tiny.scripted(tiny.llama(), script).write(tmp_path / "m.gguf"), **options
        )

    return load


def text(model, prompt="the", **options):
    return "".join(model.generate(prompt, **options))


def test_greedy_generation_follows_the_logits(tiny_file):
    model = atomic.load(tiny_file("llama"))
    ids = model.tokenizer.encode("the")
    for _ in range(12):
        ids.append(int(model.session().feed(ids).argmax()))
    assert "the" + text(model, max_tokens=12, temperature=0) == model.tokenizer.decode(ids)


def test_a_seed_repeats_and_seeds_differ(model):
    first, again, other = (text(model, max_tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_characters_arrive_whole(saying):
    model = saying(*"ç€👍".encode(), END)
    assert list(model.generate(">")) == ["ç", "€", "👍"]
    assert list(model.generate(">", max_tokens=4)) == ["ç"]


def test_bytes_that_make_no_character_are_marked(saying):
    assert text(saying(0xFF, ord("a"), 0xC5, END), ">") == "\ufffda\ufffd"


def test_control_tokens_are_silent_and_the_end_of_turn_stops(saying):
    assert text(saying(ord("a"), 256, ord("b"), END, ord("c")), ">") == "ab"


def test_stop_strings_span_tokens(saying):
    model = saying(*b"abcdef", END)
    assert text(model, ">", stop="cde") == "ab"
    assert text(model, ">", stop=["cdx", "fg"]) == "abcdef"


def test_limits(saying):
    assert text(saying(*b"abcdef", END), ">", max_tokens=0) == ""
    assert text(saying(*b"abcdef", END), ">", max_tokens=3) == "abc"
    with pytest.warns(UserWarning, match="context is full"):
        assert text(saying(*b"abcdef", END, context=4), ">") == "abcd"


def test_spare_embedding_rows_are_never_sampled(tmp_path):
    spare = len(tiny.ATOMIC_TOKENS) + 2
    blueprint = tiny.scripted(tiny.atomic(), [8 + ord(">"), spare])
    blueprint.tensors["output.weight"][8 + ord("k"), 0] = 5
    model = atomic.load(blueprint.write(tmp_path / "m.gguf"))
    assert model.session().feed([8 + ord(">")]).argmax() == spare
    assert text(model, ">", max_tokens=1, temperature=0) == "k"


@pytest.mark.parametrize(
    ("asked", "prompt", "expected"),
    [
        (True, "a", [256, 97]),
        (True, "<|im_start|>a", [256, 97]),
        (True, "", [256]),
        (False, "a", [97]),
    ],
)
def test_one_bos_where_the_file_asks(tmp_path, asked, prompt, expected):
    blueprint = tiny.llama()
    blueprint.keys["tokenizer.ggml.add_bos_token"] = asked
    model = atomic.load(blueprint.write(tmp_path / "m.gguf"))
    assert model.preparer.prompt(Request(prompt=prompt)).ids == expected
    assert model.chat_format.prompt(HELLO)[0][:2] == [256, ord("u")]
    assert model.tokenizer.encode("a") == [97]


def test_chat_separates_the_scratchpad(tmp_path):
    script = [8 + ord("\n"), 8 + ord("1"), 5, 8 + ord(" "), 6, 8 + ord("2"), 7, 3]
    model = atomic.load(tiny.scripted(tiny.atomic(), script).write(tmp_path / "m.gguf"))
    assert model.chat(HELLO) == atomic.Reply(text="2", reasoning="1")
    *pieces, last = model.chat(HELLO, stream=True)
    assert pieces == [atomic.Reply("", "1"), atomic.Reply("2", "")]
    assert (last, last.finish_reason, last.usage.completion_tokens) == (atomic.Reply(), "stop", 7)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [4, -2, 1, 3]),
        ({"repeat_penalty": 2}, [2, -4, 1, 1.5]),
        ({"presence_penalty": 1, "frequency_penalty": 0.5}, [2, -3.5, 1, 3]),  # 3 is the prompt's
        ({"frequency_penalty": 1, "repeat_last_n": 1}, [2, -3, 1, 3]),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, [2, -4, 1, 3]),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, [2, -4, 1, 1.5]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [4, -2, 1, 3]),
    ],
)
def test_penalties(options, expected):
    sampler = Sampler(SamplingParams(**options), _kernels.choose(), 4, np.empty(0, np.intp))
    logits = np.float32([4, -2, 1, 3])
    sampler.choose(logits, array("i", [3, 0, 0, 1]), 1)
    assert logits.tolist() == expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"min_p": "0.1"},
        {"top_k": 2.5},
        {"max_tokens": -2},
        {"seed": -2},
        {"stop": [""]},
        {"stop": 3},
        {"repeat_penalty": 0},
        {"temp": 1},
        {"logprobs": 1},
        {"json_schema": int},
        {"logit_bias": {10**6: 1}},
    ],
)
def test_bad_options_are_refused_before_the_first_piece(model, options):
    with pytest.raises(atomic.InputError, match=next(iter(options))):
        model.generate("the", **options)


def test_bad_prompts(tiny_file):
    model = atomic.load(tiny_file(), context=8)
    for prompt, cause in [
        ("", "empty"),
        (None, "string"),
        ("a\udc80", "UTF-8"),
        ("a" * 9, "holds 8"),
    ]:
        with pytest.raises(atomic.InputError, match=cause):
            model.generate(prompt)


def test_logit_bias(model):
    assert (
        "".join(model.generate("a", max_tokens=3, logit_bias={model.tokenizer.encode("x")[0]: 100}))
        == "xxx"
    )
    with pytest.raises(atomic.InputError, match="out of range"):
        model.generate("a", logit_bias={10**6: 1})


def test_sampling_defaults_come_from_the_file(tmp_path):
    blueprint = tiny.llama()
    for key, value in {"temp": 0.5, "top_k": 7, "top_p": 9.0, "penalty_repeat": 1.5}.items():
        blueprint.keys[f"general.sampling.{key}"] = value
    model = atomic.load(blueprint.write(tmp_path / "m.gguf"))

    def params(**options):
        return model.preparer.params(Request(options=options))

    assert params(top_k=3) == SamplingParams(temperature=0.5, top_k=3, repeat_penalty=1.5)
    assert SamplingParams({"max_tokens": 5, "seed": 1}, max_tokens=-1, seed=-1) == SamplingParams()
    assert (params().top_k, params().top_p, params().min_p) == (7, 0.95, 0.05)
    assert (params(top_p=0.9).top_k, params(top_p=0.9).min_p) == (0, 0)
    assert (params(top_p=0.9, top_k=5).top_k, params(top_p=0.9, min_p=0.1).min_p) == (5, 0.1)


def test_top_p_alone_reaches_past_the_default_top_k(tiny_file):
    model = atomic.load(tiny_file(), threads=1)
    ranks = np.argsort(-model.session().feed(model.tokenizer.encode("the"))).tolist()

    def worst(**options):
        request = Request(prompt="the", options={"max_tokens": 1, "seed": 0} | options, n=60)
        ends = [event for _, event in model.submit(request) if isinstance(event, End)]
        return max(ranks.index(token) for end in ends for token in end.tokens)

    assert worst(temperature=5) < 40 <= worst(temperature=5, top_p=1)


def test_a_presence_penalty_lets_the_prompt_be_repeated_and_the_reply_not(saying):
    model = saying(*b"abc", END)
    assert text(model, "abc>", presence_penalty=1000, frequency_penalty=1000) == "abc"
    reply = model.generate_batch(
        ["a"],
        presence_penalty=1000,
        max_tokens=150,
        logprobs=0,
        seed=1,
        logit_bias={256: -1e4, END: -1e4},
    )[0]
    assert len({each.id for each in reply.logprobs}) == 150
