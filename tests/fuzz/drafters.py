"""Trained drafters' files."""

import copy
from array import array
from itertools import islice
from pathlib import Path

import numpy as np

import atomic
from atomic.store.gguf import GGUF, TYPES
from fuzz.edits import NUMBERS
from fuzz.models import encoded

_FIXTURES = Path(__file__).parents[1] / "fixtures"


class Drafters:
    def __init__(self, folder):
        self._path, file = folder / "fuzzed.gguf", GGUF(_FIXTURES / "drafter-v1/model.gguf")
        keys = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.keys.items()}
        tensors = {name: [t.type.number, list(t.shape)] for name, t in file.tensors.items()}
        self._seed = keys, tensors
        self._data = {name: t.stored().tobytes() for name, t in file.tensors.items()}

    def __call__(self, choose):
        (keys, tensors), data = copy.deepcopy(self._seed), dict(self._data)
        for _ in choose.few():
            name, action = choose.of(tensors), choose.below(8)
            if action == 0:
                choose.edit_tree(keys)
            elif action == 1:
                tensors[name][0] = choose.of(TYPES)
            elif action == 2:  # a size changes everywhere
                old, new = choose.of(tensors[name][1]), choose.of(NUMBERS[1:21])
                keys |= {k: new for k, v in keys.items() if v == old}
                for each in tensors.values():
                    each[1] = [new if side == old else side for side in each[1]]
            else:
                data[name] = choose.edit_bytes(data[name])
        body = b""
        for name, tensor in tensors.items():
            size = len(encoded({}, {name: tensor})[1])
            body += data[name][:size].ljust(size, b"\0")
        self._path.unlink(missing_ok=True)
        self._path.write_bytes(encoded(keys, tensors)[0] + body)
        with atomic.load(_FIXTURES / "atomic-v1.gguf", threads=1, draft=self._path) as model:
            plan, drafter = model.engine.plan, model.drafting("")
            history = array("i", range(plan.vocabulary))
            drafter.observe(None, len(history) - 1, np.ones((1, plan.hidden_width), np.float32))
            drafter.observe_logits(np.linspace(0, 9, plan.vocabulary, dtype=np.float32))
            drafts = islice(drafter.drafts(history), 3)
            assert all(0 <= token < plan.vocabulary for token, _ in drafts)
