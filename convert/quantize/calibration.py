"""Rounds a model's matrices in the order of their use, each for the inputs that it will meet."""

from collections.abc import Callable
from concurrent.futures import Executor

from atomic.convert.quantize import files, rounding, statistics
from atomic.convert.quantize.dataflow import TABLE
from atomic.convert.quantize.metric import Floats, Metric
from atomic.convert.quantize.streams import Stepper, Stored, Stream, Text


def write(
    stepper: Stepper,
    texts: list[Text],
    table_metric: Metric | None,
    writer: files.Writer,
    pool: Executor,
    progress: Callable[[str], None],
) -> None:
    """The texts go through the original and the quantized model side by side.

    So each matrix also makes up for what the matrices before it have lost.
    """
    original, quantized = Stream(stepper, texts), Stream(stepper, texts)

    def add(name: str, rows: Floats, metric: Metric | None) -> None:
        kind = writer.slots[name].type
        files.check_range(stepper.file, name, rows, kind)
        quantized.weights[name] = Stored(rounding.encode(rows, kind, pool, metric), kind)
        writer.add(name, quantized.weights[name].data)
        progress(name)

    add(TABLE, files.floats(stepper.file, TABLE), table_metric)
    for name in stepper.further_tables():  # too large to hold, so the texts meet them unrounded
        for rows in files.float_rows(stepper.file, name):
            files.check_range(stepper.file, name, rows, writer.slots[name].type)
            writer.add(name, rounding.encode(rows, writer.slots[name].type, pool))
        progress(name)
    for index, uses in stepper.stages():
        if uses[0].name == TABLE:
            continue
        # The two models may choose other experts, so their rows do not pair up.
        beside = None if stepper.flow.routed[index] else original
        found = statistics.gather(quantized, index, uses[0], pool, beside)
        metric = None if len(found.moments) % 32 else found.metric()
        for use in uses:
            rows = files.floats(stepper.file, use.name)
            add(use.name, found.corrected(rows, use.product.scale), metric)
