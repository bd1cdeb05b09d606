import json
import math
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import atomic
from atomic import InputError
from atomic.convert.conversion import convert
from atomic.models.atomic import AtomicConfig
from atomic.models.pytorch.atomic import AtomicLM
from atomic.train import folder
from atomic.train.trainer import Trainer
from support import checkpoints, training

FIXTURES = Path(__file__).parent.parent / "fixtures"


class Killed(BaseException):
    pass


def killed_at(step):
    def on_step(status):
        if status.step == step:
            raise Killed

    return on_step


def weights(result):
    return (result.model.parent / "model.safetensors").read_bytes()


def test_the_folder_has_the_published_layout_and_the_gguf_matches_it(tmp_path):
    result = training.run(tmp_path, steps=20)
    stored = json.loads((tmp_path / "out/config.json").read_text())
    model = AtomicLM(AtomicConfig(**{key: stored[key] for key in AtomicConfig.__annotations__}))
    loaded = model.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == (["lm_head.weight"], [])
    assert result.parameters == sum(parameter.numel() for parameter in model.parameters())
    engine = atomic.load(result.model)
    ids = engine.tokenizer.encode(training.TEXT[:200])
    expected = model(torch.tensor([ids]))[0].detach()
    np.testing.assert_allclose(engine.session().feed(ids, all_logits=True), expected, atol=2e-3)


def test_threads_and_interruptions_change_no_bit(tmp_path):
    options = {"steps": 12, "batch_tokens": 3072, "precision": "auto", "checkpoint_seconds": 1e-9}
    expected = training.run(tmp_path / "whole", threads=1, **options)
    for step, threads in ((1, 2), (7, 3)):
        with pytest.raises(Killed):
            training.run(tmp_path / "cut", threads=threads, on_step=killed_at(step), **options)
    steps = []
    resumed = training.run(tmp_path / "cut", on_step=lambda s: steps.append(s.step), **options)
    assert steps == [7, 8, 9, 10, 11, 12]
    assert (weights(resumed), resumed.tokens) == (weights(expected), expected.tokens)
    assert weights(training.run(tmp_path / "seed", seed=1, **options)) != weights(expected)


def test_the_recall_task_keeps_to_the_vocabulary_limit(tmp_path):
    with pytest.raises(InputError, match="use --vocab-size 1102"):
        training.run(tmp_path, None, task="mqar", steps=1)


def test_a_time_budget_ends_the_run_and_counts_earlier_time(tmp_path):
    first = training.run(tmp_path, seconds=0.3, steps=10**9)
    assert first.seconds >= 0.3
    assert training.run(tmp_path, seconds=0.3).steps == first.steps
    assert training.run(tmp_path, steps=first.steps + 2).steps == first.steps + 2


@pytest.mark.parametrize("rate", [30.0, 1e25])
def test_a_diverging_loss_stops_the_run_and_keeps_a_good_checkpoint(tmp_path, rate):
    training.run(tmp_path, steps=10)
    good = (tmp_path / "out/model.gguf").read_bytes()
    with pytest.raises(InputError, match=r"diverged .* lower --lr"):
        training.run(tmp_path, steps=60, learning_rate=rate, checkpoint_seconds=1e-9)
    assert (tmp_path / "out/model.gguf").read_bytes() == good
    losses = []
    training.run(tmp_path, steps=60, on_step=lambda status: losses.append(status.loss))
    assert losses[-1] < losses[0] < math.log(training.SHAPE.vocab_size)


@pytest.mark.parametrize(("change", "name"), [({"seed": 3}, "seed"), ({"data": "other"}, "data")])
def test_another_run_does_not_take_over_a_folder(tmp_path, change, name):
    before = weights(training.run(tmp_path, steps=1))
    with pytest.raises(InputError, match=f"holds a run with another {name};"):
        training.run(tmp_path, steps=2, **change)
    assert (tmp_path / "out/model.safetensors").read_bytes() == before


def test_someone_elses_checkpoint_and_a_busy_folder_are_left_alone(tmp_path):
    checkpoints.atomic_folder(tmp_path / "out")
    with pytest.raises(InputError, match="name another folder"):
        training.run(tmp_path, steps=1)
    with folder.claimed(tmp_path / "busy/out"), pytest.raises(InputError, match="another program"):
        training.run(tmp_path / "busy", steps=1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "damaged"),
        (lambda data: data.replace(b'"format_version":"2"', b'"format_version":"9"'), "newer"),
    ],
)
def test_a_damaged_state_is_refused(tmp_path, damage, cause):
    training.run(tmp_path, steps=1)
    path = tmp_path / "out" / folder.STATE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        training.run(tmp_path, steps=2)


def test_a_version_1_state_resumes_and_its_gguf_opens(tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(FIXTURES / "training-v1.state", tmp_path / "out" / folder.STATE)
    seen = []
    resumed = training.run(tmp_path, steps=83, on_step=seen.append)
    assert [status.step for status in seen] == [81, 82, 83]
    for path in (resumed.model, FIXTURES / "atomic-bytes-v1.gguf"):
        model = atomic.load(path)
        assert "".join(model.generate("The hen is", temperature=0, max_tokens=2)) == " near the"
    assert model.tokenizer.encode("é 12.5") == [
        8 + 0xC3,
        8 + 0xA9,
        8 + 32,
        264 + 11,
        264 + 2,
        8 + 46,
        8 + 53,
    ]


def test_a_version_2_state_resumes(tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(FIXTURES / "training-v2.state", out / folder.STATE)
    state = folder.load_state(out)
    assert (state.step, state.tokens, state.furthest) == (80, 82_280, 79 / 80)
    assert state.lowest_held_out == pytest.approx([0.2412, 60], abs=1e-4)
    # With no step to take, the losses are those at which the run ended, on the same split.
    ended = training.run(tmp_path, steps=80)
    assert (ended.training_loss, ended.held_out_loss) == pytest.approx((0.1382, 0.2415), abs=1e-3)
    seen = []
    resumed = training.run(tmp_path, steps=83, on_step=seen.append)
    assert [status.step for status in seen] == [81, 82, 83]
    assert resumed.training_loss == pytest.approx(ended.training_loss, abs=0.02)


@pytest.mark.parametrize("form", [pytest.param("folder", marks=pytest.mark.slow), "gguf"])
def test_a_student_follows_its_teacher_against_the_data(tmp_path, form):
    teacher = training.run(tmp_path / "teacher", steps=60, learning_rate=0.02).model
    other = training.TEXT.replace("near the barn", "near the pond")
    ids = atomic.load(teacher).tokenizer.encode(other[:300])

    def divergence(weight):
        student = training.run(
            tmp_path / str(weight), other, teacher=teacher.parent if form == "folder" else teacher,
            teacher_weight=weight, steps=60, learning_rate=0.02, seed=5,
        ).model  # fmt: skip
        theirs, ours = (
            torch.tensor(atomic.load(path).session().feed(ids, all_logits=True)).log_softmax(-1)
            for path in (teacher, student)
        )
        return (theirs.exp() * (theirs - ours)).sum()

    assert divergence(1.0) < divergence(0.0) / 3


def test_a_checkpoint_in_the_published_form_can_teach_and_a_llama_cannot(tmp_path, tiny_file):
    checkpoints.atomic_folder(tmp_path / "published")
    convert(str(tmp_path / "published"), tmp_path / "published.gguf", "f32")
    student = training.run(tmp_path / "a", teacher=tmp_path / "published", steps=2).model
    tokenizers = [atomic.load(path).tokenizer for path in (student, tmp_path / "published.gguf")]
    assert tokenizers[0].encode(training.TEXT) == tokenizers[1].encode(training.TEXT)
    with pytest.raises(InputError, match="cannot share"):
        training.run(tmp_path / "b", teacher=tiny_file("llama", "f32"), steps=1)


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_run_that_ends_in_a_spike_keeps_what_it_had(tmp_path, interrupted):
    training.run(tmp_path, steps=60, learning_rate=0.02)
    good = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    measure = Trainer.measure

    def spiking(self, progress):
        return measure(self, progress)._replace(loss=0.5 if self.step == 60 else 4.0)

    on_step = (lambda _: signal.raise_signal(signal.SIGTERM)) if interrupted else lambda _: None
    with (
        mock.patch.object(Trainer, "measure", spiking),
        pytest.raises(SystemExit if interrupted else InputError),
    ):
        training.run(tmp_path, steps=63, on_step=on_step)
    assert {path: path.read_bytes() for path in good} == good
