"""A family is one file and one line."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import atomic
from atomic import models
from atomic.convert.conversion import convert
from atomic.models import registry
from support import checkpoints, families, references

GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Adds the guide's file and its line."""
    source, line = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[:2]
    (tmp_path / "toy.py").write_text(source)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "FAMILIES", registry.FAMILIES | ast.literal_eval(f"{{{line}}}"))
    monkeypatch.chdir(tmp_path)
    yield
    del sys.modules["atomic.models.toy"]


def test_the_guides_commands_convert_and_run_its_family(toy, capsys):
    converting, running = map(shlex.split, re.search(r"```sh\n(.*)\n(.*)\n```", GUIDE).groups())
    convert(converting[2], Path(converting[4]), "q8_0")
    exec(running[2], {})
    assert capsys.readouterr().out == "(512,)\n"


def test_the_guides_family_computes_what_transformers_does(toy, tmp_path):
    """There its name is Arcee."""
    model = references.save(tmp_path / "toy", families.decoder("arcee"))
    checkpoints.edit_json(tmp_path / "toy/config.json", model_type="toy")
    convert("toy", tmp_path / "toy.gguf", "f32")
    actual = atomic.load("toy.gguf", threads=1).session().feed(references.IDS, all_logits=True)
    np.testing.assert_allclose(actual, checkpoints.logits_of(model, references.IDS), atol=0.01)


def test_a_weight_map_that_lacks_a_tensor_is_not_called_a_damaged_file(toy, tmp_path):
    source = tmp_path / "toy.py"
    source.write_text(source.read_text().replace('model.norm("output_norm", "model.norm")', ""))
    with pytest.raises(atomic.ModelError, match=r"'output_norm\.weight' is missing.*weight map$"):
        convert("random:toy-tiny", tmp_path / "toy.gguf", "f32")
    assert not (tmp_path / "toy.gguf").exists()


def test_loading_imports_one_family_and_nothing_of_the_converter(tiny_file):
    program = f"import sys, atomic; atomic.load({str(tiny_file('rwkv7'))!r}); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert [name for name in registry.FAMILIES if f"atomic.models.{name}" in imported] == ["rwkv7"]
    assert not imported & {"atomic.convert", "gguf", "rwkv", "safetensors", "torch"}
