"""Describe this machine, and a model."""

import argparse
import math
from collections import Counter

from atomic import __version__
from atomic.cli import loading, terminal
from atomic.cli.terminal import megabytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model(parser)


def _machine() -> list[tuple[str, str]]:
    from atomic import _kernels, platform

    available = ", ".join(isa.name for isa in _kernels.available())
    return [
        ("version", __version__),
        ("CPU", platform.cpu_name()),
        ("kernels", f"{_kernels.choose().name} (available: {available})"),
        ("threads", str(platform.default_threads())),
    ]


def _model(name: str) -> list[tuple[str, str]]:
    from atomic._kernels.native import PAGE_TOKENS
    from atomic.models import plan_for
    from atomic.plan import EncoderPlan
    from atomic.store.gguf import GGUF
    from atomic.store.names import locate
    from atomic.text import tokenizer_of

    file = GGUF(locate(name).path)
    plan = plan_for(file, pack=False)
    tokenizer = "none"
    if tokenizer_of(file, plan.vocabulary):
        names = (file.keys.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
        tokenizer = ", ".join(name for name in names if isinstance(name, str))
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.size
    far, sliding = (size / PAGE_TOKENS for size in plan.kv_layout.page_bytes)
    window = plan.kv_layout.sliding_window
    encoder = []
    if isinstance(plan, EncoderPlan):
        gives = f"vectors of {plan.result.width:,}" if plan.task == "embed" else "scores"
        encoder = [("gives", gives), ("pooling", plan.pooling)]
        encoder += [("tokens a text", f"{plan.usual_context:,}")]
    return [
        ("", ""),
        (
            "model",
            f"{file.path} ({megabytes(sum(len(part.data) for part in (file, *file.parts)))})",
        ),
        ("architecture", file.architecture),
        ("parameters", f"{sum(math.prod(t.shape) for t in file.tensors.values()):,}"),
        *((name.replace("_", " "), f"{value:,}") for name, value in plan.shape.items()),
        ("vocabulary", f"{plan.vocabulary:,}"),
        ("context", f"{plan.context:,}" if plan.context else "no limit"),
        *encoder,
        ("tensor types", ", ".join(f"{name} {megabytes(n)}" for name, n in sizes.most_common())),
        ("tokenizer", tokenizer),
        ("chat template", "yes" if file.get("tokenizer.chat_template", str, "") else "no"),
        ("recurrent state", megabytes(4 * plan.state_floats) if plan.state_floats else "none"),
        ("memory per token", megabytes(far) if far else "none"),
        *[("sliding window", f"{window:,} tokens, {megabytes(window * sliding)}")] * bool(window),
    ]


def main(arguments: argparse.Namespace) -> None:
    terminal.print_table(_machine() + ([] if arguments.model is None else _model(arguments.model)))
