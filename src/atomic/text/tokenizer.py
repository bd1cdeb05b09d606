"""The tokenizer that a file describes."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice
from typing import Protocol

from atomic.errors import ContextError, InputError, token_ids
from atomic.platform.locks import cached
from atomic.store.gguf import GGUF
from atomic.text.bpe import BytePairs
from atomic.text.inputs import Encoded
from atomic.text.longest_match import LongestMatch
from atomic.text.rwkv import World
from atomic.text.sentence_piece import BYTES, Prefix, SentencePiece, prefix_of, ranks_by_merges
from atomic.text.unigram import Unigram
from atomic.text.vocabulary import WHITE_SPACE, Kind, Strip, Vocabulary
from atomic.text.word_piece import WordPiece


class Method(Protocol):
    """Handles the text between special tokens."""

    vocabulary: Vocabulary

    def encode(self, text: str) -> Iterator[int]: ...
    def bytes_of(self, token: str) -> bytes: ...


# By the value of `tokenizer.ggml.model`.
_METHODS: dict[str, Callable[[GGUF, int], Method]] = {
    "gpt2": BytePairs,
    "llama": SentencePiece,
    "bert": WordPiece,
    "t5": Unigram,
    "rwkv": World,
    "atomic": LongestMatch,
    "atomic-bytes": partial(LongestMatch, byte_level=True),
}


def _shared_start(a: str, b: str) -> str:
    return next((a[:i] for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(a, b))


def _choices(texts: list[str], depth: int) -> str:
    """A pattern for sorted texts that spells shared starts once: Gemma has thousands of them."""
    if len(texts) == 1 or not depth:
        return "|".join(map(re.escape, reversed(texts)))
    branches = []
    for _, group in groupby(texts, lambda text: text[:1]):
        start = _shared_start((alike := list(group))[0], alike[-1])
        rests = _choices([text[len(start) :] for text in alike], depth - 1)
        branches.append(re.escape(start) + (rests and f"(?:{rests})"))
    return "|".join(reversed(branches))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as group 1."""
    return re.compile(f"({_choices(sorted(set(texts)), depth=8) or '(?!)'})")


def split_at(tokens: re.Pattern[str], text: str) -> Iterator[tuple[str, str]]:
    """Yields each run of text with the token that follows it, which is "" for the last."""
    start = 0
    for token in tokens.finditer(text):
        yield text[start : token.start()], token[0]
        start = token.end()
    yield text[start:], ""


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    if not text.isascii() and (surrogate := re.search("[\ud800-\udfff]", text)):
        raise InputError(
            f"{what} is not valid Unicode at character {surrogate.start() + 1}; pass it as UTF-8"
        )
    return text


def within_reach(ids: Iterable[int], longest: int | None) -> list[int]:
    """Lists lazy ids, but gives up at twice a context of `longest` tokens.

    A smaller excess is left to the caller, whose error can then give the exact count.
    """
    if longest is None:
        return list(ids)
    if len(taken := list(islice(ids, 2 * longest + 1))) > 2 * longest:
        raise ContextError(
            f"the prompt needs over {2 * longest:,} tokens but the context holds {longest:,}; "
            "shorten it, or raise the context with -c (`context=` in Python)"
        )
    return taken


class Tokenizer:
    """`Model.tokenizer`."""

    def __init__(self, method: Method, prefix: Prefix) -> None:
        self.method = method
        self.prefix = prefix
        self.vocabulary = method.vocabulary

    @cached
    def plain_pattern(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.user_defined)

    @cached
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.special)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of `text`, with no BOS. With `special`, `<|im_end|>` reads as one token."""
        return list(self.encode_lazily(text, special))

    def encode_prompt(self, text: str, longest: int | None = None) -> list[int]:
        """The ids of a plain prompt: special tokens are read, and BOS is added if the file asks.

        Raises `ContextError` early for a text far beyond a context of `longest` tokens.
        """
        return self.vocabulary.with_bos(within_reach(self.encode_lazily(text, True), longest))

    def encode_input(
        self,
        text: str,
        pair: str | None = None,
        *,
        longest: int,
        truncate: bool = False,
        what: str = "the text",
    ) -> Encoded:
        """An encoder's input: a text, or a query and its `pair`, with the file's special tokens.

        Over `longest` tokens in all, it is truncated or raises `ContextError`, which names `what`.
        """
        texts = [
            self.ids_of(split_at(self.plain_pattern, checked_text(each, what)), self.method.encode)
            for each in ([text] if pair is None else [text, pair])
        ]
        return self.vocabulary.frame.around(texts, longest, truncate, what)

    def encode_lazily(self, text: str, special: bool = False) -> Iterator[int]:
        """Yields the ids of `encode`, and tokenizes only as far as they are read."""
        pattern = self._special_pattern if special else self.plain_pattern
        return self.ids_of(split_at(pattern, checked_text(text, "the text")), self.method.encode)

    def continuation(self, text: str, special: bool = True) -> Iterator[int]:
        """The ids of text in the middle of a reply, where no space is added or dropped."""
        pattern = self._special_pattern if special else self.plain_pattern
        for run, token in split_at(pattern, text):
            yield from self.method.encode(run)
            if token:
                yield self.vocabulary.special[token]

    def ids_of(
        self, runs: Iterable[tuple[str, str]], encode: Callable[[str], Iterable[int]]
    ) -> Iterator[int]:
        """Yields the ids of what `split_at` gives. `encode` takes the runs of text."""
        return chain.from_iterable(self._ids_by_run(runs, encode))

    def _ids_by_run(
        self, runs: Iterable[tuple[str, str]], encode: Callable[[str], Iterable[int]]
    ) -> Iterator[Iterable[int]]:
        strips, before = self.vocabulary.strips, ""
        for run, token in runs:
            if before and strips.get(before, 0) & Strip.RIGHT:
                run = run.lstrip(WHITE_SPACE)
            if token and strips.get(token, 0) & Strip.LEFT:
                run = run.rstrip(WHITE_SPACE)
            if run:
                yield encode(self.prefix.added(run, first=not before))
            if before := token:
                yield [self.vocabulary.special[token]]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included, less the spaces that `encode` adds."""
        pieces, prefixed = [], self.prefix.at_start
        for token in token_ids(ids, self.vocabulary.rows):
            piece = self.bytes_of(token)
            if self.vocabulary.kinds.item(token) in (Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED):
                prefixed = self.prefix.after_token
            elif piece and prefixed:
                piece, prefixed = piece.removeprefix(b" "), False
            pieces.append(piece)
        return b"".join(pieces).decode("utf-8", "replace")

    def bytes_of(self, token: int) -> bytes:
        """As the token reads in the middle of a text."""
        kind = self.vocabulary.kinds.item(token)
        if kind == Kind.UNUSED:
            return b""
        text = self.vocabulary.tokens[token]
        if kind == Kind.BYTE and text in BYTES:
            return bytes([BYTES[text]])
        return self.method.bytes_of(text) if kind == Kind.NORMAL else text.encode()


def tokenizer_of(file: GGUF, rows: int) -> Tokenizer | None:
    name = "llama" if ranks_by_merges(file) else file.get("tokenizer.ggml.model", str, "none")
    if name in ("none", "no_vocab"):
        return None
    if name not in _METHODS:
        raise file.error(
            f"tokenizer {name!r} is not supported; "
            "use a model with byte-level BPE, SentencePiece, WordPiece, RWKV's or ATOMIC's"
        )
    if name in ("bert", "t5"):  # these mark the start of every word themselves
        prefix = Prefix(at_start=True, marked=True)
    else:
        prefix = prefix_of(file) if name == "llama" else Prefix()
    return Tokenizer(_METHODS[name](file, rows), prefix)
