"""Byte-level BPE, as in GPT-2, on the `tokenizers` library."""

from functools import cached_property
from typing import Any, NamedTuple

from atomic._gguf import GGUF
from atomic._text.vocabulary import Vocabulary

_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Splitting(NamedTuple):
    """How text is cut up before merging."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False  # cut out first
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says


# By the value of `tokenizer.ggml.pre`.
SPLITTINGS = {
    "gpt-2": Splitting(),
    "smollm": Splitting(single_digits=True),
    "llama-bpe": Splitting(_LLAMA_3_PATTERN, whole_words=True, adds_bos=True),
}

# A token spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}


class BytePairs:
    def __init__(self, file: GGUF, rows: int) -> None:
        name = file.get("tokenizer.ggml.pre", str, "default")
        if name not in SPLITTINGS:
            raise file.error(
                f"pre-tokenizer {name!r} is not supported; "
                f"use a model with one of these: {', '.join(SPLITTINGS)}"
            )
        self._file = file
        self._splitting = SPLITTINGS[name]
        self._merges: list[str] = file.get("tokenizer.ggml.merges", list, [])
        self.vocabulary = Vocabulary(file, rows, self._splitting.adds_bos)

    @cached_property
    def _encoder(self) -> Any:
        from tokenizers import Regex, Tokenizer, models
        from tokenizers import pre_tokenizers as pre

        tokens, splitting = self.vocabulary.tokens, self._splitting
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        merges = [tuple(merge.split(" ")) for merge in self._merges]
        try:
            encoder = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # the library panics on some bad merges, which is no Exception
            raise self._file.damaged("its BPE merges do not fit its vocabulary") from None

        steps = [pre.Digits(individual_digits=True)] if splitting.single_digits else []
        if splitting.pattern:
            steps.append(pre.Split(Regex(splitting.pattern), "isolated"))
        steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
        encoder.pre_tokenizer = pre.Sequence(steps)
        return encoder

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encoder.encode(text).ids
        return ids

    def bytes_of(self, token: str) -> bytes:
        try:
            return token.translate(_AS_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()
