"""One run: the model writes, the drafter learns, and its gain is measured, within one budget."""

import shutil
import time
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from atomic import platform
from atomic.errors import AtomicError, InputError, Notice
from atomic.generation.trained_drafter import hidden_states
from atomic.model import Model, Name, load
from atomic.models import drafter, lora
from atomic.plan import KVOptions, reveal_layers
from atomic.runtime import Engine, Workers, plan_that_fits
from atomic.store import drafters, files
from atomic.store.gguf import GGUF
from atomic.train import machine
from atomic.train.drafter import gain, shards
from atomic.train.drafter.export import Target, export
from atomic.train.drafter.network import Network, statistics
from atomic.train.drafter.prompts import read_prompts
from atomic.train.drafter.writing import Reply, Writer
from atomic.train.folder import GGUF as GGUF_NAME
from atomic.train.folder import State, claimed, load_state, save_state
from atomic.train.optimizer import Optimizer

BATCH_TOKENS = 1500
_LEARNING_RATE, _WARM_UP_STEPS, _DECAY_SHARE = 0.003, 10, 0.7
# Three epochs of a token take about as long as so many of the model's multiply-adds. Further epochs
# gain less than further replies do.
_LEARNING_WORK = 110e6
_MOST_LEARNERS = 4  # threads; a batch has few replies to share out
_MOST_BYTES = 10e9  # of replies; nor more than half of the disk's free space
_PROBE_TOKENS = 8
_PATIENCE = 1000  # passes, in which a model must write a reply
_QUESTIONS = 16  # at most, to measure on
_DEFAULT_SECONDS = 20 * 60


class Settings(NamedTuple):
    seconds: float | None  # None keeps the budget of a run that has begun
    checkpoint_seconds: float
    seed: int
    precision: str
    threads: int


class Result(NamedTuple):
    path: Path
    kept: Path | None  # the copy that `load` finds
    tokens: int  # that the model wrote
    steps: int
    seconds: float
    gains: dict[str, gain.Gain]


Report = Callable[[str, float], None]  # what is going on, and the share of the budget that is spent


class _Run:
    """The state's seconds count everything. Its clock holds those spent on writing, and when the
    writing ended, from where the learning rate falls to zero at the end of the budget. Its
    budgets are the latest one, and the one for which the writing was finished."""

    def __init__(self, folder: Path, state: State, settings: Settings, started: float) -> None:
        self.folder, self.state, self.settings = folder, state, settings
        self._origin, self._saved = started - state.seconds, time.monotonic()
        self.clock = state.tensors.setdefault("clock", torch.zeros(2, dtype=torch.float64))
        self._budgets = state.tensors.setdefault("budgets", torch.zeros(2, dtype=torch.float64))
        earlier = float(self._budgets[0])
        self.budget = settings.seconds or earlier or _DEFAULT_SECONDS
        self.measuring_seconds, self.end = _measuring_seconds(self.budget), _end_of(self.budget)
        if _end_of(self.budget) <= state.seconds < _end_of(earlier):
            raise InputError(
                f"{folder} has used {state.seconds:,.0f} s of {earlier:,.0f}, and its drafter has "
                "yet to learn; give a longer --time, or leave that out to finish the run"
            )
        if state.seconds < self.end:
            self._budgets[0] = self.budget

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    @property
    def is_due(self) -> bool:
        """Whether it is time to save."""
        return time.monotonic() - self._saved > self.settings.checkpoint_seconds

    def save(self) -> None:
        self.state, self._saved = self.state._replace(seconds=self.now), time.monotonic()
        save_state(self.folder, self.state)

    def write(self, writer: Writer, share: float, report: Report) -> bool:
        """Goes on until the writing has had its `share` of the budget. Says if any was left."""
        paths, replies = shards.paths_in(self.folder), list[Reply]()
        size = sum(path.stat().st_size for path in paths)
        room = min(_MOST_BYTES, (shutil.disk_usage(self.folder).free + size) / 2) - size
        origin = self.now - float(self.clock[0])
        end = min(origin + share * self.end, self.now + share * (self.end - self.now))
        is_over = self._budgets[1] == self.budget or end < self.now + self.measuring_seconds
        if paths and (room <= 0 or is_over):
            return False

        def store(replies: list[Reply]) -> None:
            nonlocal room
            shards.write(self.folder, replies)
            room -= shards.paths_in(self.folder)[-1].stat().st_size
            self.clock[:] = torch.tensor([self.now - origin, self.now])
            self.state = self.state._replace(tokens=self.state.tokens + _tokens(replies))
            self.save()

        for steps in range(1 << 62):
            replies += writer.step()
            if _tokens(replies) >= shards.TOKENS or (replies and self.is_due):
                store(replies)
                replies, paths = [], shards.paths_in(self.folder)
            written = self.state.tokens + _tokens(replies)
            report(f"writing | {written:,} tokens of replies", self.now / self.budget)
            if steps == _PATIENCE and not (paths or replies or writer.unfinished()):
                raise InputError("this model writes no replies; use a chat model")
            if (self.now >= end or room <= 0) and (paths or replies or writer.unfinished()):
                break
        if replies := replies + writer.unfinished():
            store(replies)
        self._budgets[1] = self.budget
        return True

    def learn(
        self, network: Network, dtype: torch.dtype, report: Report
    ) -> dict[str, torch.Tensor]:
        """Returns the parameters at the end of the budget."""
        tensors, settings = self.state.tensors, self.settings
        parameters = {
            k: tensors.setdefault(k, v) for k, v in network.initial(settings.seed).items()
        }
        optimizer = Optimizer(parameters, dtype)
        optimizer.state = {k: tensors.setdefault(k, v) for k, v in optimizer.state.items()}
        random = Random(f"{settings.seed} {self.state.step}")
        replies, start = shards.shuffled(shards.paths_in(self.folder), random), float(self.clock[1])
        first_step = self.state.step

        def gradients_of(part: list[Reply]) -> tuple[torch.Tensor, ...]:
            own = {name: value.detach().requires_grad_() for name, value in parameters.items()}
            loss = network.loss(own, network.batch(part))
            return loss.detach(), *torch.autograd.grad(loss, list(own.values()))

        threads = min(settings.threads, _MOST_LEARNERS)
        with machine.workers(threads) as pool:
            while self.now < self.end or not self.state.step:
                parts = [taken(replies, BATCH_TOKENS // min(threads, 2)) for _ in range(threads)]
                results = zip(*pool.map(gradients_of, parts), strict=True)
                loss, *gradients = (sum(each[1:], each[0]) / threads for each in results)
                if not loss.isfinite():
                    raise InputError("the loss is not finite; start afresh with --precision f32")
                step = self.state.step + 1
                left = (self.end - self.now) / max(self.end - start, 1e-3)
                named = dict(zip(parameters, gradients, strict=True))
                optimizer.step(named, learning_rate(step - first_step, left), step, pool)
                self.state = self.state._replace(step=step)
                report(f"learning | step {step:,} | loss {loss:.3f}", self.now / self.budget)
                if self.is_due:
                    self.save()
        self.save()
        return parameters


def _measuring_seconds(budget: float) -> float:
    return min(75, 0.02 * budget)


def _end_of(budget: float) -> float:
    """Returns when the learning ends."""
    return budget - 2 * _measuring_seconds(budget)


def _writing_share(token_work: float, threads: int) -> float:
    learning_work = _LEARNING_WORK * max(1, threads / _MOST_LEARNERS)
    return min(0.9, max(0.5, token_work / (token_work + learning_work)))


def learning_rate(step: int, left: float) -> float:
    """`left` is the share of the learning that is still to come."""
    return _LEARNING_RATE * min(1, step / _WARM_UP_STEPS, max(0, left) / _DECAY_SHARE)


def _tokens(replies: Sequence[Reply]) -> int:
    return sum(len(reply.hidden) for reply in replies)


def taken(replies: Iterator[Reply], tokens: int) -> list[Reply]:
    """Returns the next replies, cut to exactly so many rows, so that threads finish together."""
    taken = []
    while tokens > 2:
        reply = next(replies)
        rows = min(tokens, len(reply.hidden))
        text = reply.text[: len(reply.text) - len(reply.hidden) + rows]
        taken.append(Reply(text, reply.hidden[:rows], reply.likeliest[:rows], reply.logits[:rows]))
        tokens -= rows
    return taken


def _revealing(name: Name, threads: int) -> Model:
    """Loads the model with the hidden states that a drafter reads, as `load` does for one."""
    with load(name, threads=1, pack=False, speculate=False) as plain:
        plain.engine.plan.require_task("generate")
        origin, tokenizer, context = plain.origin, plain.tokenizer, plain.engine.context
    plan = plan_that_fits(GGUF(origin.path), True, KVOptions())
    template = lora.apply(plan, [(p, 1.0) for p in origin.adapters]) if origin.adapters else None
    reveal_layers(plan, drafter.depths_of(plan))
    return Model(Engine(plan, Workers(threads), context), tokenizer, origin, 0, None, template, 1)


def _state_in(folder: Path, identity: dict[str, object]) -> State:
    if not (state := load_state(folder)):
        if shards.paths_in(folder):
            raise InputError(f"{folder} holds replies of no run; name another folder with -o")
        return State(identity, {}, 0, 0, 0, {})
    if state.identity != identity:
        raise InputError(
            f"{folder} holds a run with another model or seed; "
            "repeat that run's command to resume it, or name another folder with -o"
        )
    return state


def train(
    name: Name,
    folder: Path,
    settings: Settings,
    report: Report,
    data: Sequence[Path] = (),
    encoding: str | None = None,
) -> Result:
    """Trains a drafter for the model `name`, or goes on with the run that `folder` holds."""
    started = time.monotonic()
    dtype = machine.activations_type(settings.precision)
    with _revealing(name, settings.threads) as model:
        plan, file = model.engine.plan, GGUF(model.origin.path)  # which outlasts the model
        prompts = read_prompts(model, data, encoding)
        identity = {"model": plan.digest, "seed": settings.seed}
        title = plan.file.get("general.name", str, "") or plan.file.path.stem
        with claimed(folder):
            state = _state_in(folder, identity)
            shards.check(shards.paths_in(folder), plan.hidden_width, plan.vocabulary)
            questions = Writer(model, [], "questions").questions(_QUESTIONS)
            run = _Run(folder, state, settings, started)
            run.save()
            share = _writing_share(plan.token_work, settings.threads)
            seed = f"{settings.seed} {state.seconds}"
            wrote = run.write(Writer(model, prompts, seed), share, report)
            if data and not wrote:
                warning = "the model has written its replies, so --data plays no further part"
                warnings.warn(warning, Notice, stacklevel=2)

            paths = shards.paths_in(folder)
            probe = array("i", shards.read(paths[0])["text"][-_PROBE_TOKENS:].tolist())
            target = Target(title, drafter.kind_of(plan), probe, hidden_states(model.engine, probe))
            kept = drafters.path_for(target.kind, f"{title}-{plan.digest[:8]}")
            model.close()  # the learning needs its memory
            platform.return_freed_memory()
            # Those of a short trial are too rough to keep.
            if "hidden mean" not in state.tensors or (wrote and state.tokens < shards.TOKENS):
                state.tensors.update(statistics(paths))
            network = Network(file, paths, state.tensors, dtype)
            parameters = run.learn(network, dtype, report)
            export(folder / GGUF_NAME, network, parameters, target)
            tokens = network.tokens
            del network
            file.close()
            platform.return_freed_memory()
            copy = _keep(folder / GGUF_NAME, tokens, kept)
    report("measuring", 1)
    with load(name, threads=settings.threads, cache_bytes=0, draft=folder / GGUF_NAME) as model:
        gains = gain.measure(model, questions, run.measuring_seconds)
    return Result(folder / GGUF_NAME, copy, tokens, run.state.step, run.now, gains)


def _training_tokens(path: Path) -> int:
    """Returns 0 for a drafter that is absent or damaged."""
    with suppress(AtomicError), closing(GGUF(path)) as file:
        return file.get(f"{drafter.ARCHITECTURE}.training_tokens", int, 0)
    return 0


def _keep(path: Path, tokens: int, copy: Path) -> Path | None:
    """Puts a copy where `load` finds it, unless the drafter there has learnt from more."""
    if (more := _training_tokens(copy)) > tokens:
        warning = (
            f"the model keeps the drafter that learnt from {more:,} tokens; for this one, "
            f"pass -md {path} or delete {copy}"
        )
        warnings.warn(warning, Notice, stacklevel=2)
        return None
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(copy) as temporary:
            shutil.copyfile(path, temporary)
    except (OSError, AtomicError) as error:
        warning = f"the drafter needs -md {path}, since the cache takes no copy: {error}"
        warnings.warn(warning, Notice, stacklevel=2)
        return None
    return copy
