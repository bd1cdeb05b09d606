"""Sets PyTorch up for training on this machine."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from atomic import _kernels, platform
from atomic._kernels import native
from atomic.errors import InputError, StorageError


def activations_type(precision: str) -> torch.dtype:
    """`auto` is BF16 where the CPU has instructions for it; emulated, it is slower than F32."""
    native_bf16 = native.has_bf16() and _kernels.choose().name == "avx512"
    if precision == "bf16" and not native_bf16:
        raise InputError("BF16 needs a CPU with AVX-512 BF16; use --precision f32")
    return torch.bfloat16 if native_bf16 and precision != "f32" else torch.float32


@contextmanager
def workers(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each run whole operations. At these sizes that beats splitting each one."""
    platform.keep_freed_memory()  # page faults would cost more than the arithmetic
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        raise StorageError("out of memory; lower --context, --threads or the preset") from None
    finally:
        torch.set_num_threads(before)
