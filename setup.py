"""Builds the C kernels and their binding, and finds the packages. All else is in pyproject.toml."""

import hashlib
import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("src/atomic/_kernels")
sources = sorted(KERNELS.rglob("*.c"))
headers = sorted(KERNELS.rglob("*.h"))

# Saved state is reused only by the kernels that computed it; this names them.
digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources + headers)).hexdigest()

# One wheel serves Python 3.11 and all later ones, except those without the GIL.
stable = not sysconfig.get_config_var("Py_GIL_DISABLED")

native = Extension(
    "atomic._kernels.native",
    sources=[path.as_posix() for path in (KERNELS / "native.pyx", *sources)],
    depends=[path.as_posix() for path in headers],
    include_dirs=[KERNELS.as_posix()],
    define_macros=[("SOURCE_DIGEST", f'"{digest[:16]}"')]
    + [("Py_LIMITED_API", "0x030B0000")] * stable,
    py_limited_api=stable,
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
        *shlex.split(os.environ.get("ATOMIC_CFLAGS", "")),  # unlike CFLAGS, these come last and win
    ],
)


class BuildInParallel(build_ext):
    """Each instruction set is a large file, and setuptools compiles one file at a time."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if os.name == "nt" and not self.compiler:  # Microsoft's compiler lacks GNU C's vectors
            self.compiler = "mingw32"

    def _fit_the_system(self, extension: Extension) -> None:
        if not self.plat_name.startswith("win"):
            extension.libraries += ["m", "pthread"]
            return
        extension.define_macros.append(("MS_WIN64", None))
        extension.extra_link_args.append("-static")  # needs none of the compiler's DLLs
        if b"clang" not in subprocess.check_output([self.compiler.compiler_so[0], "--version"]):
            # GCC spills AVX registers with aligned moves, to a stack that it does not align.
            extension.extra_compile_args.append("-Wa,-muse-unaligned-vector-move")

    def get_libraries(self, extension: Extension) -> list[str]:
        """With MinGW, setuptools would link the stable ABI's wheel to one Python's DLL."""
        if stable and self.plat_name.startswith("win"):
            return [*extension.libraries, "python3"]
        return super().get_libraries(extension)

    def build_extensions(self) -> None:
        self._fit_the_system(*self.extensions)
        compile_all = self.compiler.compile

        def compile_each(files: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda file: compile_all([file], **options)[0], files))

        self.compiler.compile = compile_each
        super().build_extensions()


# pyproject.toml maps these folders into the package. bench/scripts is not installed.
top_level = find_packages(include=["bench*", "cli*", "convert*"], exclude=["bench.scripts"])

setup(
    packages=[*find_packages("src"), *(f"atomic.{name}" for name in top_level)],
    ext_modules=cythonize(native, build_dir="build/cython", language_level=3),
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable else {},
)
