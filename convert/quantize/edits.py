"""Changes to a model's weights that leave what it computes as it was."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from atomic.convert.quantize import files
from atomic.convert.quantize.formats import BY_NAME
from atomic.convert.quantize.metric import Floats
from atomic.store.gguf import GGUF

Change = Callable[[Floats], Floats]  # of a whole tensor, as [rows, columns]


@dataclass
class Edits:
    changes: dict[str, list[Change]] = field(default_factory=dict)
    added: dict[str, Floats] = field(default_factory=dict)  # the matrices are kept in F16
    keys: dict[str, str | int] = field(default_factory=dict)

    def change(self, name: str, how: Change) -> None:
        self.changes.setdefault(name, []).append(how)

    def _rows(self, source: GGUF, name: str) -> Iterable[Floats]:
        if name not in self.added and name not in self.changes:
            return files.float_rows(source, name)
        values = self.added[name] if name in self.added else files.floats(source, name)
        for how in self.changes.get(name, ()):
            values = how(values)
        return [values]

    def write(self, source: GGUF, path: Path, matrices: dict[str, int]) -> GGUF:
        """What changes, and quantized `matrices`, become F16 unless they are F32."""
        half, single = BY_NAME["F16"], BY_NAME["F32"]
        types = {
            name: single if tensor.type == single else half
            for name, tensor in source.tensors.items()
            if name in self.changes or (name in matrices and tensor.type.block > 1)
        }
        slots = files.slots_of(source, types)
        slots |= {
            name: files.Slot(half if values.ndim > 1 else single, values.shape)
            for name, values in self.added.items()
        }
        with files.rewriting(source, path, slots, self.keys) as writer:
            for name in (*types, *self.added):
                kind, cure = slots[name].type, "leave out --rotate and calibration"
                for values in self._rows(source, name):
                    files.check_range(source, name, values, kind, cure)
                    writer.add(
                        name, np.ascontiguousarray(values, f"<f{kind.block_bytes}").view("B")
                    )
        return GGUF(path)


def bias_of(name: str) -> str:
    return name.removesuffix(".weight") + ".bias"
