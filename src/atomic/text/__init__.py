"""Tokenizers: from text to token ids and back."""

from atomic.text.bpe import NFC_KEY, WHOLE_WORDS_KEY
from atomic.text.cache import TokenCache
from atomic.text.inputs import Encoded, Frame
from atomic.text.longest_match import LONGEST, PLACED_DIGITS, Matcher, spelled
from atomic.text.sentence_piece import BYTES, SCHEME_KEY, SCHEMES, SPACE
from atomic.text.splitting import (
    BYTE_LEVEL,
    DIGIT,
    GPT_2,
    NUMBER,
    SIGN,
    SPLITTINGS,
    STEPS_KEY,
    splitting_by,
)
from atomic.text.tokenizer import (
    Tokenizer,
    any_of,
    checked_text,
    split_at,
    tokenizer_of,
    within_reach,
)
from atomic.text.unigram import CHARACTER_MAP_KEY, SQUEEZE_KEY
from atomic.text.vocabulary import HARMONY, STRIP_KEY, SUPPRESS_KEY, Infill, Kind, Strip
from atomic.text.word_piece import LONGEST_WORD, LOWERCASE_KEY, STRIP_ACCENTS_KEY

__all__ = [
    "BYTES",
    "BYTE_LEVEL",
    "CHARACTER_MAP_KEY",
    "DIGIT",
    "GPT_2",
    "HARMONY",
    "LONGEST",
    "LONGEST_WORD",
    "LOWERCASE_KEY",
    "NFC_KEY",
    "NUMBER",
    "PLACED_DIGITS",
    "SCHEMES",
    "SCHEME_KEY",
    "SIGN",
    "SPACE",
    "SPLITTINGS",
    "SQUEEZE_KEY",
    "STEPS_KEY",
    "STRIP_ACCENTS_KEY",
    "STRIP_KEY",
    "SUPPRESS_KEY",
    "WHOLE_WORDS_KEY",
    "Encoded",
    "Frame",
    "Infill",
    "Kind",
    "Matcher",
    "Strip",
    "TokenCache",
    "Tokenizer",
    "any_of",
    "checked_text",
    "rwkv",
    "spelled",
    "split_at",
    "splitting_by",
    "tokenizer_of",
    "within_reach",
]
