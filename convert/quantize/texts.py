"""The tokens that a model is calibrated on, and others that the result is judged on."""

import math
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np

from atomic._kernels import native
from atomic.convert.quantize.request import LEAST_CHUNKS
from atomic.convert.quantize.streams import Text
from atomic.convert.verify import has_tokenizer
from atomic.errors import InputError
from atomic.model import Model
from atomic.runtime import Feed, Sequence
from atomic.store import files

_HELD_OUT = 4  # chunks
_WRITTEN_AT_ONCE = 34


Texts = tuple[list[Text], list[Text]]  # to calibrate on, and held out


def spread(texts: list[Text], count: int) -> list[Text]:
    """From all over."""
    count = min(count, len(texts))
    return [texts[(2 * i + 1) * len(texts) // (2 * count)] for i in range(count)]


def _split(chunks: list[Text]) -> Texts:
    held_out = spread(chunks, _HELD_OUT)
    return [c for c in chunks if not any(c is other for other in held_out)], held_out


def _start_and_length(model: Model) -> tuple[Text, int]:
    start = model.tokenizer.vocabulary.with_bos([]) if has_tokenizer(model) else []
    return start, min(native.MAX_ROWS, model.engine.longest)


def from_file(model: Model, path: Path, encoding: str | None, most: int) -> Texts:
    start, length = _start_and_length(model)
    ids = model.tokenizer.encode(files.read_text(path, encoding, most=math.inf))
    size = length - len(start)
    # A chunk that comes twice teaches nothing, and could be held out in name only.
    distinct = dict.fromkeys(
        tuple(ids[at : at + size]) for at in range(0, len(ids) - size + 1, size)
    )
    if len(distinct) < LEAST_CHUNKS + _HELD_OUT:
        count = len(ids) if len(distinct) == len(ids) // size else len(distinct) * size
        raise InputError(
            f"{path} has {count:,} tokens, repeats aside, and calibration needs "
            f"{(LEAST_CHUNKS + _HELD_OUT) * size:,}; give more text, or use --calibrate self"
        )
    return _split(spread([[*start, *chunk] for chunk in distinct], most + _HELD_OUT))


def written_by(model: Model, chunks: int, progress: Callable[[str, int, int], None]) -> Texts:
    """Each chunk begins with a random token, and goes on at temperature 1."""
    (start, length), engine = _start_and_length(model), model.engine
    random, count = np.random.default_rng(0), chunks + _HELD_OUT
    texts = [
        [*start, first] for first in random.integers(engine.plan.vocabulary, size=count).tolist()
    ]
    for first in range(0, count, _WRITTEN_AT_ONCE):
        some = [(text, Sequence(engine.plan)) for text in texts[first : first + _WRITTEN_AT_ONCE]]
        while len(some[0][0]) < length:
            logits = engine.run([Feed(s, array("i", text[len(s.tokens) :]), 1) for text, s in some])
            if not np.isfinite(logits).all():
                raise engine.plan.file.damaged("the model computed NaN")
            totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, np.float64)
            for (text, _), total in zip(some, totals, strict=True):
                text.append(int(np.searchsorted(total, random.random() * total[-1])))
            progress("writing text", sum(map(len, texts)), count * length)
    return _split(texts)
