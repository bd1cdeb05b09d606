"""Stands in for llama-bench with eager PyTorch in FP32."""

import argparse
from pathlib import Path

from atomic._gguf import GGUF
from atomic.bench import _stand_in


def _load(flags: argparse.Namespace) -> _stand_in.Subject:
    import torch

    from atomic.bench._pytorch_models import Atomic, Transformers

    torch.set_num_threads(flags.t)
    file = GGUF(Path(flags.m))
    return Atomic(file) if file.architecture == "atomic" else Transformers(file)


if __name__ == "__main__":
    _stand_in.main(_load)
