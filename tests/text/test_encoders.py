"""WordPiece, Unigram and an encoder's input, against `tokenizers` on small vocabularies."""

import io
import json
import random
import tracemalloc

import pytest
import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import atomic
from atomic.text import CHARACTER_MAP_KEY, LOWERCASE_KEY, STRIP_ACCENTS_KEY
from support import texts
from support.vocabularies import SCRIPTS, keys_of, tokenizer_in, written

SIZE = 900
TEXTS = [*texts.SAMPLES, *SCRIPTS, *texts.shuffled(100), "l" * 100, "l" * 101, "A unseen 𝔘𝔘 ñ"]


def word_piece(**options):
    theirs = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    theirs.normalizer = normalizers.BertNormalizer(**options)
    theirs.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(
        vocab_size=SIZE, special_tokens=special, show_progress=False
    )
    theirs.train_from_iterator([*TEXTS[:-1], "A"], trainer)
    theirs.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return theirs


def unigram():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts.SAMPLES, *SCRIPTS]),
        model_writer=(data := io.BytesIO()),
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())
    scores = [(model.id_to_piece(token), model.get_score(token)) for token in range(len(model))]
    theirs = Tokenizer(models.Unigram(scores, 0))
    theirs.add_special_tokens(["<unk>", "<s>", "</s>"])
    # The map is the field after the normalizer's name, with a length of three bytes.
    rest = data.getvalue().rpartition(b"nmt_nfkc\x12")[2]
    size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(rest[:3]))
    theirs.normalizer = normalizers.Precompiled(rest[3 : 3 + size])
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    theirs.pre_tokenizer = pre_tokenizers.Sequence(steps)
    theirs.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return theirs


def appending():
    """As Qwen3's embedding models do, with another token than the chat's EOS."""
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<|im_end|>", "<|endoftext|>"], "show_progress": False}
    theirs.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=400, **options))
    theirs.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A <|endoftext|> $B <|endoftext|>", [("<|endoftext|>", 1)]
    )
    return theirs


KINDS = {
    "uncased": word_piece,
    "cased": lambda: word_piece(lowercase=False),
    "accented": lambda: word_piece(strip_accents=False),
    "unigram": unigram,
    "appending": appending,
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a kind's reference, and our keys for it."""
    found = {}
    for kind, make in KINDS.items():
        (theirs := make()).save(str((folder := tmp_path_factory.mktemp(kind)) / "tokenizer.json"))
        found[kind] = theirs.to_str(), keys_of(folder, SIZE, eos_token="<|im_end|>")
    return lambda kind: (Tokenizer.from_str(found[kind][0]), dict(found[kind][1]))


def opened(folder, keys):
    return tokenizer_in(written(folder / "m.gguf", keys))


@pytest.mark.parametrize("kind", KINDS)
def test_texts_pairs_and_truncation(made, tmp_path, kind):
    theirs, keys = made(kind)
    ours, rng = opened(tmp_path, keys), random.Random(0)
    for text in [*TEXTS, " ".join(TEXTS * 3)]:
        assert ours.encode_input(text, longest=10**6).ids == theirs.encode(text).ids, text
    for _ in range(200):
        pair, longest = rng.choices(TEXTS, k=rng.choice([1, 2, 2])), rng.randrange(6, 40)
        theirs.enable_truncation(longest)
        ids, second = ours.encode_input(*pair, longest=longest, truncate=True)
        expected = theirs.encode(*pair)
        assert (ids, second) == (expected.ids, expected.type_ids.count(0)), (pair, longest)


@pytest.mark.parametrize("kind", ["uncased", "cased"])
def test_an_older_file_shows_its_case_by_its_tokens(made, tmp_path, kind):
    theirs, keys = made(kind)
    for key in (LOWERCASE_KEY, STRIP_ACCENTS_KEY, "tokenizer.ggml.bos_token_id"):
        del keys[key]
    assert (
        opened(tmp_path, keys).encode_input("İt's A", longest=9).ids == theirs.encode("İt's A").ids
    )


@pytest.mark.parametrize(("kind", "token"), [("uncased", "[SEP]"), ("unigram", "</s>")])
def test_a_special_token_in_a_text_stays_text(made, tmp_path, kind, token):
    ours = opened(tmp_path, made(kind)[1])
    assert ours.encode_input(f"a {token} b", longest=99).ids.count(2) == 1
    assert ours.decode(ours.encode("hello  world")) == "hello world"


@pytest.mark.parametrize("kind", ["uncased", "unigram"])
def test_a_long_text_is_refused_with_both_counts_or_cut_in_little_memory(made, tmp_path, kind):
    theirs, keys = made(kind)
    ours, count = opened(tmp_path, keys), len(theirs.encode(TEXTS[0]).ids)
    assert len(ours.encode_input(TEXTS[0], longest=count).ids) == count
    with pytest.raises(atomic.ContextError, match=f"text 3 needs {count} .* most {count - 1};"):
        ours.encode_input(TEXTS[0], longest=count - 1, what="text 3")
    with pytest.raises(atomic.ContextError, match="at least"):
        ours.encode_input("a " * 10**6, longest=8)
    with pytest.raises(atomic.InputError, match="text 3 must be a string"):
        ours.encode_input("a", 5, longest=8, what="text 3")
    for text in ("word " * 200_000, "天" * 200_000):
        tracemalloc.start()
        assert len(ours.encode_input(text, longest=8, truncate=True).ids) == 8
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert peak < 5 << 20


def test_a_damaged_character_map_is_named(made, tmp_path):
    _, keys = made("unigram")
    rng, data = random.Random(0), keys[CHARACTER_MAP_KEY]
    for index, damaged in enumerate([data[:1001], data[:4] + rng.randbytes(999) + data[1003:]]):
        with pytest.raises(atomic.ModelError, match="character map"):
            file = written(tmp_path / str(index), keys | {CHARACTER_MAP_KEY: damaged})
            tokenizer_in(file).encode("".join(TEXTS))


@pytest.mark.parametrize(
    ("kind", "part", "change", "cause"),
    [
        ("cased", "normalizer", {"handle_chinese_chars": False}, "handle_chinese_chars"),
        ("cased", "pre_tokenizer", {"type": "Whitespace"}, r"BertNormalizer \+ Whitespace"),
        ("cased", "model", {"continuing_subword_prefix": "@@"}, "continuing_subword_prefix"),
        ("unigram", "normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("unigram", "normalizer", {"precompiled_charsmap": "~"}, "base64"),
        ("unigram", "model", {"vocab": [["a", None]]}, "not a token and its score"),
    ],
)
def test_set_ups_that_are_refused(made, tmp_path, kind, part, change, cause):
    (values := json.loads(made(kind)[0].to_str()))[part] |= change
    (tmp_path / "tokenizer.json").write_text(json.dumps(values))
    with pytest.raises(atomic.ModelError, match=cause):
        keys_of(tmp_path, SIZE)


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_vocab_txt(made, tmp_path, start, end):
    theirs, _ = made("cased")
    lines = map(theirs.id_to_token, range(theirs.get_vocab_size()))
    (tmp_path / "vocab.txt").write_bytes((start + end.join(lines) + end * 2).encode())
    ours = opened(tmp_path, keys_of(tmp_path, SIZE, do_lower_case=False))
    for text in TEXTS:
        assert ours.encode_input(text, longest=999).ids == theirs.encode(text).ids
