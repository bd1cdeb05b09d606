"""A teacher for distillation: a trained ATOMIC model, run by the engine."""

import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from atomic.errors import InputError
from atomic.model import Model, load
from atomic.train.sources import Sample
from atomic.train.start import as_gguf, tokenizer_of


class EngineTeacher:
    """The student takes its tokenizer, so that both have the same vocabulary."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self._path, self._local = cleanup.enter_context(as_gguf(path)), threading.local()
        if not (tokenizer := tokenizer_of(self._model())):
            raise InputError(
                f"{path} has a vocabulary that an ATOMIC student cannot share; "
                "name an ATOMIC checkpoint or GGUF file as the teacher"
            )
        self.tokenizer = tokenizer
        self.identity = self._model().engine.plan.file.digest
        self._size = max(tokenizer["vocab"].values()) + 1

    def _model(self) -> Model:
        """One for each thread, since a model runs one call at a time."""
        if not hasattr(self._local, "model"):
            self._local.model = load(self._path, threads=1)
        model: Model = self._local.model
        return model

    def __call__(self, shard: list[Sample]) -> torch.Tensor:
        rows = [
            self._model()
            .session()
            .feed(sample.ids[:-1], all_logits=True)[np.array(sample.scored) - 1, : self._size]
            for sample in shard
        ]
        return torch.from_numpy(np.concatenate(rows))
