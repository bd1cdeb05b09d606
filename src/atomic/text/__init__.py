"""Tokenizers: from text to token ids and back."""

from atomic.text.bpe import NFC_KEY, SPLITTINGS, Splitting
from atomic.text.cache import TokenCache
from atomic.text.longest_match import LONGEST, PLACED_DIGITS, Matcher, spelled
from atomic.text.sentence_piece import BYTES, SCHEME_KEY, SCHEMES, SPACE
from atomic.text.tokenizer import (
    Tokenizer,
    any_of,
    checked_text,
    split_at,
    tokenizer_of,
    within_reach,
)
from atomic.text.vocabulary import STRIP_KEY, Kind, Strip

__all__ = [
    "BYTES",
    "LONGEST",
    "NFC_KEY",
    "PLACED_DIGITS",
    "SCHEMES",
    "SCHEME_KEY",
    "SPACE",
    "SPLITTINGS",
    "STRIP_KEY",
    "Kind",
    "Matcher",
    "Splitting",
    "Strip",
    "TokenCache",
    "Tokenizer",
    "any_of",
    "checked_text",
    "rwkv",
    "spelled",
    "split_at",
    "tokenizer_of",
    "within_reach",
]
