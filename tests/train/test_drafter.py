"""`atomic train --draft-for`, and running what it makes."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from array import array
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

import atomic
from atomic._kernels import native
from atomic.errors import Notice
from atomic.generation import Request, SamplingParams
from atomic.generation.sampling import Noise
from atomic.generation.trained_drafter import TrainedDrafter, candidates, hidden_states
from atomic.models.drafter import kind_of
from atomic.runtime import Sequence
from atomic.store.gguf import GGUF
from atomic.train.drafter import export, gain, network, prompts, run, shards
from atomic.train.folder import load_state, save_state
from bench.scripts import drafter_parts
from support import families
from support.commands import command, output, refusal
from support.commands import run as run_command

FIXTURES = Path(__file__).parents[1] / "fixtures"
CANDIDATES, LOWEST = native.CANDIDATES, -24
QUESTIONS = [[{"role": "user", "content": text}] for text in ("the cat", "a hat?", "Why not")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/atomic/drafters"


def train(model, folder, seconds=0.5, save_every=60, interrupt=lambda _: False, **more):
    """Its clock moves only with the steps, so a slow machine trains the same drafter."""
    settings, now = run.Settings(seconds, save_every, 0, "f32", 1), 0

    def report(line, _share):
        nonlocal now
        now += 0.003 if line.startswith("writing") else 0.03
        if interrupt(line):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "time", SimpleNamespace(monotonic=lambda: now))
        patch.setattr(gain, "_REPLY_TOKENS", 8)
        patch.setattr(network, "WIDTH", 64)
        patch.setattr(network, "UNITS", 64)
        patch.setattr(network, "SHORTLIST", 100)
        return run.train(model, folder, settings, report, **more)


@pytest.fixture(scope="module")
def trained(talking_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        return train(talking_file, folder / "out").path


def ends(model, conversations, **options):
    requests = [Request(messages=m, options={"max_tokens": 40} | options) for m in conversations]
    last = dict(model.submit(*requests))
    return [last[index] for index in range(len(requests))]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 5}, {"seed": 6, "json_schema": {"type": "array"}}],
    ids=["greedy", "sampled", "grammar"],
)
def test_the_same_seed_gives_the_same_tokens(talking_file, trained, every_draft, options):
    expected = ends(atomic.load(talking_file, threads=1, speculate=False), QUESTIONS, **options)
    model = atomic.load(talking_file, threads=2, draft=trained)
    for found in (ends(model, QUESTIONS, **options), ends(model, QUESTIONS[:1], **options)):
        assert [end.tokens for end in found] == [end.tokens for end in expected[: len(found)]]
        assert all(end.usage.draft_tokens for end in found if len(end.tokens) > 2)


def logits_of(reply, row, vocabulary):
    logits = np.full(vocabulary, LOWEST - 1, np.float32)
    np.maximum.at(logits, reply.likeliest[row], reply.logits[row])
    return logits


@pytest.mark.parametrize("noisy", [False, True])
def test_the_kernels_draft_what_pytorch_does(talking_file, trained, monkeypatch, tmp_path, noisy):
    monkeypatch.setattr(network, "SHORTLIST", 100)
    model, paths = atomic.load(talking_file, draft=trained), shards.paths_in(trained.parent)
    tensors = load_state(trained.parent).tensors
    net = network.Network(model.engine.plan.file, paths, tensors, torch.float32)
    # So short a run leaves the cues' gains too small to show a fault.
    tensors["logit.gains"][native.COPY_CLASSES :] = torch.linspace(0.3, -0.15, 2 * native.CUES)
    engine, probe = model.engine, array("i", [1, 2, 3])
    target = export.Target("", kind_of(engine.plan), probe, hidden_states(engine, probe))
    export.export(tmp_path / "d.gguf", net, tensors, target)
    model = atomic.load(talking_file, draft=tmp_path / "d.gguf")
    reply = max(islice(shards.shuffled(paths, random.Random(0)), 20), key=lambda r: len(r.hidden))
    batch = net.batch([reply])
    first, second = (scores.softmax(1).numpy() for scores in net.scores(tensors, batch)[0])
    column_of = {token: column for column, token in enumerate(batch.columns.tolist())}
    monkeypatch.setattr("atomic.generation.trained_drafter.level_of", lambda chance: chance)
    drafter, start = model.drafting(""), len(reply.text) - len(reply.hidden)
    drafter.noise = Noise(SamplingParams(seed=1, temperature=float(noisy)))
    assert len(first) > 3
    same = []
    for row in range(len(first) - 1):
        history = array("i", reply.text[: start + row + 1].tolist())
        drafter.observe(Sequence(model.engine.plan), start + row, reply.hidden[row : row + 1])
        drafter.observe_logits(logits_of(reply, row, model.engine.plan.vocabulary))
        drafts = drafter.drafts(history)
        for chances, at in ((first, row), (second, row + 1)):
            token, chance = next(drafts)
            logits = np.full(model.engine.plan.vocabulary, -np.inf, np.float32)
            logits[batch.columns] = np.log(chances[at, :-1] + 1e-30)
            logits[token] += 0.1  # for the rounding of the weights
            noise = drafter.noise.for_draft(at - row)
            same.append(token == native.guess(engine.isa.table, logits, noise)[0])
            assert noisy or chance == pytest.approx(chances[at, column_of[token]], rel=0.1)
            if token != reply.text[start + at + 1]:
                break
    assert np.mean(same) >= (0.9 if noisy else 1)  # rounding moves a token out of the noise's reach


def test_the_gradients_in_bf16_are_those_in_f32():
    folder, found = FIXTURES / "drafter-v1", []
    paths, tensors = shards.paths_in(folder), load_state(folder).tensors
    for dtype in (torch.float32, torch.bfloat16):
        net = network.Network(GGUF(FIXTURES / "atomic-v1.gguf"), paths, tensors, dtype)
        own = {name: tensors[name].clone().requires_grad_() for name in net.initial(0)}
        loss = net.loss(own, net.batch([shards.reply_of(shards.read(paths[0]), 0)]))
        found.append(torch.autograd.grad(loss, list(own.values())))
    for exact, rounded in zip(*found, strict=True):
        assert (exact - rounded).norm() < 0.1 * exact.norm()


def test_each_part_can_be_left_out(tmp_path, capsys, monkeypatch):
    for number in (1, 2, 3):
        copy = tmp_path / f"replies-0000{number}.safetensors"
        shutil.copy(shards.paths_in(FIXTURES / "drafter-v1")[0], copy)
    monkeypatch.setattr(network, "WIDTH", 32)
    monkeypatch.setattr(network, "UNITS", 32)
    monkeypatch.setattr(drafter_parts, "BATCH_TOKENS", 32)
    drafter_parts.main([str(FIXTURES / "atomic-v1.gguf"), str(tmp_path), "--steps=40"])
    _, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 7 and rows[0].endswith("without nothing")
    assert float(rows[0].split("%")[0]) > 20  # of the replies that it has learnt


def test_a_drafter_sees_the_logits_of_each_drawn_token(
    talking_file, trained, every_draft, monkeypatch
):
    seen = []
    monkeypatch.setattr(TrainedDrafter, "observe_logits", lambda _, row: seen.append(row.argmax()))
    (end,) = ends(atomic.load(talking_file, draft=trained), QUESTIONS[:1], temperature=0)
    assert end.usage.draft_tokens and len(seen) == end.usage.completion_tokens - 1
    assert seen == list(end.tokens[: len(seen)])


@pytest.mark.parametrize("size", [5, 511, 512, 1300, 50_000])
@pytest.mark.parametrize("spread", [0, 1, 30])
def test_candidates_are_the_likeliest_tokens(size, spread):
    logits = np.random.default_rng(size).normal(0, spread, size).astype(np.float32)
    logits[::3] = -np.inf
    best = sorted(range(size), key=lambda token: -logits[token])[:CANDIDATES]
    best = [token for token in best if logits[token] >= logits.max() + LOWEST]
    tokens, values = candidates(atomic.load(threads=1).engine, logits)
    assert tokens[: len(best)].tolist() == best
    padding = [LOWEST] * (CANDIDATES - len(best))
    assert values.tolist() == [*(logits[best] - logits.max()), *padding]


def test_candidates_fade():
    tokens, values = np.arange(CANDIDATES, dtype=np.int32), np.full(CANDIDATES, -16, np.float32)
    values[:2] = 0, -12
    now, lately = np.ones((2, 200), np.float32)
    native.note_candidates(tokens + 1, values, now, lately)
    assert now.tolist() == [0, 2, 1] + [0] * 197
    assert lately == pytest.approx(0.97 + 0.36 * now)
    for _ in range(5000):
        native.note_candidates(tokens, values, now, lately)
    assert lately.min() > np.finfo(np.float32).smallest_normal


@pytest.mark.parametrize("length", [1, 2, 7, 30, 1100, 1103])
def test_what_the_text_says_of_each_token(length):
    rng = random.Random(0)
    text = ([rng.randrange(3) for _ in range(1100)] + [4, 0, 1])[:length]
    classes, cues = np.zeros((1, 6), np.uint8), np.zeros((1, native.TEXT_CUES, 6), np.float32)
    native.mark_mentions(np.array(text, np.int32), slots := np.zeros(6, np.int16), classes, cues)
    assert not slots.any()
    places = np.arange(max(0, length - native.COPY_WINDOW), length)
    same = np.array(
        [[n <= at and text[at - n] == text[-n] for n in range(1, 6)] for at in places.tolist()]
    )
    ages = length - 1 - places
    followers = same[:, 0] * 0.99**ages
    for token in range(6):
        own = np.array(text)[places] == token
        matches = same[own].cumprod(1).sum(1).tolist()
        repeats = matches and min(4, matches.count(max(matches)))
        assert classes[0, token] == (4 * max(matches) + repeats if matches else 0)
        expected = (
            1.5 * np.log1p(np.sum(0.92 ** ages[own])),
            0.5 * np.log1p(own.sum()),
            0.7 * np.log1p(np.sum((same[own] @ [0, 1, 0.7, 0.5, 0.3]) ** 2)),
            2 * followers[own].sum() / (followers.sum() + 0.3),
        )
        assert cues[0, :, token] == pytest.approx(expected, abs=1e-4)


def test_it_is_found_for_any_quantization_and_for_no_other_model(tmp_path, cache):
    ours = families.write_talking(tmp_path / "ours.gguf", "qwen3")
    result = train(ours, tmp_path / "out")
    (kept,) = cache.iterdir()
    output("quantize", ours, "-o", tmp_path / "q.gguf", "--type", "q8_0")
    assert atomic.load(tmp_path / "q.gguf").drafting.path == kept
    assert f"drafting with {kept}" in run_command("run", ours, "-p", "a", "-n", 3).stderr

    other = tmp_path / "other.gguf"
    shutil.copy(ours, other)
    for tensor in gguf.GGUFReader(other, "r+").tensors:
        if tensor.data.ndim == 2:
            tensor.data[:] = tensor.data[::-1].copy()
    assert atomic.load(other).drafting.path is None
    with pytest.raises(atomic.ModelError, match=r"drafter is for 'ours', not for .*other weights"):
        atomic.load(other, draft=result.path)
    with pytest.raises(atomic.ModelError, match=r"drafter is for 'ours' \(qwen3, .*\(atomic, "):
        atomic.load(draft=result.path)
    with pytest.raises(atomic.ModelError, match="give it to -md"):
        atomic.load(result.path)

    kept.write_bytes(kept.read_bytes()[:2000])
    with pytest.warns(Notice, match="a drafter is left out"):
        assert atomic.load(ours).drafting.path is None


def test_version_1_drafts_and_goes_on_with_more_time(tmp_path):
    model, folder = FIXTURES / "atomic-v1.gguf", tmp_path / "out"
    shutil.copytree(FIXTURES / "drafter-v1", folder)
    loaded = atomic.load(model, draft=folder / "model.gguf")
    drafter, vocabulary = loaded.drafting(""), loaded.engine.plan.vocabulary
    reply = shards.reply_of(shards.read(shards.paths_in(folder)[0]), 0)
    drafter.observe(None, len(reply.text) - 1, reply.hidden)
    drafter.observe_logits(logits_of(reply, -1, vocabulary))
    drafts = [token for token, _ in islice(drafter.drafts(array("i", reply.text.tolist())), 4)]
    assert drafts == json.loads((folder / "drafts.json").read_text())

    before = load_state(folder)
    result = train(model, folder, before.seconds + 1)
    assert result.tokens >= before.tokens and result.seconds > before.seconds
    fresh = network.statistics(shards.paths_in(folder))["hidden deviation"]
    assert load_state(folder).tensors["hidden deviation"].equal(fresh)
    assert load_state(folder).tensors["matrix.down"].shape == before.tensors["matrix.down"].shape
    with pytest.raises(atomic.InputError, match="a run with another model"):
        train(atomic.model.BUNDLED, folder)
    with shards.paths_in(folder)[0].open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"damaged")
    with pytest.raises(
        atomic.InputError, match=r"replies-00001\.safetensors is damaged; remove it"
    ):
        train(model, folder)


def test_an_interrupted_run_keeps_its_replies_and_its_budget(tmp_path):
    model, folder = FIXTURES / "atomic-v1.gguf", tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        train(model, folder, 60, 0, lambda line: "| 0 tokens" not in line)
    assert 0 < load_state(folder).tokens < shards.TOKENS
    budget = load_state(folder).seconds + 0.5
    shutil.copy(shards.paths_in(folder)[0], folder / "replies-00001 copy.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train(model, folder, budget, 0, lambda line: "step 3" in line)
    assert load_state(folder).step == 2
    result = train(model, folder, budget)
    assert result.steps > 2 and result.seconds == pytest.approx(budget, abs=0.1)
    assert result.tokens == load_state(folder).tokens

    written = result.path.read_bytes()
    (data := tmp_path / "late.txt").write_text("a")
    with pytest.warns(Notice, match="--data plays no further part"):
        assert train(model, folder, 0.1, data=[data]).path.read_bytes() == written


def test_a_run_keeps_its_budget_and_is_not_cut_off_before_it_learns(tmp_path):
    model, folder, lines = FIXTURES / "atomic-v1.gguf", tmp_path / "out", []
    with pytest.raises(KeyboardInterrupt):
        train(model, folder, 3, 0, lambda line: "| 0 tokens" not in line)
    with pytest.raises(atomic.InputError, match="s of 3, and its drafter has yet to learn"):
        train(model, folder, load_state(folder).seconds)
    with pytest.raises(KeyboardInterrupt):
        train(model, folder, None, 0, lambda line: "step 3" in line)
    state = load_state(folder)
    state.tensors["clock"][0] -= 1  # as after a slow start
    save_state(folder, state)
    assert train(model, folder, None, 60, lines.append).seconds == pytest.approx(2.88, abs=0.05)
    assert not any(line.startswith("writing") for line in lines)


def test_a_trial_leaves_a_better_drafter_in_its_place(tmp_path):
    model = FIXTURES / "atomic-v1.gguf"
    good = train(model, tmp_path / "good", 0.5)
    with pytest.warns(Notice, match=f"keeps the drafter that learnt from {good.tokens:,} tokens"):
        assert train(model, tmp_path / "trial", 0.1).kept is None
    assert good.kept.read_bytes() == good.path.read_bytes()
    good.kept.write_bytes(b"damaged")
    assert train(model, tmp_path / "trial", 0.1).kept == good.kept


def test_replies_of_another_run_are_refused(talking_file, trained, tmp_path):
    shutil.copy(shards.paths_in(trained.parent)[0], tmp_path / "replies-00009.safetensors")
    with pytest.raises(atomic.InputError, match="holds replies of no run"):
        train(talking_file, tmp_path)
    shutil.copytree(FIXTURES / "drafter-v1", tmp_path, dirs_exist_ok=True)
    with pytest.raises(atomic.InputError, match=r"00009\.safetensors holds another model's"):
        train(FIXTURES / "atomic-v1.gguf", tmp_path)


def test_replies_go_on_when_the_drafter_is_written_over(
    talking_file, trained, tmp_path, every_draft
):
    model = atomic.load(talking_file, threads=1, draft=shutil.copy(trained, tmp_path / "d.gguf"))
    expected = [end.tokens for end in ends(model, QUESTIONS, temperature=0)]
    (tmp_path / "d.gguf").write_bytes(trained.read_bytes() + bytes(32))
    with pytest.warns(Notice, match="the drafter is left out"):
        assert [end.tokens for end in ends(model, QUESTIONS, temperature=0)] == expected


def test_the_gain_weighs_replies_by_their_time_and_skips_those_of_one_token():
    timings = [gain.Timing(6, 2), gain.Timing(0, 0), gain.Timing(1, 2)]
    assert gain.gain_of(timings) == (2, 1.75, 0.5, 3)
    assert gain.gain_of(timings[1:2]) is None


def test_the_shortest_reply_gives_deviations(tmp_path):
    hidden, likeliest = np.eye(3, dtype=np.float32), np.zeros((3, 16), np.int32)
    shards.write(tmp_path, [shards.Reply(likeliest[0], hidden, likeliest, likeliest)])
    found = network.statistics(shards.paths_in(tmp_path))["hidden deviation"]
    assert found.numpy() == pytest.approx(hidden.std(0))


def test_a_short_context_and_no_template(tmp_path):
    def model(context):
        path = tmp_path / f"{context}.gguf"
        return families.write_talking(path, "qwen3", "", max_position_embeddings=context)

    with pytest.warns(Notice, match="no chat template"):
        assert train(model(16), tmp_path / "a", 0.1).tokens
        with pytest.raises(atomic.InputError, match="4 tokens holds no question"):
            train(model(4), tmp_path / "b")


def test_prompts_as_people_save_them(tmp_path):
    model, read = atomic.load(), []
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    contents = {
        "a.txt": b"One and two?\nWhy?\n",
        "array.txt": b'[{"prompt": "One and two?"}, {"question": "Why?"}]',
        "b.TXT": "\ufeffOne and two? \r\n\r\nWhy?".encode("utf-16-le"),
        "c.jsonl": f'{{"Prompt": "One and two?"}}\r\n\r\n{json.dumps({"messages": chat})}'.encode(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        read.append(prompts.read_prompts(model, [tmp_path / name], None))
    assert len(read[0]) == 2 and read[0] == read[1] == read[2] == read[3]
    for name, content, problem in (
        ("d", "\n", "is empty"),
        ("d", '{"a": 1}', "line 1: give it 'prompt'"),
        ("d", "a\n" + "1 " * 5000, "line 2: the prompt has more than 4,096 tokens"),
        ("d.csv", "prompt,answer", "is a table"),
    ):
        (tmp_path / name).write_text(content)
        with pytest.raises(atomic.InputError, match=problem):
            prompts.read_prompts(model, [tmp_path / name], None)

    train(atomic.model.BUNDLED, tmp_path / "out", data=[tmp_path / "a.txt"])
    texts = np.concatenate([shards.read(p)["text"] for p in shards.paths_in(tmp_path / "out")])
    assert "Question: one and two\n" in model.tokenizer.decode(texts.tolist())


def test_flags_for_models_are_refused(tmp_path):
    flags = "train", "--draft-for", atomic.model.BUNDLED, "-o", tmp_path
    assert "--steps does not apply" in refusal(*flags, "--steps", 3)
    assert "without torchrun" in refusal(*flags, env={"WORLD_SIZE": "2"})


@pytest.mark.slow
def test_a_killed_run_resumes_and_learns(tmp_path):
    flags = "train", "--draft-for", atomic.model.BUNDLED, "-o", tmp_path / "o", "--time", "25s"
    with subprocess.Popen(command("atomic", *flags), stderr=subprocess.DEVNULL) as process:
        while not shards.paths_in(tmp_path / "o") and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    first = shards.paths_in(tmp_path / "o")[0].read_bytes()
    assert "against --no-speculate" in run_command(*flags).stderr
    assert shards.paths_in(tmp_path / "o")[0].read_bytes() == first
    model, right = atomic.load(), []
    for reply in islice(shards.shuffled(shards.paths_in(tmp_path / "o"), random.Random(0)), 50):
        drafter = model.drafting("")
        drafter.observe(None, len(reply.text) - 3, reply.hidden[:-2])
        drafter.observe_logits(logits_of(reply, -3, model.engine.plan.vocabulary))
        right.append(
            next(drafter.drafts(array("i", reply.text[:-2].tolist())))[0] == reply.text[-2]
        )
    assert np.mean(right) > 0.5


@pytest.mark.slow
def test_a_rotated_model_gets_a_drafter(tmp_path):
    path = FIXTURES / "rotated-v1.gguf"
    kept = train(path, tmp_path / "out", 0.2).kept
    assert atomic.load(path, threads=1).drafting.path == kept is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", families.CONFIGS)
def test_every_family_gets_a_drafter(name, tmp_path):
    path = families.write_talking(tmp_path / "m.gguf", name)
    kept = train(path, tmp_path / "out", 0.05).kept
    assert atomic.load(path, threads=1).drafting.path == kept is not None
