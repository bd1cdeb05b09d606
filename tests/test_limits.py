"""Past each limit comes a refusal that names it, within little memory."""

import json
import struct
import sys

import pytest

from atomic.store import limits
from fuzz.models import encoded
from support import capped, commands, families, tiny

REFUSE = """
try:
    {}
except atomic.AtomicError as error:
    print(error)
"""
LOAD = REFUSE.format("atomic.load(sys.argv[1], threads=1)")


def sparse(path, start, size=1 << 30):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def header(tensors, keys, layout="", *values):
    """With a first key that has no name."""
    return b"GGUF" + struct.pack(f"<IQQQ{layout}", 3, tensors, keys, 0, *values)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (header(limits.TENSORS + 1, 0), "more than 65,536 tensors"),
        (header(0, limits.KEYS + 1), "more than 65,536 keys"),
        (header(0, 1, "IIQ", 9, 9, limits.KEYS), "more than 65,536 keys"),
        (header(0, 1, "IIQ", 9, 8, limits.STRINGS + 1), "more than 4,194,304 strings"),
        (header(0, 1, "IIQ", 9, 0, limits.HEADER_BYTES), "more than 268,435,456 bytes"),
        (header(0, 1, "IQ", 8, limits.HEADER_BYTES), "more than 268,435,456 bytes"),
    ],
    ids=["tensors", "keys", "lists", "strings", "numbers", "text"],
)
def test_headers(tmp_path, start, cause):
    assert cause in capped.python(LOAD, sparse(tmp_path / "m.gguf", start), megabytes=1024 + 50)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.block_count", limits.LAYERS + 1, "out of range at 1025"),
        ("split.count", limits.PARTS + 1, "out of range at 257"),
        ("tokenizer.ggml.tokens", ["x" * 16385] * 262, "a token of over 16,384"),
        ("tokenizer.ggml.tokens", [f"{n:9000}" for n in range(262)], "special tokens have over"),
    ],
    ids=["layers", "parts", "token", "special"],
)
def test_keys(tmp_path, key, value, cause):
    model = tiny.llama()
    model.keys |= {"tokenizer.ggml.token_type": [3] * 262, key: value}
    assert cause in capped.python(LOAD, model.write(tmp_path / "m.gguf"), megabytes=50)


def test_tensors_that_share_their_bytes(tmp_path):
    start, _ = encoded({"general.architecture": "llama"}, {f"{n}": [0, [2**21]] for n in range(99)})
    assert "overlap" in capped.python(LOAD, sparse(tmp_path / "m.gguf", start, 17 << 20))


def test_a_session_header(tiny_file, tmp_path):
    path = sparse(tmp_path / "saved", b"ATOMSESS" + struct.pack("<II", 2, limits.HEADER_BYTES + 1))
    program = REFUSE.format("atomic.load(sys.argv[1], threads=1).session(sys.argv[2])")
    assert "damaged" in capped.python(program, tiny_file(), path, megabytes=50)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "larger than 256 MiB"),
        ("[" + "{}," * 2**22 + "0]", "over 8,388,608 values"),
        ("[" * 100_000, "not valid JSON"),
        (json.dumps(families.CONFIGS["lfm2"] | {"num_hidden_layers": 2**31 - 1}), "and 1,024"),
    ],
    ids=["size", "values", "nesting", "layers"],
)
def test_checkpoints(tmp_path, content, cause):
    sparse(tmp_path / "model.safetensors", b"", 0)
    config = tmp_path / "config.json"
    config.write_text(content) if content else sparse(config, b"{")
    program = "from pathlib import Path\nfrom atomic.convert.conversion import convert"
    program += REFUSE.format("convert(sys.argv[1], Path(sys.argv[1], 'out'), 'f16')")
    assert cause in capped.python(program, tmp_path, megabytes=100)


@pytest.mark.skipif(sys.platform == "win32", reason="reads a device")
def test_a_prompt_without_an_end():
    assert "larger than 256 MiB" in commands.refusal("run", "-f", "/dev/zero")
