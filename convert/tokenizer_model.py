"""Reads SentencePiece's tokenizer.model, a protocol buffer, without either package."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import ModelError
from atomic.store import files
from atomic.text import Kind

# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_METHOD, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_ROLES = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2)}  # with their defaults
_CHARACTER_MAP, _ADDS_PREFIX, _SQUEEZES_SPACES = 2, 3, 4

_BPE = 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


class Pieces(NamedTuple):
    tokens: list[tuple[int, str, Kind]]
    scores: dict[str, float]
    roles: dict[str, int]
    adds_prefix: bool


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _number(data, at)
        size, at = (_FIXED_WIDTHS[tag & 7], at) if tag & 7 not in (0, 2) else _number(data, at)
        if tag & 7 == 0:
            yield tag >> 3, size
        elif (at := at + size) <= len(data):
            yield tag >> 3, data[at - size : at]
        else:
            raise ValueError


def read(path: Path) -> Pieces:
    data = files.read_model_part(path)
    try:
        fields = list(_fields(data))
        pieces = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
        tokens = [(n, p[_TEXT].decode(), Kind(p.get(_KIND, 1))) for n, p in enumerate(pieces)]
        scores = {
            text: struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0]
            for (_, text, _), piece in zip(tokens, pieces, strict=True)
        }
    except (ValueError, KeyError, TypeError, AttributeError, struct.error):
        raise ModelError(
            f"{path} is damaged or not a SentencePiece model; replace it, or add tokenizer.json"
        ) from None
    unsupported = {
        "of the unigram, word or character kind": trainer.get(_METHOD) != _BPE,
        "without byte fallback": not trainer.get(_BYTE_FALLBACK),
        "with spaces at the ends of words": trainer.get(_SPACE_AS_SUFFIX),
        "that rewrites characters": normalizer.get(_CHARACTER_MAP),
        "that drops repeated spaces": normalizer.get(_SQUEEZES_SPACES, True),
    }
    if trait := next((trait for trait, found in unsupported.items() if found), None):
        raise ModelError(
            f"{path}: SentencePiece {trait} is not supported; "
            "use a model with a tokenizer like Llama 2's or Gemma's"
        )
    roles = {role: trainer.get(*field) for role, field in _ROLES.items()}
    return Pieces(tokens, scores, roles, bool(normalizer.get(_ADDS_PREFIX, True)))
