"""Turns an F32 file back into a blueprint, for a test to change."""

import numpy as np

from atomic.store.gguf import GGUF
from support import tiny


def blueprint_of(path):
    file = GGUF(path)
    model = tiny.Blueprint(file.keys.pop("general.architecture"), 0)
    model.keys = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.keys.items()
        if "template" not in key
    }
    model.tensors = {
        name: t.stored().view(np.float32).reshape(t.shape) for name, t in file.tensors.items()
    }
    return model
