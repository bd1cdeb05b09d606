"""Perplexity, and divergence from a base model, by the method of llama-perplexity.

The text is cut into chunks of one context each. Every chunk starts from an empty state, and the
predictions made in its second half are scored.
"""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from atomic.convert.divergence import Divergence, log_softmax
from atomic.errors import InputError, ModelError
from atomic.model import Model
from atomic.session import Session

_LOGITS_AT_ONCE = 3 << 20  # rows times vocabulary; this bounds the memory

Predictions = Iterator[tuple[NDArray[np.float64], int]]


def chunks_of(model: Model, text: str, context: int, most: int | None = None) -> list[list[int]]:
    vocabulary = model.tokenizer.vocabulary
    wanted = most and min(most * context, sys.maxsize)
    ids = vocabulary.with_bos(list(islice(model.tokenizer.encode_lazily(text), wanted)))
    if len(ids) < context:
        raise InputError(
            f"the text has {len(ids):,} tokens, fewer than one chunk of {context:,}; "
            "give more text, or a smaller -c"
        )
    bos = vocabulary.with_bos([])  # takes the place of each chunk's first token
    starts = range(0, len(ids) - context + 1, context)
    return [bos + ids[start + len(bos) : start + context] for start in starts]


def predictions_after(model: Model, session: Session, ids: list[int]) -> Predictions:
    """Feeds all but the last. Yields log-probabilities, each with the token that came next."""
    plan = model.engine.plan
    rows = max(1, _LOGITS_AT_ONCE // plan.vocabulary)
    for start in range(0, len(ids) - 1, rows):
        following = ids[start + 1 : start + 1 + rows]
        logits = session.feed(ids[start : start + len(following)], all_logits=True)
        if not np.isfinite(logits).all():
            raise plan.file.damaged("the model computed NaN")
        yield from zip(map(log_softmax, logits), following, strict=True)


def predictions(model: Model, chunk: list[int]) -> Predictions:
    session, half = model.session(), len(chunk) // 2
    session.feed(chunk[:half])
    return predictions_after(model, session, chunk[half:])


def _perplexity(loss: float, tokens: int) -> float:
    return math.exp(min(loss / tokens, 700))  # beyond that a float overflows


def evaluate(
    model: Model,
    base: Model | None,
    chunks: list[list[int]],
    progress: Callable[[str, int, int], None],
) -> dict[str, float]:
    """Returns the perplexity and, with a `base`, that model's and the divergence from it."""
    ours, theirs = model.tokenizer.vocabulary, (base or model).tokenizer.vocabulary
    if (ours.rows, ours.tokens) != (theirs.rows, theirs.tokens):
        raise ModelError("--base has another vocabulary; use a file of the same model")
    tokens, loss, base_loss, divergence = 0, 0.0, 0.0, Divergence()
    for done, chunk in enumerate(chunks):
        progress(f"perplexity {_perplexity(loss, tokens):,.3f}" if done else "", done, len(chunks))
        from_base = predictions(base, chunk) if base else None
        for predicted, following in predictions(model, chunk):
            tokens += 1
            loss -= float(predicted[following])
            if from_base:
                expected, _ = next(from_base)
                base_loss -= float(expected[following])
                divergence.add(expected, predicted)
    result = {"perplexity": _perplexity(loss, tokens)}
    if base:
        result["base_perplexity"] = _perplexity(base_loss, tokens)
        result["kl_divergence"], result["top1_agreement"] = divergence.kl, divergence.top1
    return result | {"tokens": tokens}
