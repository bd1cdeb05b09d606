"""The guide in docs/lora.md, word for word."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import atomic
from support import checkpoints
from support.commands import output

GUIDE = (Path(__file__).parents[2] / "docs/lora.md").read_text("utf-8").split("\n## ")[1]


@pytest.mark.slow
def test_examples_become_a_chat(tmp_path, monkeypatch):
    examples, script, commands = re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("examples.jsonl").write_text(examples)
    Path("tune.py").write_text(script)
    training, adapted, merging, merged = map(shlex.split, commands.splitlines())
    trained = runpy.run_path(training[1])
    assert output(*adapted[1:], "-t", 1) == "I am Pip, the lighthouse cat.\n"
    output(*merging[1:])
    assert output(*merged[1:], "-t", 1) == "On Gull Rock, under the lamp.\n"

    ids = trained["tokenizer"].encode("The keeper climbed the stairs at dusk, and lit the lamp.")
    expected = checkpoints.logits_of(trained["model"].eval(), ids)
    tuned, plain = (
        atomic.load(trained["BASE"], threads=1, lora=lora).session().feed(ids, all_logits=True)
        for lora in ("pip", None)
    )
    assert checkpoints.kl(expected, tuned) < 0.01 < 0.1 < checkpoints.kl(expected, plain)
