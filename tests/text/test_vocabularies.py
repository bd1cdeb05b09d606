"""Each method against its reference, on a vocabulary that is built on the spot and converted."""

import io
import json
import random
import re
import tracemalloc
import unicodedata

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import atomic
from atomic.chat import ChatFormat
from atomic.convert.vocabulary import RWKV_FILE
from atomic.store.gguf import GGUF
from atomic.text import SPLITTINGS, any_of
from support import texts
from support.vocabularies import converted, keys_of, tokenizer_in, written

SIZE, JSON = 700, "tokenizer.json"
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
TEXTS = [*texts.SAMPLES, *texts.shuffled(150), "unseen ñ 𝔘", "camelCaseHTTP/\n/ नमस्ते"]
WITH_TOKENS = ["<s>a b</s> c", "a \n<|end|> \n b<think>  c", " <s> <think></s>", "a\x1c<|end|>\x1c"]
OTHER_SPLITTINGS = ["minicpm5", "deepseek-coder", "deepseek-llm", "deepseek-v3", "tekken-num3"]
ADDED = [
    AddedToken("<|end|>", special=True, lstrip=True, rstrip=True, normalized=False),
    AddedToken("<think>", normalized=False),
]


def byte_level(name, *how):
    splitting = SPLITTINGS[name]
    patterns = splitting.patterns if how else []
    steps = [pre.Split(Regex(pattern), *how) for pattern in patterns]
    tokenizer = Tokenizer(models.BPE(ignore_merges=splitting.whole_words))
    tokenizer.pre_tokenizer = pre.Sequence(
        [*steps, pre.ByteLevel(add_prefix_space=False, use_regex=not steps)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


@pytest.mark.parametrize(
    ("name", "nfc", "how"),
    [
        ("qwen2", True, ["isolated"]),
        ("qwen2", False, ["isolated"]),
        ("qwen35", True, ["isolated"]),
        ("gpt-4o", False, ["isolated"]),
        ("olmo", True, []),
        ("dbrx", False, ["isolated"]),
        ("dbrx", True, ["removed", True]),
        ("tekken", False, ["isolated"]),
        *((name, False, ["isolated"]) for name in OTHER_SPLITTINGS),
    ],
)
def test_byte_level_set_ups(tmp_path, name, nfc, how):
    theirs = byte_level(name, *how)
    if nfc:
        theirs.normalizer = normalizers.NFC()
    theirs.add_tokens([*ADDED, "  ", "   "])
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert keys_of(tmp_path, SIZE)["tokenizer.ggml.pre"] == name
    ours = converted(tmp_path, SIZE)
    for text in TEXTS + WITH_TOKENS[::2] + ["a \n<|end|>\n b"]:
        assert ours.encode(text, special=True) == theirs.encode(text).ids


def cased_words():
    pattern = SPLITTINGS["gpt-4o"].patterns[0].replace("{1,3}", "")
    return pre.Split(Regex(pattern), "isolated")


PLAIN_BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
CHAINS = {
    "Falcon 3": [pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits(True)],
    "digits last": [pre.Punctuation(), cased_words(), PLAIN_BYTES, pre.Digits(True)],
    "bytes last": [pre.Punctuation("contiguous"), cased_words(), pre.Digits(True), PLAIN_BYTES],
    "no punctuation": [cased_words(), PLAIN_BYTES, pre.Digits(False)],
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("whole_words", [False, True])
def test_a_chain_of_known_steps_needs_no_name(tmp_path, chain, whole_words):
    # Trained on uncut text, it has a merge across every cut. The bytes of "òü" spell "²" and "¼".
    samples = [*TEXTS, *["però 1234 über 5, (it's) a/b!?"] * 30]
    theirs = Tokenizer(models.BPE(ignore_merges=whole_words))
    theirs.pre_tokenizer = PLAIN_BYTES
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    theirs.train_from_iterator(samples, trainer)
    theirs.pre_tokenizer = pre.Sequence(CHAINS[chain])
    theirs.save(str(tmp_path / JSON))
    ours = converted(tmp_path, SIZE)
    for text in samples:
        assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    "steps", [["(a+)+b", "ByteLevel"], [r"\p{N}"] * 2, [r"\p{N}"] * 8 + ["ByteLevel"], [1, 2]]
)
def test_a_file_brings_no_patterns_of_its_own(tmp_path, steps):
    byte_level("gpt-2").save(str(tmp_path / JSON))
    keys = keys_of(tmp_path, SIZE) | {"tokenizer.ggml.pre_steps": steps}
    with pytest.raises(atomic.ModelError, match="pre_steps"):
        tokenizer_in(written(tmp_path / "m.gguf", keys))


@pytest.mark.parametrize(
    ("alias", "name", "adds_bos"),
    [("lfm2", "llama-bpe", True), ("mpt", "olmo", False), ("refact", "smollm", False)],
)
def test_aliases(tmp_path, alias, name, adds_bos):
    byte_level("gpt-2").save(str(tmp_path / "tokenizer.json"))
    keys = keys_of(tmp_path, SIZE)
    del keys["tokenizer.ggml.add_bos_token"]
    first, second = (
        tokenizer_in(written(tmp_path / each, keys | {"tokenizer.ggml.pre": each}))
        for each in (alias, name)
    )
    assert first.encode("".join(TEXTS)) == second.encode("".join(TEXTS))
    assert first.vocabulary.adds_bos == adds_bos


@pytest.mark.parametrize(
    ("architecture", "token", "name"),
    [
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "[AVAILABLE_TOOLS]", "tekken"),
        ("qwen3", "<other>", "qwen2"),
        ("llama", "<other>", None),
    ],
)
def test_a_file_that_names_no_pre_tokenizer(tmp_path, recwarn, architecture, token, name):
    (theirs := byte_level("gpt-2")).add_special_tokens([token])
    theirs.save(str(tmp_path / JSON))
    keys, text = keys_of(tmp_path, SIZE), "".join(TEXTS)

    def ids(pre):
        file = written(tmp_path / f"m{pre}", keys | {"tokenizer.ggml.pre": pre}, architecture)
        return tokenizer_in(file).encode(text)

    assert ids("") == ids("default") == ids(name or "") != ids("gpt-2")
    assert any("does not name" in str(each.message) for each in recwarn) == (name is None)


@pytest.mark.parametrize("name", ["gpt-4o", "tekken"])
def test_whole_words_follow_the_checkpoint(tmp_path, name):
    values = json.loads(byte_level(name, "isolated").to_str())
    values["model"]["ignore_merges"] ^= True
    values["model"]["vocab"]["unmerged"] = 650
    (tmp_path / JSON).write_text(json.dumps(values))
    assert (converted(tmp_path, SIZE).encode("unmerged") == [650]) == (name == "gpt-4o")


def test_fill_in_the_middle_tokens_by_key_or_spelling(pieces):
    spelled = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<reponame>"]
    added = {str(650 + n): {"content": text} for n, text in enumerate(spelled)}
    keys = keys_of(pieces, SIZE, added_tokens_decoder=added)
    found = tokenizer_in(written(pieces / "a", keys)).vocabulary
    assert found.infill == (650, 651, 652, 653, None) and found.endings == {2, 653}
    keys |= {"tokenizer.ggml.fim_pre_token_id": 7, "tokenizer.ggml.middle_token_id": 8}
    assert tokenizer_in(written(pieces / "b", keys)).vocabulary.infill[:3] == (7, 651, 8)
    keys[TOKENS][651] = "<other>"
    assert tokenizer_in(written(pieces / "c", keys)).vocabulary.infill is None


def test_suppressed_tokens_are_never_drawn_but_keep_their_text(pieces):
    before = converted(pieces, SIZE)
    unused, text = before.vocabulary.unused.tolist(), before.decode([300])
    (pieces / "generation_config.json").write_text(json.dumps({"suppress_tokens": [300, 10**6]}))
    ours = tokenizer_in(written(pieces / "other.gguf", keys_of(pieces, SIZE)))
    assert ours.vocabulary.unused.tolist() == [300, *unused] and ours.decode([300]) == text


def test_vocab_json_and_merges_txt(tmp_path):
    theirs = byte_level("gpt-2")
    theirs.model.save(str(tmp_path))
    theirs.add_special_tokens(["<|endoftext|>"])
    (tmp_path / "vocab.json").write_text(json.dumps(theirs.get_vocab()))
    ours = converted(tmp_path, SIZE)
    for text in [*TEXTS, "a<|endoftext|>"]:
        assert ours.encode(text, special=True) == theirs.encode(text).ids
    assert ours.vocabulary.endings == {theirs.token_to_id("<|endoftext|>")}
    with pytest.raises(atomic.ModelError, match=r"BartTokenizer .* needs a tokenizer\.json"):
        keys_of(tmp_path, SIZE, tokenizer_class="BartTokenizer")


def trained(**changes):
    options = {
        "model_type": "bpe",
        "vocab_size": 600,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "hard_vocab_limit": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts.SAMPLES),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **options | changes,
    )
    return model.getvalue()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"split_by_whitespace": False},  # tokens with spaces inside
        {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁", "\n\n", "world"]},
    ],
)
def test_tokenizer_model(tmp_path, changes):
    (tmp_path / "tokenizer.model").write_bytes(model := trained(**changes))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = converted(tmp_path, SIZE)
    for text in [*TEXTS, "<s><0x41>"]:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == text
    assert ours.decode(ours.encode(WITH_TOKENS[0], special=True)) == WITH_TOKENS[0]
    assert ours.vocabulary.with_bos([]) == [1] and ours.vocabulary.endings == {2}


def as_tokenizer_json(model):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {pieces.id_to_piece(token): token for token in range(len(pieces))}
    pairs = [(text[:cut], text[cut:]) for text in ids for cut in range(1, len(text))]
    merges = [pair for pair in pairs if set(pair) <= ids.keys()]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("scheme", ["prepend", "none", "first", "always", "never"])
def test_sentence_piece_in_tokenizer_json(tmp_path, scheme, with_model):
    theirs, marking = as_tokenizer_json(model := trained()), normalizers.Replace(" ", "▁")
    if scheme == "prepend":
        theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marking])
    elif scheme == "none":
        theirs.normalizer, theirs.pre_tokenizer = marking, pre.Split(" ", "merged_with_previous")
    else:
        theirs.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    if with_model:
        (tmp_path / "tokenizer.model").write_bytes(model)
    file = written(
        tmp_path / "m.gguf",
        keys_of(tmp_path, SIZE, chat_template="<s>{{ messages[0].content }}<|end|>\n b<think>"),
    )
    ours = tokenizer_in(file)
    for text in TEXTS + WITH_TOKENS:
        assert ours.encode(text, special=True) == theirs.encode(text).ids
    prompt = ChatFormat(file, ours).prompt([{"role": "user", "content": "a "}])
    assert prompt[:2] == (theirs.encode("<s>a <|end|>\n b<think>").ids, True)


@pytest.fixture
def pieces(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(trained())
    return tmp_path


def test_added_tokens_beside_tokenizer_model(pieces):
    added = {
        "650": {"content": "<end_of_turn>", "special": True},
        "651": {"content": "<think>", "special": True},
        str(SIZE): {"content": "<image_soft_token>", "special": True},
    }
    ours = converted(pieces, SIZE, added_tokens_decoder=added, legacy=False)
    assert ours.vocabulary.endings == {2, 650}
    assert ours.vocabulary.control["<end_of_turn>"] == 650
    assert ours.encode("<think>ñ", special=True) == [651, 3 + 0xC3, 3 + 0xB1]


def test_a_continuation_keeps_its_space_and_a_chat_is_told_to_drop_it(pieces):
    file = written(pieces / "m.gguf", keys_of(pieces, SIZE, chat_template="a"))
    ours = tokenizer_in(file)
    text = b"".join(map(ours.bytes_of, ours.encode("Hello 𝔘"))).decode()
    assert text == " Hello 𝔘"
    assert ChatFormat(file, ours).prompt([{"role": "user", "content": "a"}]).spaced


def test_phi_3_files_strip_after_their_tokens(pieces):
    keys = keys_of(pieces, SIZE, added_tokens_decoder={"650": {"content": "<|user|>"}})
    told = tokenizer_in(written(pieces / "told", keys, "phi3"))
    del keys["tokenizer.ggml.token_strip"]
    untold = tokenizer_in(written(pieces / "untold", keys, "phi3"))
    assert untold.encode("<|user|>\na") == told.encode("<|user|>a") != told.encode("<|user|>\na")


def test_a_word_longer_than_the_merge_window_has_the_same_ids(pieces, tmp_path_factory):
    theirs = sentencepiece.SentencePieceProcessor(str(pieces / "tokenizer.model"))
    (pairs := byte_level("gpt-2")).save(str((folder := tmp_path_factory.mktemp("pairs")) / JSON))
    by_score, by_rank = converted(pieces, SIZE), converted(folder, SIZE)
    letters = "".join(filter(str.isalpha, "".join(texts.shuffled(3000))))
    assert len(letters) > 30_000
    for text in (letters, "l" * 50_001, " " * 50_001):
        assert by_score.encode(text) == theirs.encode(text)
        assert by_rank.encode(text) == pairs.encode(text).ids


@pytest.fixture(params=["gpt2", "llama", "rwkv", "atomic", "atomic-bytes"])
def any_kind(request, tmp_path, tiny_file):
    if request.param.startswith("atomic"):
        keys = GGUF(tiny_file("atomic")).keys
        tokens = {name: list(keys[name]) for name in (TOKENS, TYPES)}
        tokens[TYPES] = [int(kind) for kind in tokens[TYPES]]
        named = {"tokenizer.ggml.model": request.param, "tokenizer.ggml.unknown_token_id": 1}
        return tokenizer_in(written(tmp_path / "m.gguf", tokens | named))
    if request.param == "gpt2":
        (theirs := byte_level("qwen2", "isolated")).normalizer = normalizers.NFC()
        theirs.add_tokens(ADDED)
        theirs.save(str(tmp_path / JSON))
    else:
        request.getfixturevalue("pieces" if request.param == "llama" else "world")
    return converted(tmp_path, SIZE)


@pytest.mark.parametrize("unit", ["ll", "1", "<think>"])
def test_endless_text_is_refused_in_little_memory(any_kind, unit):
    text = unit * (300_000 // len(unit))
    any_kind.encode(unit, special=True)
    tracemalloc.start()
    try:
        with pytest.raises(atomic.ContextError, match="over 200 tokens but the context holds 100"):
            any_kind.encode_prompt(text, 100)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_prompt_has_its_bos_and_a_small_excess_is_left_to_the_caller(pieces):
    ours = converted(pieces, SIZE)
    ids = ours.encode("Hello</s>", special=True)
    assert ids[-1] == 2 and ours.encode_prompt("Hello</s>", len(ids) - 1) == [1, *ids]


def test_a_run_of_marks_is_normalized_in_pieces(tmp_path, monkeypatch):
    (theirs := byte_level("qwen2", "isolated")).normalizer = normalizers.NFC()
    theirs.save(str(tmp_path / JSON))
    ours, lengths, normalize = converted(tmp_path, SIZE), [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, s: lengths.append(len(s)) or normalize(form, s)
    )
    assert sorted(ours.decode(ours.encode(text := "\u0301\u0316" * 2000))) == sorted(text)
    assert max(lengths) < 1000  # Python sorts them in quadratic time


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: trained(model_type="unigram"), "unigram"),
        (lambda: trained(byte_fallback=False), "without byte fallback"),
        (lambda: trained(normalization_rule_name="nfkc"), "rewrites characters"),
        (lambda: trained(remove_extra_whitespaces=True), "drops repeated spaces"),
        (lambda: trained()[:2001], "damaged or not a SentencePiece model"),
        (lambda: b"IQ== 0\nIg== 1\n", "damaged or not a SentencePiece model"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_tokenizer_models_that_are_refused(tmp_path, model, cause):
    (tmp_path / "tokenizer.model").write_bytes(model())
    with pytest.raises(atomic.ModelError, match=cause):
        keys_of(tmp_path, SIZE)


@pytest.mark.parametrize(
    ("text", "kind", "ends"),
    [
        *(("<end_of_turn>", kind, True) for kind in (1, 3, 4)),
        ("<|file_sep|>", 4, True),
        ("<eos>", 3, True),
        ("<eos>", 4, False),
        ("<|im_end|>", 5, False),
    ],
)
def test_endings_by_spelling(pieces, text, kind, ends):
    keys = keys_of(pieces, SIZE)
    keys["tokenizer.ggml.tokens"][650], keys["tokenizer.ggml.token_type"][650] = text, kind
    ours = tokenizer_in(written(pieces / "m.gguf", keys))
    assert (650 in ours.vocabulary.endings) == ends
    assert not ends or ours.encode(text, special=True) == [650]


@pytest.fixture
def world(tmp_path):
    rng, data = random.Random(0), "".join(texts.SAMPLES).encode()
    runs = [data[at : at + rng.randint(2, 9)] for at in rng.sample(range(len(data)), 300)]
    singles = [bytes([byte]) for byte in range(256)]
    tokens = list(dict.fromkeys([*singles, b"\n\n", b"\\n", b"\\x41", b"'\"", *runs]))
    lines = [
        f"{token} {text.decode() if text.isascii() else text!r} {len(text)}\r\n"
        for token, text in enumerate(tokens, 1)
    ]
    (tmp_path / RWKV_FILE).write_text("".join(lines))
    return tokens


def test_rwkv_takes_the_longest_run_of_bytes(tmp_path, world):
    ours = converted(tmp_path, SIZE)
    longest = re.compile(b"|".join(map(re.escape, sorted(world, key=len, reverse=True))))
    for text in [*TEXTS, "\\n\\x41'\"\\ <s>[PAD699]"]:
        ids = ours.encode(text)
        assert ids == [world.index(run) + 1 for run in longest.findall(text.encode())]
        assert ours.decode(ids) == text
    assert ours.vocabulary.endings == {0, 257}


@pytest.mark.parametrize("changes", [{}, {"tokenizer.chat_template": "rwkv-world"}])
def test_rwkv_chat(tmp_path, world, changes):
    file = written(tmp_path / "m.gguf", keys_of(tmp_path, SIZE) | changes)
    chat = ChatFormat(file, ours := tokenizer_in(file))
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": " a\r\n\n\nb\n"}]
    plain = "<s>System: s\n\nUser: a\nb\n\nAssistant:"
    for variables, end in [
        ({}, ""),
        ({"enable_thinking": True}, " <think>"),
        ({"enable_thinking": False}, " <think>\n</think>"),
    ]:
        ids, thinking, *_ = chat.prompt(messages, **variables)
        assert (ids[0], ours.decode(ids), thinking) == (0, plain + end, end == " <think>")


@pytest.mark.parametrize("line", ["1 'a' 2", "1 open('x') 1", "x 'a' 1", "1 7 1", ""])
def test_a_damaged_rwkv_vocabulary(tmp_path, line):
    (tmp_path / RWKV_FILE).write_text(line)
    with pytest.raises(atomic.ModelError, match="line 1 is not a token"):
        keys_of(tmp_path, SIZE)


def test_any_of_finds_the_leftmost_and_longest():
    rng = random.Random(0)
    for _ in range(50):
        words = ["".join(rng.choices("a.|", k=rng.randint(1, 5))) for _ in range(20)]
        words += ["a" * length for length in range(2, 14)]
        plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        text = "".join(rng.choices([*words, "b"], k=40))
        assert any_of(words).split(text) == re.split(f"({plain})", text)
