"""Stands in for llama-bench where llama.cpp is installed as `llama-cpp-python`."""

import argparse
import importlib

from atomic.bench import stand_in


class _LlamaCpp:
    weight_bytes: int | None = None

    def __init__(self, flags: argparse.Namespace) -> None:
        self._model = importlib.import_module("llama_cpp").Llama(
            flags.m,
            n_ctx=flags.d + max(flags.p + flags.n),
            n_threads=flags.t,
            n_threads_batch=flags.t,
            flash_attn=bool(flags.fa),
            verbose=False,
        )
        self.vocabulary: int = self._model.n_vocab()

    def reset(self) -> None:
        self._model.reset()

    def feed(self, ids: list[int]) -> None:
        self._model.eval(ids)


if __name__ == "__main__":
    stand_in.main(_LlamaCpp)
