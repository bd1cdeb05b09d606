"""Measures how much the model's predictions suffer from each matrix's errors."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np

from atomic import platform
from atomic.convert.quantize import files, rounding, statistics
from atomic.convert.quantize.dataflow import TABLE
from atomic.convert.quantize.formats import BY_NAME
from atomic.convert.quantize.metric import Floats, Metric
from atomic.convert.quantize.streams import Stepper, Stored, Stream, Text
from atomic.convert.quantize.texts import spread
from atomic.store.gguf import TensorType

_PROBES, _PROBE_TOKENS = 4, 96
_TEXTS = 16  # for the statistics
_PROBED_TYPE = BY_NAME["Q4_0"]
_SAMPLE_ROWS = 48


def _log_softmax(logits: Floats) -> Floats:
    """Uses `logits` up."""
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def _cost(errors: Floats, metric: Metric | None) -> float:
    """Of a row."""
    return (metric.cost(errors) if metric else float(np.square(errors).sum())) / len(errors)


def _sample(rows: Floats) -> Floats:
    return rows[:: max(1, len(rows) // _SAMPLE_ROWS)]


class Survey:
    """Goes through the model once. Each probe rounds one matrix, and runs the rest as floats."""

    def __init__(self, stepper: Stepper, texts: list[Text], pool: Executor) -> None:
        self._stepper, self._pool = stepper, pool
        probes = spread(texts, _PROBES)
        self._texts = spread([text for text in texts if text not in probes] or texts, _TEXTS)
        self._probes = Stream(stepper, [text[:_PROBE_TOKENS] for text in probes])
        self._expected = [_log_softmax(logits) for logits in self._probes.logits({})]
        self._shares = [np.exp(each) for each in self._expected]
        self.table_metric: Metric | None = None  # of a table that is the output too

    def _errors(self, rows: Floats, kind: TensorType, metric: Metric | None) -> Floats:
        return kind.decode(rounding.encode(rows, kind, self._pool, metric)) - rows

    def _divergence(self, logits: Iterator[Floats]) -> float:
        def mean(found: Floats, expected: Floats, shares: Floats) -> float:
            """To second order, which cannot cancel to less than zero."""
            gaps = np.subtract(found, expected, out=found)
            gaps -= np.einsum("ij,ij->i", gaps, shares)[:, None]
            return float(np.einsum("ij,ij->i", np.square(gaps, out=gaps), shares).mean()) / 2

        return float(np.mean(list(self._pool.map(mean, logits, self._expected, self._shares))))

    def _probe(self, name: str, rows: Floats, metric: Metric | None) -> tuple[float, float]:
        """The nats that rounding it costs where the probes have come to, and a row's cost."""
        rounded = self._errors(rows, _PROBED_TYPE, metric)
        cost = _cost(_sample(rounded), metric)
        rounded += rows
        weights = {name: Stored(rounded.view(np.uint8), BY_NAME["F32"])}
        return self._divergence(self._probes.logits(weights)), max(cost, 1e-30)

    def _probe_table(self, name: str) -> tuple[Floats, float]:
        """Returns the rows that the probes look up, and the nats that rounding them costs."""
        tensor = self._stepper.file.tensors[name]
        tokens = np.unique(np.concatenate(self._probes.texts))
        stored = tensor.stored().reshape(tensor.shape[0], -1)[tokens]
        rows = np.asarray(tensor.type.decode(stored), np.float32)
        table = platform.allocate(2 * math.prod(tensor.shape))  # only these rows take memory
        rounded = rows + self._errors(rows, _PROBED_TYPE, None)
        table.view(np.float16).reshape(tensor.shape)[tokens] = rounded
        return rows, self._divergence(self._probes.logits({name: Stored(table, BY_NAME["F16"])}))

    def _compared(
        self, rows: Floats, kinds: list[TensorType], metric: Metric | None
    ) -> list[float]:
        """Each type's error over the probed type's. Plain rounding shows that well enough."""
        squares = [
            np.square(self._errors(_sample(rows), kind, None)).sum(0)
            for kind in (_PROBED_TYPE, *kinds)
        ]
        probed, *others = (s[metric.order] @ metric.weights if metric else s.sum() for s in squares)
        return [float(other / max(probed, 1e-30)) for other in others]

    def run(
        self, choices: dict[str, list[TensorType]], progress: Callable[[str], None]
    ) -> dict[str, list[float]]:
        """The nats that each of a matrix's `choices` is expected to cost."""
        file, stream = self._stepper.file, Stream(self._stepper, self._texts)
        losses: dict[str, list[float]] = {}

        def record(name: str, rows: Floats, nats: float, metric: Metric | None) -> None:
            losses[name] = [nats * share for share in self._compared(rows, choices[name], metric)]
            progress(name)

        if TABLE in choices:
            nats, cost = self._probe(TABLE, rows := files.floats(file, TABLE), None)
            looked_up = np.eye(rows.shape[1], dtype=np.float32) * (nats / cost)
            if "output.weight" in file.tensors:
                record(TABLE, rows, nats, None)
        for name in choices.keys() & self._stepper.further_tables():
            record(name, *self._probe_table(name), None)
        for index, uses in self._stepper.stages():
            if not (names := [use.name for use in uses if use.name in choices]):
                continue
            found = statistics.gather(stream, index, uses[0], self._pool)
            metric = found.metric()
            self._probes.advance(index)
            for name in names:
                nats, cost = self._probe(name, rows := files.floats(file, name), metric)
                if name == TABLE:
                    both = found.moments * (nats / cost) + looked_up
                    self.table_metric = metric = Metric(both, found.tokens)
                    nats = _cost(self._errors(_sample(rows), _PROBED_TYPE, metric), metric)
                record(name, rows, nats, metric)
        return losses
