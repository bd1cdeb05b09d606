"""Our reader against the `gguf` package, and against files that are not what they should be."""

import random
import struct

import gguf
import numpy as np
import pytest

import atomic
from atomic.store.gguf import GGUF
from support import tiny


def refusal(path):
    with pytest.raises(atomic.ModelError) as caught:
        atomic.load(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def test_header_is_read_as_the_gguf_package_reads_it(family, tiny_file):
    path = tiny_file(family, "mixed")
    ours, theirs = GGUF(path), gguf.GGUFReader(path)
    fields = {k: field.contents() for k, field in theirs.fields.items() if k[:5] != "GGUF."}
    assert {k: np.asarray(v, object).tolist() for k, v in ours.keys.items()} == fields
    assert [(name, t.type.name, t.shape, t.offset, t.size) for name, t in ours.tensors.items()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><html>", "HTML page"),
        (b"PK\x03\x04" + bytes(100), "not a GGUF file"),
        (b"GGUF", "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "more than the file can hold"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "more than the file can hold"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1) + bytes(9), "past the end"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 6, 2**62), "more than the file can"),
        (b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 99, "levels"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "'general.architecture' is missing"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "model.gguf")


def test_paths_that_are_no_file(tmp_path):
    assert "does not exist" in refusal(tmp_path / "missing.gguf")
    assert "is a folder" in refusal(tmp_path)


def test_a_file_cut_anywhere_is_refused(tiny_file, tmp_path):
    whole = tiny_file().read_bytes()
    for length in [*range(4, 6000, 37), len(whole) // 2, len(whole) - 1]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / "cut.gguf")


def test_an_offset_beyond_the_file_is_refused(tiny_file, tmp_path):
    data = bytearray(tiny_file().read_bytes())
    name = b"output_norm.weight"
    struct.pack_into("<Q", data, data.index(name) + len(name) + 16, 2**63)
    (tmp_path / "far.gguf").write_bytes(data)
    assert "'output_norm.weight' ends at byte" in refusal(tmp_path / "far.gguf")


@pytest.mark.filterwarnings("ignore::atomic.errors.Notice")
def test_a_damaged_header_is_refused_or_runs(family, tiny_file, tmp_path):
    whole, rng, refused = tiny_file(family).read_bytes(), random.Random(0), 0
    header = min(tensor.offset for tensor in GGUF(tiny_file(family)).tensors.values())
    for trial in range(400):
        data = bytearray(whole)
        at = rng.choice([rng.randrange(header), rng.randrange(500), header - rng.randrange(1500)])
        data[at] = rng.choice([0, 1, 255, data[at] ^ 1 << rng.randrange(8)])
        (tmp_path / f"{trial}.gguf").write_bytes(data)
        try:
            model = atomic.load(tmp_path / f"{trial}.gguf", threads=1)
            model.chat([{"role": "user", "content": "the"}], max_tokens=2)
        except atomic.AtomicError:
            refused += 1
        (tmp_path / f"{trial}.gguf").unlink()
    assert 100 < refused < 400


def test_an_unsupported_type_is_named(tmp_path):
    path = tiny.llama().write(tmp_path / "model.gguf", "q8_0")
    data = bytearray(path.read_bytes())
    name = b"token_embd.weight"
    data[data.index(name) + len(name) + 20] = 15  # after its two dimensions
    path.write_bytes(data)
    assert "type Q8_K" in refusal(path)
