import pytest
from tokenizers import Regex
from tokenizers import pre_tokenizers as pre

import atomic
from atomic.convert.conversion import convert
from atomic.text import SPLITTINGS, TokenCache, spelled
from support import checkpoints, texts, tiny

SETUPS = {
    "gpt-2": lambda: checkpoints.bpe_tokenizer(),
    "smollm": lambda: checkpoints.bpe_tokenizer(
        pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])
    ),
    "llama-bpe": lambda: checkpoints.bpe_tokenizer(
        pre.Sequence(
            [
                pre.Split(Regex(SPLITTINGS["llama-bpe"].patterns[0]), "isolated"),
                pre.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        ),
        ignore_merges=True,
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_ids_equal_those_of_the_tokenizer_that_was_converted(name, tmp_path):
    theirs = SETUPS[name]()
    theirs.add_tokens(["<think>", "ığ ü"])
    checkpoints.llama_folder(tmp_path, tokenizer=theirs)
    convert(str(tmp_path), tmp_path / "m.gguf", "f32")
    model = atomic.load(tmp_path / "m.gguf")
    assert model.engine.plan.file.keys["tokenizer.ggml.pre"] == name
    for text in [*texts.SAMPLES, *texts.shuffled(300), "a <|im_end|> <think>ığ ü<|im_end"]:
        ids = model.tokenizer.encode(text, special=True)
        assert ids == theirs.encode(text).ids
        assert model.tokenizer.decode(ids) == text


def test_control_tokens_are_text_unless_asked_for(tiny_file):
    tokenizer = atomic.load(tiny_file()).tokenizer
    assert tokenizer.encode("<|im_end|><think>") == [*b"<|im_end|>", 258]
    assert tokenizer.encode("<|im_end|><think>", special=True) == [257, 258]
    with pytest.raises(atomic.InputError, match="token id 262 is out of range"):
        tokenizer.decode([262])


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("60km/h then", ["6", "0", "km/h", " then"]),
        ("km/ thx", ["km", "/", " ", "t", "h", "x"]),
        ("sixteen letters!", ["sixteen letters!"]),
        ("seventeen letters", list("seventeen letters")),
        ("<think>é\n</think><eos>", ["<think>", "é", "\n", "</think>", "<eos>"]),
        ("aş👍", ["a", "<unk>", "<unk>"]),
    ],
)
def test_atomic_takes_special_tokens_then_the_longest_entry(tiny_file, text, pieces):
    tokenizer = atomic.load(tiny_file("atomic")).tokenizer
    ids = tokenizer.encode(text, special=True)
    assert ids == [tiny.ATOMIC_TOKENS.index(piece) for piece in pieces]
    assert tokenizer.decode(ids) == "".join(pieces)


@pytest.mark.parametrize("room", [1 << 20, 600, 0])
def test_the_cache_encodes_a_text_once_if_it_has_room(room):
    encoded = []
    cache = TokenCache(lambda text: encoded.append(text) or text.encode(), room)
    assert next(cache.encode("turn 0")) == ord("t")  # a part is not mistaken for the whole
    for turns in range(20):
        for text in (f"turn {turn}" for turn in range(turns)):
            assert bytes(cache.encode(text)) == text.encode()
    assert (len(encoded[1:]) == len(set(encoded))) == (room == 1 << 20)


@pytest.mark.parametrize("number", ["7", "12.5", "123456789012", "1234567890.12", "1.23456789012"])
def test_digits_are_spelled_with_their_place(number):
    places = [min(sum(map(str.isdigit, number[at + 1 :])), 7) for at in range(len(number))]
    expected = "".join(
        chr(0x100 + 10 * (place - 1) + int(digit)) if place and digit != "." else digit
        for digit, place in zip(number, places, strict=True)
    )
    assert spelled(f"{number} " * 9000) == f"{expected} " * 9000
