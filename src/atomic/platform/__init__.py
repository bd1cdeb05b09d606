"""Everything in Python that depends on the operating system. Each system has a file."""

import sys
from typing import TYPE_CHECKING

from atomic.errors import StorageError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

if sys.platform == "win32":
    from atomic.platform import windows as _family
    from atomic.platform import windows as _system
else:
    from atomic.platform import posix as _family

    if sys.platform == "darwin":
        from atomic.platform import macos as _system
    else:
        from atomic.platform import linux as _system

HUGE_PAGE = 2 << 20

default_threads, cpu_name = _system.default_threads, _system.cpu_name
available_memory, peak_rss = _system.available_memory, _system.peak_rss

let_go = _family.let_go
no_echo, set_up_terminal = _family.no_echo, _family.set_up_terminal
ENDING_SIGNALS, kill_group = _family.ENDING_SIGNALS, _family.kill_group
keep_freed_memory, return_freed_memory = _family.keep_freed_memory, _family.return_freed_memory
use_one_heap = _family.use_one_heap


def allocate(size: int, huge: bool = False) -> "NDArray[np.uint8]":
    """Zeroed, page-aligned bytes, which cost memory only once touched."""
    import numpy as np  # the command line needs this package before it has set NumPy up

    slack = HUGE_PAGE if huge else 1
    try:
        region = _family.map_memory(size + slack, huge)
    except (OSError, OverflowError):
        raise StorageError(
            f"the system refused {size / 1e6:,.0f} MB of memory; free some, "
            "use a shorter context, or run from the file with --no-pack"
        ) from None
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % slack
    return memory[start : start + size]
