import compileall
import functools
import os
import platform
import signal
import subprocess
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from atomic import _kernels

pytest.register_assert_rewrite("support")
from support import tiny  # noqa: E402
from support.stores import hub, store  # noqa: E402, F401

ROOT = Path(__file__).parents[1]
INSTRUCTION_SETS = ["avx512", "avxvnni", "avx2", "neon", "scalar"]
AVAILABLE = [isa.name for isa in _kernels.available()]


def pytest_addoption(parser):
    parser.addoption("--isa", help="test just these instruction sets; fail if one cannot run")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):  # one of xdist's workers, each of which has one core
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    else:  # under PYTHONDONTWRITEBYTECODE, every command that a test starts would compile anew
        for folder in ("src", "bench", "cli", "convert"):
            compileall.compile_dir(ROOT / folder, quiet=2)
    wanted = config.getoption("isa")
    if wanted and not set(wanted.split(",")) <= set(AVAILABLE):
        raise pytest.UsageError(f"--isa {wanted}: only {', '.join(AVAILABLE)} can run here")


def tested(config):
    return (config.getoption("isa") or ",".join(INSTRUCTION_SETS)).split(",")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        # A set that cannot run shows as one skipped test, rather than hundreds.
        shows_skips = metafunc.definition.get_closest_marker("shows_skipped_sets")
        names = [name for name in tested(metafunc.config) if name in AVAILABLE or shows_skips]
        metafunc.parametrize("isa", names, indirect=True)


def pytest_terminal_summary(terminalreporter, config):
    passed = [report.nodeid for report in terminalreporter.stats.get("passed", [])]
    parameters = Counter(p for test in passed for p in test.partition("[")[2].strip("]").split("-"))
    if not parameters.keys() & INSTRUCTION_SETS:
        return
    for name in tested(config):
        count = parameters[name]
        state = f"{count} tests ran" if name in AVAILABLE else "SKIPPED, as this CPU lacks it"
        terminalreporter.write_line(f"{name} on {platform.machine()}: {state}")


@pytest.fixture
def isa(request, monkeypatch):
    """Makes the test run once on each instruction set."""
    if request.param not in AVAILABLE:
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("ATOMIC_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """Gives the path of a random model, by family and type; "mixed" takes every type in turn."""
    folder = tmp_path_factory.mktemp("tiny")

    def path_of(family="llama", kind="q8_0"):
        path = folder / f"{family}-{kind}.gguf"
        if not path.exists() and family not in tiny.FAMILIES:
            from support import families

            families.write_random(path, family, kind)
        if not path.exists():
            tiny.FAMILIES[family]().write(path, tiny.TYPES if kind == "mixed" else kind)
        return path

    return path_of


@pytest.fixture(scope="session", params=["qwen3", "mamba2", "qwen35"])
def talking_file(request, tmp_path_factory):
    """A transformer, a recurrent and a hybrid model in turn, each with a tokenizer and ChatML."""
    from support import families

    return families.write_talking(tmp_path_factory.mktemp("talking") / "m.gguf", request.param)


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def llama_cpp():
    """Gives the path of one of llama.cpp's programs."""
    folder = os.environ.get("LLAMA_CPP_BIN") or pytest.fail("LLAMA_CPP_BIN is not set")
    return lambda program: f"{folder}/{program}"


@pytest.fixture(scope="session")
def llama_logits(llama_cpp, tmp_path_factory):
    """Gives llama.cpp's logits after each token, through its library beside its programs."""
    root, program = Path(llama_cpp("")).parent, tmp_path_factory.mktemp("peer") / "logits"
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lllama", "-lggml"]
    source = Path(__file__).parent / "support/llama_logits.c"
    subprocess.run(["cc", source, "-o", program, *flags], check=True)

    def run(path, ids):
        done = subprocess.run([program, path, *map(str, ids)], capture_output=True)
        if b"unknown model architecture: 'lfm3'" in done.stderr:
            pytest.skip("this llama.cpp is older than LFM3")
        assert done.returncode == 0, done.stderr.decode()[-1500:]
        return np.frombuffer(done.stdout, np.float32).reshape(len(ids), -1)

    return run


@pytest.fixture(scope="session")
def smollm2(request, tmp_path_factory):
    """Gives a model by size. xdist's workers share its files."""
    from support.smollm2 import SmolLM2

    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent
    return functools.cache(lambda size: SmolLM2(size, folder / f"smollm2-{size}"))


@pytest.fixture
def every_draft(monkeypatch):
    """Verifies the first tokens of each reply's drafter, whatever the timings are."""

    def choose(offers, _costs):
        drafts = [offer.speculator.drafter.drafts(offer.history) for offer in offers]
        counts = [min(offer.most, 9) for offer in offers]
        return [[token for token, _ in islice(*pair)] for pair in zip(drafts, counts, strict=True)]

    monkeypatch.setattr("atomic.generation.speculation.choose", choose)
