"""Accuracy on multi-query associative recall; `train/mqar.py` describes the task."""

import time
from collections.abc import Callable, Sequence
from random import Random
from typing import TYPE_CHECKING

import numpy as np

from atomic.errors import InputError
from atomic.model import Model
from atomic.train import mqar
from atomic.train.settings import TrainingConfig
from atomic.train.sources import Sample

if TYPE_CHECKING:
    from atomic.train.run import Listener

_GAPS = {"near": 0, "far": mqar.FAR}


def of_predictor(
    predict: Callable[[Sample], Sequence[int]], ids: list[int], count: int
) -> dict[str, float]:
    """The share of queries whose value is the likeliest token of the whole vocabulary."""
    shares = {}
    for name, gap in _GAPS.items():
        random, hits = Random(f"test {gap}"), []
        for _ in range(count):
            sample = mqar.sequence(ids, random, mqar.PAIRS, mqar.LENGTH, gap)
            predicted = zip(predict(sample), sample.scored, strict=True)
            hits += [token == sample.ids[position] for token, position in predicted]
        shares[name] = sum(hits) / len(hits)
    return shares


def of_model(model: Model, count: int) -> dict[str, float]:
    ids = model.tokenizer.encode("".join(mqar.TOKENS))
    if len(ids) != len(mqar.TOKENS):
        raise InputError(
            "this model lacks the recall task's tokens; make one with `atomic train --recipe mqar`"
        )

    def predict(sample: Sample) -> list[int]:
        session, ends = model.session(), sample.scored
        spans = zip([0, *ends], ends, strict=False)
        return [int(np.argmax(session.feed(sample.ids[start:end]))) for start, end in spans]

    return of_predictor(predict, ids, count)


def of_transformer(
    settings: TrainingConfig, listener: "Listener", threads: int, count: int
) -> tuple[int, dict[str, float]]:
    """Trains one on the same batches with the same optimizer. Gives its size and its recall."""
    from atomic.train import machine, parameters, run
    from atomic.train.trainer import Trainer
    from atomic.train.transformer import Transformer

    source = mqar.RecallSource()
    tokenizer = source.tokenizer(settings.shape.vocab_size)
    source.prepare(tokenizer)
    config = run.config_for(settings, tokenizer)
    start = parameters.initial(config, tokenizer["vocab"], settings.seed, copying=False)
    network = Transformer(start, config, machine.activations_type(settings.precision))
    listener.note(f"training the transformer: {network.size:,} parameters")
    with machine.workers(threads) as pool:
        trainer, tokens, started = Trainer(network, source, settings, pool), 0, time.monotonic()
        while (progress := run.progress_of(settings, trainer.step, 0)) < 1:
            outcome = trainer.measure(progress)
            trainer.update(outcome, progress)
            tokens += outcome.tokens
            listener.step(
                run.Status(trainer.step, progress, outcome.loss, tokens, time.monotonic() - started)
            )
    return network.size, of_predictor(
        lambda s: network.logits([s]).argmax(-1).tolist(), source.ids, count
    )
