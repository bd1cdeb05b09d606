import platform
from pathlib import Path

import pytest

import atomic
from atomic import _kernels


@pytest.mark.shows_skipped_sets
def test_the_variable_forces_an_instruction_set(isa, tiny_file):
    assert atomic.load(tiny_file()).engine.isa.name == isa


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch, tiny_file):
    monkeypatch.setenv(
        "ATOMIC_ISA", "avx2" if platform.machine() in ("aarch64", "arm64", "ARM64") else "neon"
    )
    with pytest.raises(atomic.InputError, match=r"does not run on this CPU.*scalar"):
        atomic.load(tiny_file())


def test_detection_agrees_with_the_kernel(request):
    if request.config.getoption("isa") or not Path("/proc/cpuinfo").exists():
        pytest.skip("needs Linux's own list of the CPU's features")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avxvnni": {"avx_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon": {"asimd"},
        "scalar": set(),
    }
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert [isa.name for isa in _kernels.available()] == expected
