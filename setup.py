"""Builds the C kernels and their Cython binding. All else is in pyproject.toml."""

import hashlib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

KERNELS = Path("src/atomic/_kernels")
sources = sorted(KERNELS.rglob("*.c"))
headers = sorted(KERNELS.rglob("*.h"))

# Saved state is reused only by the kernels that computed it; this names them.
digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources + headers)).hexdigest()

native = Extension(
    "atomic._kernels.native",
    sources=[path.as_posix() for path in (KERNELS / "native.pyx", *sources)],
    depends=[path.as_posix() for path in headers],
    include_dirs=[KERNELS.as_posix()],
    define_macros=[("SOURCE_DIGEST", f'"{digest[:16]}"')],
    libraries=["m", "pthread"],
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-Wall",
        "-Wextra",
        "-fvisibility=hidden",
        "-fno-math-errno",
        # Exactness: the compiler may not fuse a multiply and an add in one tile and not another.
        "-ffp-contract=off",
        # Python's default, which CFLAGS would replace. Without it GCC 12 fuses `rotate` regardless.
        "-fwrapv",
    ],
)

setup(ext_modules=cythonize(native, build_dir="build/cython", language_level=3))
