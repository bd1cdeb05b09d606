"""Tokenizers, as GGUF keys."""

import warnings
from collections.abc import Iterable
from typing import Any

from atomic import _files
from atomic._errors import ModelError, Notice
from atomic._text.bpe import SPLITTINGS, Splitting
from atomic._text.tokenizer import checked_text
from atomic._text.vocabulary import Kind
from atomic.convert._checkpoint import Checkpoint
from atomic.convert._recipe import Key
from atomic.convert._settings import Settings

_SUPPORTED = "use a model with byte-level BPE as in GPT-2, SmolLM or Llama 3"

# The options of a pre-tokenizer's steps that change where it cuts, with their defaults.
_STEP_OPTIONS: dict[str, dict[str, object]] = {
    "Digits": {"individual_digits": False},
    "Split": {"pattern": None, "behavior": None, "invert": False},
    "ByteLevel": {"add_prefix_space": True, "use_regex": True},
}


def token_keys(
    source: Settings, tokens: Iterable[tuple[Any, str, Kind]], size: int
) -> dict[str, Key]:
    """Lists (id, text, kind) by id. Spare rows of the embedding table get unused tokens."""
    texts, kinds = [f"[PAD{token}]" for token in range(size)], [int(Kind.UNUSED)] * size
    for token, text, kind in tokens:
        if type(token) is not int:
            raise source.error(f"token {text!r} has id {token!r}; make it a whole number")
        if not 0 <= token < size:
            raise source.error(
                f"token {text!r} has id {token!r}, but the model has {size:,} embeddings; "
                "use the tokenizer that belongs to these weights"
            )
        if kinds[token] != Kind.UNUSED and texts[token] != text:
            raise source.error(f"{texts[token]!r} and {text!r} share id {token}; give each its own")
        texts[token], kinds[token] = (
            checked_text(text, f"token {token} of {source.path}"),
            int(kind),
        )
    return {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": kinds}


def _steps(tokenizer: Settings, stage: str, plural: str) -> list[Settings]:
    first = tokenizer.section(stage)
    return first.sections(plural) or ([first] if first.values else [])


def _described(step: Settings) -> tuple[object, ...]:
    kind = step.get("type", str)
    return (kind, *(step.values.get(k, usual) for k, usual in _STEP_OPTIONS.get(kind, {}).items()))


def _steps_of(splitting: Splitting) -> list[tuple[object, ...]]:
    steps: list[tuple[object, ...]] = [("Digits", True)] if splitting.single_digits else []
    if splitting.pattern:
        steps.append(("Split", {"Regex": splitting.pattern}, "Isolated", False))
    return [*steps, ("ByteLevel", False, not splitting.pattern)]


def _splitting_name(tokenizer: Settings) -> str:
    """The value of `tokenizer.ggml.pre` that cuts text as this tokenizer does."""
    model = tokenizer.section("model")
    if model.get("type", str, "BPE") != "BPE" or model.get("byte_fallback", bool, False):
        raise tokenizer.error(
            f"a SentencePiece or non-BPE tokenizer is not supported; {_SUPPORTED}"
        )
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.values.get(option):
            raise tokenizer.error(f"BPE with {option} is not supported; {_SUPPORTED}")
    for step in _steps(tokenizer, "normalizer", "normalizers"):
        if (kind := step.values.get("type")) != "Sequence":
            raise tokenizer.error(f"normalizer {kind!r} is not supported; {_SUPPORTED}")

    steps = [_described(step) for step in _steps(tokenizer, "pre_tokenizer", "pretokenizers")]
    whole_words = model.get("ignore_merges", bool, False)
    for name, splitting in SPLITTINGS.items():
        if (steps, whole_words) == (_steps_of(splitting), splitting.whole_words):
            return name
    kinds = " + ".join(str(step[0]) for step in steps) or "none"
    raise tokenizer.error(f"its pre-tokenizer ({kinds}) is not supported as set up; {_SUPPORTED}")


class HuggingFaceTokenizer:
    """A checkpoint's tokenizer.json, and what its other files add."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._file = checkpoint.settings("tokenizer.json", required=False)
        self._config = checkpoint.settings("tokenizer_config.json", required=False)
        if self._file.values:
            self._splitting = _splitting_name(self._file)
        elif checkpoint.find("tokenizer.model"):
            raise ModelError(f"{checkpoint.folder}: SentencePiece is not supported; {_SUPPORTED}")
        elif checkpoint.find("merges.txt"):
            raise ModelError(
                f"{checkpoint.folder} has no tokenizer.json; "
                "write one with the tokenizer's save_pretrained() in transformers"
            )

    def _tokens(self) -> list[tuple[Any, str, Kind]]:
        vocabulary = self._file.section("model").get("vocab", dict)
        if not vocabulary:
            raise self._file.error("its vocabulary is empty; use the checkpoint's own file")
        tokens = [(token, text, Kind.NORMAL) for text, token in vocabulary.items()]
        for added in self._file.sections("added_tokens"):
            text = added.get("content", str)
            if any(added.get(flag, bool, False) for flag in ("lstrip", "rstrip", "single_word")):
                raise added.error(f"token {text!r} depends on the spaces around it; {_SUPPORTED}")
            kind = Kind.CONTROL if added.get("special", bool, False) else Kind.USER_DEFINED
            tokens.append((added.get("id", int), text, kind))
        return tokens

    def _merges(self, ids: dict[str, int]) -> list[str]:
        merges = self._file.section("model").get("merges", list)
        try:
            joined = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        except TypeError:
            raise self._file.error("its merges are not pairs of strings; replace it") from None
        for merge in joined:
            if merge.count(" ") != 1 or merge.replace(" ", "") not in ids:
                raise self._file.error(f"merge {merge!r} makes no token; replace the file")
        return joined

    def _named_ids(self, ids: dict[str, int], size: int) -> dict[str, Key]:
        model = self._checkpoint.config.values
        generation = self._checkpoint.settings("generation_config.json", required=False).values

        def candidates(role: str) -> list[int]:
            text = self._config.values.get(f"{role}_token")
            found: list[object] = [
                ids.get(str(text.get("content") if type(text) is dict else text))
            ]
            for value in (model.get(f"{role}_token_id"), generation.get(f"{role}_token_id")):
                found += value if isinstance(value, list) else [value]
            return list(dict.fromkeys(t for t in found if type(t) is int and 0 <= t < size))

        roles = {
            "bos": ["bos"],
            "eos": ["eos", "eot", "eom"],
            "pad": ["padding"],
            "unk": ["unknown"],
        }
        keys: dict[str, Key] = {
            f"tokenizer.ggml.{name}_token_id": token
            for role, names in roles.items()
            for name, token in zip(names, candidates(role), strict=False)
        }
        if len(endings := candidates("eos")) > len(roles["eos"]):  # llama.cpp has no key for more
            keys["tokenizer.ggml.eos_token_ids"] = endings
        return keys

    def _adds_bos(self) -> bool:
        starts = [
            step.sections("single")[:1]
            for step in _steps(self._file, "post_processor", "processors")
        ]
        by_template = any("SpecialToken" in first.values for start in starts for first in start)
        return by_template or self._config.get("add_bos_token", bool, False)

    def _chat_template(self) -> str:
        if path := self._checkpoint.find("chat_template.jinja"):
            return _files.read_text(path, guess=False)
        if not isinstance(self._config.values.get("chat_template"), list):
            return self._config.get("chat_template", str, "")
        named = {t.get("name", str): t for t in self._config.sections("chat_template")}
        return named["default"].get("template", str) if "default" in named else ""

    def keys(self, size: int) -> dict[str, Key]:
        if not self._file.values:
            warning = f"{self._checkpoint.folder} has no tokenizer; the model will take only ids"
            warnings.warn(warning, Notice, stacklevel=2)
            return {"tokenizer.ggml.model": "none"}
        tokens = self._tokens()
        ids = {text: token for token, text, _ in tokens}
        return {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": self._splitting,
            **token_keys(self._file, tokens, size),
            "tokenizer.ggml.merges": self._merges(ids),
            **self._named_ids(ids, size),
            "tokenizer.ggml.add_bos_token": self._adds_bos(),
            "tokenizer.chat_template": checked_text(self._chat_template(), "the chat template"),
        }
