"""Stands in for llama-bench with eager PyTorch in FP32."""

import argparse
from pathlib import Path

from atomic.bench import stand_in
from atomic.store.gguf import GGUF


def _load(flags: argparse.Namespace) -> stand_in.Subject:
    import torch

    from atomic.bench.pytorch_models import Atomic, Transformers

    torch.set_num_threads(flags.t)
    file = GGUF(Path(flags.m))
    return Atomic(file) if file.architecture == "atomic" else Transformers(file)


if __name__ == "__main__":
    stand_in.main(_load)
