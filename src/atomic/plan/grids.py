"""The grids of the IQ1, IQ2 and IQ3 types, in the form that `_kernels/loops/codebooks.h` reads."""

import numpy as np
from numpy.typing import NDArray

from atomic.platform.locks import importing

# The bit of an entry at which each column's rank starts.
_OF_EIGHT, _OF_FOUR = (0, 8, 2, 10, 4, 12, 6, 14), (0, 8, 4, 12)
_SHIFTS = {"IQ1": _OF_EIGHT, "IQ2": _OF_EIGHT, "IQ3": _OF_FOUR}

_grids: dict[str, NDArray[np.uint16]] = {}  # never replaced, as plans hold their addresses


def grid_address(type_name: str) -> int:
    """Returns 0 for a type without a grid."""
    if not (shifts := _SHIFTS.get(type_name[:3])):
        return 0
    with importing:
        if type_name not in _grids:
            from gguf import quants

            definition = getattr(quants, type_name)
            definition.init_grid()
            ranks = np.searchsorted(definition.grid_map, definition.grid.reshape(-1, len(shifts)))
            _grids[type_name] = (ranks << shifts).sum(1).astype(np.uint16)
    return _grids[type_name].ctypes.data
