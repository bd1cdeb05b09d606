"""Pre-tokenizers: how byte-level BPE cuts text into words, by llama.cpp's name for each way."""

import warnings
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import regex

from atomic.errors import Notice
from atomic.store.gguf import GGUF

# Patterns are spelled as their makers' tokenizer.json has them, by which the converter knows them.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, NUMBER, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SIGN = r"[\p{P}$+<=>^~|`]"
_PUNCTUATION = f"{SIGN}+"


def _by_letters(digits: str, word: str = r"\p{L}+", signs: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    """Llama 3's pattern and its kin."""
    return f"{_CONTRACTIONS}|{_LEAD}{word}|{digits}| ?{signs}|{_SPACES}"


def _by_case(digits: str, ending: str = "", signs: str = r"[^\s\p{L}\p{N}]+[\r\n/]*") -> str:
    """GPT-4o's pattern and its kin, in which a capital starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join(filter(None, (words, digits, f" ?{signs}", _SPACES)))


_LLAMA_3, _QWEN_2 = _by_letters(_THREE_DIGITS), _by_letters(DIGIT)
_GPT_4O = _by_case(_THREE_DIGITS, f"{_CONTRACTIONS}?")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_PAST_ARABIC = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)

# The same matches, where the maker's spelling takes quadratic time over a long run.
_LINEAR = {r"\s+$": r"(?<!\s)\s++$", _THOUSANDS: rf"(?<=\p{{N}})\p{{N}}{{3}}|{_THOUSANDS}"}


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces of the one before, around its matches
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    adds_bos: bool = False
    nfc: bool = False  # accents are composed first. A file's keys overrule these three.
    late_patterns: tuple[str, ...] = ()  # cut the pieces further, once their bytes are spelled


def compiled(patterns: Iterable[str]) -> "list[regex.Pattern[str]]":
    for slow, fast in _LINEAR.items():
        patterns = [pattern.replace(slow, fast) for pattern in patterns]
    return [regex.compile(f"({pattern})") for pattern in patterns]


def words_of(text: str, patterns: "Iterable[regex.Pattern[str]]") -> Iterator[str]:
    words: Iterator[str] = iter([text])
    for pattern in patterns:
        # By default, `regex` gives up the GIL for every word.
        split = partial(pattern.splititer, concurrent=False)
        words = filter(None, chain.from_iterable(map(split, words)))
    return words


# By the value of `tokenizer.ggml.pre`. The converter takes the first that fits.
SPLITTINGS = {
    "gpt-2": Splitting((GPT_2,)),
    "olmo": Splitting((GPT_2,), nfc=True),
    "smollm": Splitting((DIGIT, GPT_2)),
    "llama-bpe": Splitting((_LLAMA_3,), whole_words=True, adds_bos=True),
    "dbrx": Splitting((_LLAMA_3,)),
    "minicpm5": Splitting((_THREE_DIGITS, _by_letters(NUMBER)), whole_words=True),
    "qwen2": Splitting((_QWEN_2,), nfc=True),
    "qwen35": Splitting(
        (_by_letters(DIGIT, r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), nfc=True
    ),
    "seed-coder": Splitting((_by_letters(r"\p{N}{1}", signs=r"[^\s\p{L}\p{N}\r\n]+"),)),
    "ufakzeka": Splitting((_QWEN_2.removeprefix(f"{_CONTRACTIONS}|"),)),
    "laguna": Splitting((r"[^\n]+|[\n]+", _QWEN_2)),
    "k2-horizon": Splitting((_by_letters(_THREE_DIGITS, r"(?:\p{L}|\p{M}|\u200C|\u200D)+"),)),
    "gpt-4o": Splitting((_GPT_4O,)),
    "tekken": Splitting((_by_case(DIGIT),), whole_words=True, adds_bos=True),
    "tekken-num3": Splitting((_by_case(_THOUSANDS),), whole_words=True, adds_bos=True),
    "flint": Splitting(
        (_THREE_DIGITS, _KANA_AND_HAN, _by_case("", f"{_CONTRACTIONS}?", r"[\p{P}\p{S}]+[\r\n]*"))
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _PAST_ARABIC, DIGIT)),
    "deepseek-llm": Splitting(
        (
            *(r"[\r\n]", rf"\s?[{_CASED}]+"),
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            *(r"\s+$", _PAST_ARABIC, NUMBER),
        )
    ),
    "deepseek-v3": Splitting((_THREE_DIGITS, _KANA_AND_HAN, _DEEPSEEK_3)),
    "spark2_5": Splitting(
        (
            _THREE_DIGITS,
            _KANA_AND_HAN,
            _DEEPSEEK_3.replace(r"[\r\n]*|\s*[\r\n]+", r"|[\r\n]"),
            DIGIT,
        )
    ),
    "falcon": Splitting((_PUNCTUATION, GPT_2, "[0-9][0-9][0-9]")),
    "bloom": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, DIGIT)),
    "default": Splitting((_PUNCTUATION.replace("`", ""), GPT_2, NUMBER, "[0-9][0-9][0-9]")),
}
_ALIASES = {
    "gpt-2": "phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe "
    "gigachat a.x-4.0 mellum modern-bert exaone4 jais trillion granite-docling",
    "olmo": "mpt",
    "smollm": "refact starcoder command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "lfm2 llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano",
    "dbrx": "smaug-bpe chatglm-bpe",
    "glm4": "glm5",
    "qwen2": "deepseek-r1-qwen f2llmv2",
    "stablelm2": "kormo domyn-edge megrez hunyuan solar-open grok-2 bailingmoe bailingmoe2 "
    "llada-moe",
    "gpt-4o": "llama4 kanana2 talkie minimax-m2",
    "inkling2": "granite-embed-multi-97m",
    "tekken": "pixtral",
    "deepseek-v3": "hunyuan-dense hy_v4 joyai-llm",
    "bloom": "poro-chat gpt3-finnish",
}
_KNOWN = SPLITTINGS | {
    "glm4": Splitting((_LLAMA_3,), whole_words=True),
    "stablelm2": Splitting((_QWEN_2,)),
    "inkling2": Splitting((_GPT_4O,), whole_words=True),
}
_KNOWN |= {alias: _KNOWN[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}

# A pre-tokenizer without a name is listed step by step: patterns, and `BYTE_LEVEL` once among them.
STEPS_KEY, BYTE_LEVEL = "tokenizer.ggml.pre_steps", "ByteLevel"
_MOST_STEPS = 8


def splitting_by(steps: list[str]) -> Splitting | None:
    """Takes only patterns that are known here, since any other could take very long to match."""
    known = {SIGN, BYTE_LEVEL, *chain.from_iterable(each.patterns for each in _KNOWN.values())}
    for digits, breaks in product((DIGIT, NUMBER, _THREE_DIGITS), (r"[\r\n]*", r"[\r\n/]*")):
        signs = r"[^\s\p{L}\p{N}]+" + breaks
        known.update(_by_case(digits, ending, signs) for ending in ("", f"{_CONTRACTIONS}?"))
    if not (1 < len(steps) <= _MOST_STEPS and steps.count(BYTE_LEVEL) == 1 and known >= {*steps}):
        return None
    at = steps.index(BYTE_LEVEL)
    return Splitting(tuple(steps[:at]), late_patterns=tuple(steps[at + 1 :]))


# For a file that names none: a token that only one vocabulary has, or else the architecture.
_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|constrain|>": "gpt-4o",
    "[AVAILABLE_TOOLS]": "tekken",
    "<|tool_call_start|>": "lfm2",
    "<empty_output>": "smollm",
}
_BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("gpt2", "bert"), "gpt-2"),
    **dict.fromkeys(("mamba", "mamba2"), "olmo"),
}


def splitting_of(file: GGUF, tokens: Container[str]) -> Splitting:
    if STEPS_KEY in file.keys:
        if not (listed := splitting_by(file.get(STEPS_KEY, list))):
            raise file.error(f"the steps in {STEPS_KEY!r} are not supported; upgrade Atomic")
        return listed
    name = file.get("tokenizer.ggml.pre", str, "") or "default"
    if name == "default":
        marked = (name for token, name in _BY_TOKEN.items() if token in tokens)
        name = next(marked, _BY_ARCHITECTURE.get(file.architecture, name))
    if name == "default":
        warning = (
            f"{file.path} does not name its pre-tokenizer, so text is cut as llama.cpp guesses; "
            "for the model's own tokens, convert it again"
        )
        warnings.warn(warning, Notice, stacklevel=2)
    if name not in _KNOWN:
        raise file.error(
            f"pre-tokenizer {name!r} is not supported; "
            "use a model with one like llama-bpe, qwen2, tekken, gpt-4o or gpt-2"
        )
    return _KNOWN[name]
