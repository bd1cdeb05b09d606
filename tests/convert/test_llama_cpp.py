"""Each engine opens the other's files, and computes the same from them."""

import json
import re
import subprocess

import gguf
import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.mixes import MIXES
from atomic.convert.quantize.request import Request
from support import checkpoints, commands, corpus, tiny

pytestmark = pytest.mark.peer


def run(*words, fails=False):
    done = subprocess.run(list(map(str, words)), capture_output=True, errors="replace")
    assert bool(done.returncode) == fails, done.stderr
    return done.stdout, done.stderr


def logged(pattern, *words, fails=False):
    """llama.cpp does not flush its log at exit, so on a busy machine the last lines can be lost."""
    for _ in range(8):
        log = "".join(run(*words, fails=fails))
        if found := re.search(pattern, log):
            return found
    pytest.fail(log)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(corpus.text("prose")[:3000].replace("\\", "") + ".")
    return path


def assert_same_perplexity(llama_cpp, path, text, tolerance):
    shared = ("-f", text, "-c", 64, "--chunks", 4)
    words = llama_cpp("llama-perplexity"), "-m", path, "-b", 64, *shared
    theirs = float(logged(r"Final estimate: PPL = ([\d.]+)", *words)[1])
    ours = json.loads(commands.output("eval", "perplexity", path, *shared, "--json"))
    assert ours["perplexity"] == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("kind", tiny.TYPES)
def test_it_opens_ours(llama_cpp, text, kind, tmp_path):
    checkpoints.llama_folder(tmp_path, tie_word_embeddings=kind.endswith("0"))
    convert(str(tmp_path), tmp_path / "m.gguf", kind)
    assert_same_perplexity(llama_cpp, tmp_path / "m.gguf", text, 1e-3 if kind[0] == "f" else 5e-3)


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "q4_1"])
@pytest.mark.parametrize("tied", [True, False])
def test_we_quantize_as_it_does(llama_cpp, kind, tied, tmp_path):
    checkpoints.llama_folder(tmp_path, tie_word_embeddings=tied)
    for name in ("f32", kind):
        convert(str(tmp_path), tmp_path / f"{name}.gguf", name)
    run(llama_cpp("llama-quantize"), tmp_path / "f32.gguf", tmp_path / "theirs.gguf", kind)
    ours, theirs = (
        {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / f"{kind}.gguf", tmp_path / "theirs.gguf")
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "q4_1"])
@pytest.mark.parametrize("width", [64, 256])
def test_we_open_its(llama_cpp, text, kind, width, tmp_path):
    checkpoints.llama_folder(tmp_path, hidden_size=width, tie_word_embeddings=kind.endswith("0"))
    convert(str(tmp_path), tmp_path / "f16.gguf", "f16")
    run(llama_cpp("llama-quantize"), tmp_path / "f16.gguf", tmp_path / "theirs.gguf", kind)
    assert_same_perplexity(llama_cpp, tmp_path / "theirs.gguf", text, 5e-3)


@pytest.mark.published
def test_smollm2_both_ways(llama_cpp, smollm2, text):
    path = smollm2("135M").quantized_by(llama_cpp("llama-quantize"), "q4_0")
    ids, _ = run(llama_cpp("llama-tokenize"), "-m", path, "-f", text, "--ids", "--log-disable")
    assert json.loads(ids) == atomic.load(path).tokenizer.encode(text.read_text())
    assert_same_perplexity(llama_cpp, path, text, 0.02)


@pytest.fixture(scope="module", params=[64, 256])
def layered(request, tmp_path_factory):
    """Deep enough for the mixes to favour some layers."""
    folder = tmp_path_factory.mktemp("layered")
    checkpoints.llama_folder(
        folder, hidden_size=request.param, intermediate_size=256, num_hidden_layers=16
    )
    convert(str(folder), folder / "f16.gguf", "f16")
    return folder / "f16.gguf"


@pytest.mark.parametrize("mix", [mix for mix in MIXES if "q" in mix])
def test_our_mixes_have_its_types_and_no_larger_errors(llama_cpp, layered, mix, tmp_path):
    quantize(layered, tmp_path / "ours.gguf", Request(mix))
    run(llama_cpp("llama-quantize"), layered, tmp_path / "theirs.gguf", mix)
    source, ours, theirs = (
        {t.name: t for t in gguf.GGUFReader(path).tensors}
        for path in (layered, tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    )
    errors = np.zeros(2)
    for name, tensor in source.items():
        assert ours[name].tensor_type == theirs[name].tensor_type, name
        for index, found in enumerate((ours[name], theirs[name])):
            values = gguf.dequantize(found.data, found.tensor_type)
            errors[index] += np.square(values - tensor.data).sum()
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("tied", [True, False])
def test_it_runs_our_calibrated_files_or_refuses_them(llama_cpp, text, tied, tmp_path):
    checkpoints.llama_folder(tmp_path, hidden_size=256, tie_word_embeddings=tied)
    convert(str(tmp_path), source := tmp_path / "f16.gguf", "f16")
    path = tmp_path / "m.gguf"
    quantize(source, path, Request(bits=5, text="self", chunks=8, rotate=not tied))
    assert_same_perplexity(llama_cpp, path, text, 0.01)
    if tied:
        quantize(source, path, Request("q4_0", rotate=True))
        words = llama_cpp("llama-perplexity"), "-m", path, "-f", text
        assert logged("unknown model architecture: 'atomic-rotated'", *words, fails=True)
