"""Recognizes the set-up in Hugging Face's tokenizer.json."""

from collections.abc import Container
from operator import itemgetter
from pathlib import Path

from atomic.models import Config, Key
from atomic.store import files
from atomic.text import (
    BYTE_LEVEL,
    DIGIT,
    GPT_2,
    NFC_KEY,
    NUMBER,
    SCHEMES,
    SIGN,
    SPACE,
    SPLITTINGS,
    STEPS_KEY,
    WHOLE_WORDS_KEY,
    splitting_by,
)

SUPPORTED = "use a model with a tokenizer like that of GPT-2, Llama, Qwen, Gemma or BERT"

# The options of a step that change what it does, with their defaults.
_STEP_OPTIONS: dict[str, dict[str, object]] = {
    "Digits": {"individual_digits": False},
    "Punctuation": {"behavior": "Isolated"},
    "Split": {"pattern": None, "behavior": None, "invert": False},
    "ByteLevel": {"add_prefix_space": True, "use_regex": True},
    "Prepend": {"prepend": None},
    "Replace": {"pattern": None, "content": None},
    "Metaspace": {"replacement": None, "split": True, "prepend_scheme": "always"},
}

# The splitting that each class of `transformers` gives to vocab.json and merges.txt.
_CLASSES = {"GPT2Tokenizer": "gpt-2", "GPTNeoXTokenizer": "olmo", "Qwen2Tokenizer": "qwen2"}

_PLURALS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
}

Step = tuple[object, ...]


def steps(tokenizer: Config, stage: str) -> list[Config]:
    first = tokenizer.section(stage)
    return first.sections(_PLURALS[stage]) or ([first] if first.values else [])


def described(tokenizer: Config, stage: str) -> list[Step]:
    return [
        (kind, *(step.values.get(k, usual) for k, usual in _STEP_OPTIONS.get(kind, {}).items()))
        for step in steps(tokenizer, stage)
        if (kind := step.get("type", str)) != "Sequence" or step.values.get(_PLURALS[stage])
    ]


def _patterns(step: Step) -> list[str]:
    """Those of a step of a byte-level pre-tokenizer, with "" for a step that has no equal."""
    match step:
        case ("Digits", individual):
            return [DIGIT if individual else NUMBER]
        case ("ByteLevel", False, uses_pattern):
            return [*[GPT_2] * bool(uses_pattern), BYTE_LEVEL]
        case ("Punctuation", "Isolated" | "Contiguous" as behavior):
            return [SIGN + "+" * (behavior == "Contiguous")]
        case ("Split", {"Regex": str(pattern)}, "Isolated", False) if pattern != BYTE_LEVEL:
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
        case ("Split", {"Regex": str(pattern)}, "Removed", True) if r"\p{N}]?" in pattern:
            return [pattern]  # such a one matches all of any text, so nothing is removed
    return [""]


def is_sentence_piece(tokenizer: Config) -> bool:
    """Otherwise it is byte-level BPE."""
    model = tokenizer.section("model")
    if (kind := model.get("type", str, "BPE")) != "BPE":
        raise tokenizer.error(f"a {kind} tokenizer is not supported; {SUPPORTED}")
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.values.get(option):
            raise tokenizer.error(f"BPE with {option} is not supported; {SUPPORTED}")
    return model.get("byte_fallback", bool, False)


def splitting_keys(tokenizer: Config) -> dict[str, Key]:
    """The keys that make byte-level BPE cut text as this tokenizer does."""
    normalizers = [step[0] for step in described(tokenizer, "normalizer")]
    if other := [kind for kind in normalizers if kind != "NFC"]:
        raise tokenizer.error(f"normalizer {other[0]!r} is not supported; {SUPPORTED}")
    nfc = bool(normalizers)
    cuts = described(tokenizer, "pre_tokenizer")
    whole_words = tokenizer.section("model").get("ignore_merges", bool, False)
    patterns = [pattern for step in cuts for pattern in _patterns(step)]
    kinds = [str(step[0]) for step in cuts]
    fitting = [
        ((each.whole_words != whole_words, each.nfc != nfc), name)
        for name, each in SPLITTINGS.items()
        if [*each.patterns, BYTE_LEVEL] == patterns
    ]
    if fitting:
        usual = SPLITTINGS[name := min(fitting, key=itemgetter(0))[1]]
        options = ((NFC_KEY, nfc, usual.nfc), (WHOLE_WORDS_KEY, whole_words, usual.whole_words))
        return {"tokenizer.ggml.pre": name} | {key: own for key, own, was in options if own != was}
    if splitting_by(patterns):
        # The name is for llama.cpp, which approximates Falcon's steps and warns of "default".
        name = "falcon-h1" if "Punctuation" in kinds else "default"
        keys: dict[str, Key] = {STEPS_KEY: patterns, NFC_KEY: nfc, WHOLE_WORDS_KEY: whole_words}
        return {"tokenizer.ggml.pre": name, **keys}
    named = " + ".join(kinds) or "none"
    raise tokenizer.error(f"its pre-tokenizer ({named}) is not supported as set up; {SUPPORTED}")


def prefix_scheme(tokenizer: Config) -> str:
    """Which of `SCHEMES` a SentencePiece tokenizer follows."""
    found = described(tokenizer, "normalizer")
    found += described(tokenizer, "pre_tokenizer")
    marking = ("Replace", {"String": " "}, SPACE)
    idle = ("Split", {"String": " "}, "MergedWithPrevious", False)  # no space is left by then
    if found == [("Prepend", SPACE), marking]:
        return ""
    if found in ([marking], [marking, idle]):
        return "never"
    for scheme in SCHEMES:
        if found == [("Metaspace", SPACE, False, scheme)]:
            return scheme
    kinds = " + ".join(str(step[0]) for step in found) or "none"
    raise tokenizer.error(f"SentencePiece with these steps ({kinds}) is not supported; {SUPPORTED}")


def frame(tokenizer: Config) -> tuple[str, str, str]:
    """The token before a text, the one after it, and a second one between a pair; or ""."""

    def spelled(items: list[Config]) -> list[str]:
        return [item.section("SpecialToken").get("id", str, "") for item in items]

    for step in steps(tokenizer, "post_processor"):
        if (kind := step.get("type", str, "")) in ("BertProcessing", "RobertaProcessing"):
            first, last = (str(next(iter(step.get(key, list)), "")) for key in ("cls", "sep"))
            return first, last, last if kind == "RobertaProcessing" else ""
        if single := spelled(step.sections("single")):
            pair = spelled(step.sections("pair"))
            doubled = single[-1] and pair[2:4] == [single[-1]] * 2
            return single[0], single[-1], single[-1] if doubled else ""
    return "", "", ""


def merges(tokenizer: Config, tokens: Container[str]) -> list[str]:
    """Each as "left right"."""
    listed = tokenizer.section("model").get("merges", list)
    try:
        joined = [merge if isinstance(merge, str) else " ".join(merge) for merge in listed]
    except TypeError:
        raise tokenizer.error("its merges are not pairs of strings; replace it") from None
    for merge in joined:
        if merge.count(" ") != 1 or merge.replace(" ", "") not in tokens:
            raise tokenizer.error(f"merge {merge!r} makes no token; replace the file")
    return joined


def from_older_files(vocabulary: Config, merges: Path, config: Config) -> Config:
    """What tokenizer.json would hold, from vocab.json and merges.txt, as GPT-2 was published."""
    name = config.get("tokenizer_class", str, "GPT2Tokenizer").removesuffix("Fast")
    if name not in _CLASSES or config.get("add_prefix_space", bool, False):
        raise config.error(
            f"{name} as set up here needs a tokenizer.json; "
            "write one with the tokenizer's save_pretrained() in transformers"
        )
    splitting = SPLITTINGS[_CLASSES[name]]
    cuts = [
        {"type": "Split", "pattern": {"Regex": splitting.patterns[0]}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    lines = files.read_text(merges, "utf-8").splitlines()
    values = {
        "model": {
            "vocab": vocabulary.values,
            "merges": [line for line in lines if line and not line.startswith("#version")],
        },
        "normalizer": {"type": "NFC"} if splitting.nfc else None,
        "pre_tokenizer": {"pretokenizers": cuts},
    }
    return Config(values, vocabulary.path)
