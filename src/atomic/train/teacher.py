"""A teacher for distillation: a trained ATOMIC model, run by the engine."""

import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from atomic.convert.conversion import convert
from atomic.errors import InputError
from atomic.model import Model, load
from atomic.store import files
from atomic.text import Kind
from atomic.train.sources import Sample
from atomic.train.vocabulary import CONTROL


class EngineTeacher:
    """The student takes its tokenizer, so that both have the same vocabulary."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self._path, self._local = path, threading.local()
        if path.is_dir():
            temporary = Path(tempfile.gettempdir(), "teacher.gguf")
            self._path = cleanup.enter_context(files.scratch_beside(temporary)) / temporary.name
            convert(str(path), self._path, "f32")
        model = self._model()
        file = model.engine.plan.file
        method = file.get("tokenizer.ggml.model", str, "none")
        if method not in ("atomic", "atomic-bytes"):
            raise InputError(
                f"{path} has a vocabulary that an ATOMIC student cannot share; "
                "name an ATOMIC checkpoint or GGUF file as the teacher"
            )
        vocabulary = model.tokenizer.vocabulary
        used = np.flatnonzero(vocabulary.kinds != Kind.UNUSED).tolist()
        self._size = used[-1] + 1
        self.identity = file.digest
        self.tokenizer: dict[str, Any] = {
            "vocab": {vocabulary.tokens[token]: token for token in used},
            "special_tokens": [*CONTROL, *vocabulary.user_defined],
            "byte_level": method == "atomic-bytes",
        }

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
