"""The tokens that a file lists, and what each is for."""

from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np

from atomic.store import limits
from atomic.store.gguf import GGUF
from atomic.text.inputs import Frame

WHITE_SPACE = (  # Unicode's, which is less than Python's
    "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
    "\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
)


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


class Infill(NamedTuple):
    """The tokens of a fill-in-the-middle prompt."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None  # before the repository's name
    separator: int | None  # before each file's name


SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"
STRIP_KEY = "tokenizer.ggml.token_strip"  # llama.cpp has no key for this

# Files often name only one of the tokens that end a turn; these always do.
_ENDINGS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<|eot|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "▁<EOT>"),
    "<\uff5cend▁of▁sentence\uff5c>",
}
_CONTROL_ENDINGS = ("</s>", "<eos>", "<EOT>")  # in some vocabularies these are just markup

# The names of each fill-in-the-middle token's key, and its spellings in a file that has neither.
_INFILL = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <PRE>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <SUF>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> ▁<MID> "
    "<|code_middle|> <|middle|> <MID>",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <reponame> <REPO>",
    "fim_sep": "<|file_sep|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad>",
}
HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")
_GEMMA_4 = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
)
_SOUGHT = _ENDINGS.union(HARMONY, _GEMMA_4, *map(str.split, _INFILL.values()))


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
        suppressed = np.isin(np.arange(rows), file.integers(SUPPRESS_KEY, np.empty(0, np.int64)))
        self.unused = np.flatnonzero((self.kinds == Kind.UNUSED.value) | suppressed)  # never drawn
        present = _SOUGHT.intersection(self.tokens)
        for text in _ENDINGS & present:  # some files mistake one for plain text
            if self.kinds.item(token := self.tokens.index(text)) == Kind.NORMAL:
                self.kinds[token] = Kind.CONTROL.value
        self.is_harmony = present.issuperset(HARMONY)
        # Control tokens that plain text shows. Files often mark them as user-defined for that.
        self.markup = [t for ts in (HARMONY, _GEMMA_4) if present.issuperset(ts) for t in ts]
        for text in self.markup:
            self.kinds[self.tokens.index(text)] = Kind.CONTROL.value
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
        self.separator = self._named(file, "seperator")  # sic
        self.adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
        spelled = [*map(self.special.get, _ENDINGS), *map(self.control.get, _CONTROL_ENDINGS)]
        self.endings = {token for token in (self.eos, eot, eom, *spelled) if token is not None}
        self.endings.update(
            file.integers("tokenizer.ggml.eos_token_ids", np.empty(0, np.int64)).tolist()
        )
        if self.is_harmony:  # a reply has several messages
            self.endings.discard(self.control["<|end|>"])

        prefix, suffix, middle, *others = (
            self._found(file, *role, present) for role in _INFILL.items()
        )
        self.infill = None
        if prefix is not None and suffix is not None and middle is not None:
            self.infill = Infill(prefix, suffix, middle, others[0], others[1])
            self.endings.update(token for token in others if token is not None)
        self.frame = self._frame(file)

    def _found(self, file: GGUF, names: str, spellings: str, present: set[str]) -> int | None:
        for name in names.split():
            if (token := self._named(file, name)) is not None:
                return token
        text = next((text for text in spellings.split() if text in present), None)
        return None if text is None else self.special.get(text) or self.tokens.index(text)

    def _frame(self, file: GGUF) -> Frame:
        def listed(token: int | None, key: str, usual: bool) -> list[int]:
            wanted = file.get(f"tokenizer.ggml.add_{key}_token", bool, usual)
            return [token] if wanted and token is not None else []

        model = file.single("tokenizer.ggml.model")
        if model == "bert":
            first = (self._named(file, "cls"), self.bos, self.special.get("[CLS]"))
            last = (self.separator, self.special.get("[SEP]"))
            opening, closing = ([t for t in ids if t is not None][:1] for ids in (first, last))
            return Frame(opening, closing, closing, typed=True)
        like_roberta = self.separator is not None and file.architecture == "bert"
        ending = listed(self.eos, "eos", like_roberta or model == "t5")
        between = ending + listed(self.separator, "sep", like_roberta or model == "t5")
        return Frame(listed(self.bos, "bos", self.adds_bos or like_roberta), between, ending, False)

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
