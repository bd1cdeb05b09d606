"""The tokens that a file lists, and what each is for."""

from enum import IntEnum, IntFlag

import numpy as np

from atomic.store import limits
from atomic.store.gguf import GGUF


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`.

    Give NumPy a member's `value`. It looks up attributes on the member, and would swallow a Ctrl-C.
    """

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Strip(IntFlag):
    """The values of `STRIP_KEY`: the sides on which a special token swallows white space."""

    LEFT = 1
    RIGHT = 2


STRIP_KEY = "tokenizer.ggml.token_strip"  # llama.cpp has no key for this

# Files often name only one of the tokens that end a turn; these always do.
_ENDINGS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<|eot|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
}
_CONTROL_ENDINGS = ("</s>", "<eos>", "<EOT>")  # in some vocabularies these are just markup


class Vocabulary:
    def __init__(self, file: GGUF, rows: int, adds_bos: bool) -> None:
        """`rows` is the height of the embedding table, which may have rows to spare."""
        self.rows = rows
        self.tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
        count = len(self.tokens)
        kinds = file.integers("tokenizer.ggml.token_type", np.full(count, Kind.NORMAL.value))
        if not 0 < count <= rows or len(kinds) != count:
            raise file.damaged(
                f"it has {count:,} tokens and {len(kinds):,} token types for {rows:,} embeddings"
            )
        if max(map(len, self.tokens)) > limits.TOKEN_CHARACTERS:
            raise file.damaged(f"it has a token of over {limits.TOKEN_CHARACTERS:,} characters")
        self.kinds = np.concatenate([kinds, np.full(rows - count, Kind.UNUSED.value)])
        self.unused = np.flatnonzero(self.kinds == Kind.UNUSED.value)
        for text in _ENDINGS.intersection(self.tokens):  # some files mistake one for plain text
            if self.kinds.item(token := self.tokens.index(text)) == Kind.NORMAL:
                self.kinds[token] = Kind.CONTROL.value
        self.control = self.spelled(Kind.CONTROL) | self.spelled(Kind.UNKNOWN)
        self.user_defined = self.spelled(Kind.USER_DEFINED)
        self.special = self.user_defined | self.control
        if sum(map(len, self.special)) > limits.SPECIAL_CHARACTERS:
            raise file.damaged(
                f"its special tokens have over {limits.SPECIAL_CHARACTERS:,} characters"
            )
        self.strips = self._strips(file)

        self.bos, self.eos, self.unknown, eot, eom = (
            self._named(file, name) for name in ("bos", "eos", "unknown", "eot", "eom")
        )
        self.adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
        spelled = [*map(self.special.get, _ENDINGS), *map(self.control.get, _CONTROL_ENDINGS)]
        self.endings = {token for token in (self.eos, eot, eom, *spelled) if token is not None}
        self.endings.update(
            file.integers("tokenizer.ggml.eos_token_ids", np.empty(0, np.int64)).tolist()
        )

    def spelled(self, kind: Kind) -> dict[str, int]:
        ids = np.flatnonzero(self.kinds == kind.value).tolist()
        return {self.tokens[token]: token for token in ids if self.tokens[token]}

    def _strips(self, file: GGUF) -> dict[str, Strip]:
        if STRIP_KEY in file.keys:
            sides = file.integers(STRIP_KEY)
            if len(sides) != len(self.tokens) or not np.isin(sides, range(4)).all():
                raise file.damaged(f"key {STRIP_KEY!r} does not fit its tokens")
            return {self.tokens[token]: Strip(int(sides[token])) for token in np.flatnonzero(sides)}
        if (file.architecture, file.single("tokenizer.ggml.model")) == ("phi3", "llama"):
            return dict.fromkeys(
                self.special.keys() - {"<unk>", "<s>", "<|endoftext|>"}, Strip.RIGHT
            )
        return {}

    def _named(self, file: GGUF, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        if key not in file.keys:
            return None
        if not 0 <= (token := file.get(key, int)) < len(self.tokens):
            raise file.damaged(f"its {name} token, {token}, is out of range")
        return token

    def with_bos(self, ids: list[int]) -> list[int]:
        """With one BOS at the start, if the file asks for it."""
        if self.adds_bos and self.bos is not None and ids[:1] != [self.bos]:
            return [self.bos, *ids]
        return ids
