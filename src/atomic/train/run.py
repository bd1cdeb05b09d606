"""A training run, from its data to a GGUF file."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from atomic import platform
from atomic.errors import AtomicError, InputError
from atomic.models.atomic import AtomicConfig
from atomic.store import files
from atomic.train import machine, qat
from atomic.train.file_source import FileSource
from atomic.train.folder import State, claimed, export, load_state, save_state
from atomic.train.mqar import RecallSource
from atomic.train.network import Network
from atomic.train.parameters import by_checkpoint_name, initial
from atomic.train.settings import DEFAULT_STEPS, QAT_TYPES, TrainingConfig
from atomic.train.sources import Source
from atomic.train.start import Start, read_start
from atomic.train.task_source import TaskSource
from atomic.train.teacher import EngineTeacher
from atomic.train.trainer import Trainer

_SPIKE = 2  # nats above the lowest loss, at which weights are not worth saving
_SIGNALS = (signal.SIGINT, *platform.ENDING_SIGNALS)


class Status(NamedTuple):
    step: int
    progress: float  # of the budget
    loss: float
    tokens: int
    seconds: float


class Listener(NamedTuple):
    """Only the first process tells it anything."""

    note: Callable[[str], None]
    step: Callable[[Status], None]


class Result(NamedTuple):
    model: Path
    parameters: int
    steps: int
    tokens: int
    seconds: float
    held_out_loss: float | None


def progress_of(settings: TrainingConfig, step: int, seconds: float) -> float:
    """The larger share of the two budgets that is spent."""
    steps = settings.steps or (math.inf if settings.seconds else DEFAULT_STEPS)
    return max(step / steps, seconds / (settings.seconds or math.inf))


@contextmanager
def _process_group() -> Iterator[bool]:
    """Joins torchrun's processes, if there are any. Says whether this is the first."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        yield True
        return
    distributed.init_process_group("gloo")
    try:
        yield distributed.get_rank() == 0
    finally:
        distributed.destroy_process_group()


def _from_first(value: Any) -> Any:
    box = [value]
    if distributed.is_initialized():
        distributed.broadcast_object_list(box)
    return box[0]


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects the signals that would end the process, so that a step can finish first."""
    caught: list[int] = []
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = [signal.signal(number, lambda got, _: caught.append(got)) for number in heeded]
    try:
        yield caught
    finally:
        for number, handler in zip(heeded, before, strict=True):
            signal.signal(number, handler)


def _identity(
    settings: TrainingConfig, source: Source, teacher: EngineTeacher | None, start: Start | None
) -> dict[str, Any]:
    return {
        "shape": list(settings.shape),
        "data": source.identity,
        "seed": settings.seed,
        "batch size": settings.batch_tokens,
        "context": settings.context,
        "teacher": teacher and [teacher.identity, settings.teacher_weight],
        "--qat": settings.qat,
        "--from": start and [start.digest, settings.new_vocabulary],
    }


def _starting_state(
    folder: Path,
    settings: TrainingConfig,
    source: Source,
    teacher: EngineTeacher | None,
    start: Start | None,
) -> State:
    identity = _identity(settings, source, teacher, start)
    if state := load_state(folder):
        if differing := [name for name in identity if identity[name] != state.identity.get(name)]:
            raise InputError(
                f"{folder} holds a run with another {' and '.join(differing)}; "
                "repeat that run's command to resume it, or name another folder with -o"
            )
        return state._replace(identity=identity)
    if teacher:
        tokenizer = teacher.tokenizer
    elif start and not settings.new_vocabulary:
        tokenizer = start.tokenizer
    else:
        tokenizer = source.tokenizer(settings.shape.vocab_size)
    if source.chat_template is not None:
        tokenizer = tokenizer | {"chat_template": source.chat_template}
    return State(identity, tokenizer, 0, 0, 0, {}, 0)


def _optimize(
    trainer: Trainer,
    state: State,
    settings: TrainingConfig,
    folder: Path | None,
    listener: Listener,
) -> State:
    """Steps until the budget is spent. Weights are saved only once a batch has shown them sound."""
    hopeless = 2 * math.log(len(state.tokenizer["vocab"]))  # twice the loss of guessing
    lowest = math.inf
    spike = math.inf if trainer.source.gets_harder else _SPIKE
    saved_step = state.step if state.tensors else None
    state = state._replace(tensors=trainer.tensors)
    saved_at = time.monotonic()
    started = saved_at - state.seconds
    with _deferred_signals() as caught:
        while True:
            seconds, stop = _from_first((time.monotonic() - started, caught[:1]))
            state = state._replace(step=trainer.step, seconds=seconds, furthest=trainer.furthest)
            progress = progress_of(settings, trainer.step, seconds)
            outcome = trainer.measure(min(1, progress))
            if lowest == math.inf and state.identity["--from"]:  # it may be sure, and wrong
                hopeless += outcome.loss
            lowest = min(lowest, outcome.loss)
            sound = outcome.loss < lowest + spike
            lost = not (outcome.loss < hopeless and math.isfinite(outcome.norm))
            if trainer.step and (lost or (progress >= 1 and not sound)):
                if not folder:  # the first process says why
                    raise SystemExit(2)
                raise InputError(
                    f"the loss diverged ({outcome.loss:.3g}) at step {trainer.step:,}; the "
                    f"checkpoint of step {saved_step or 0:,} is kept: run again with a lower --lr"
                )
            due = saved_step is None or time.monotonic() - saved_at >= settings.checkpoint_seconds
            if folder and sound and (due or stop or progress >= 1) and saved_step != trainer.step:
                save_state(folder, state)
                saved_step, saved_at = trainer.step, time.monotonic()
            if stop:
                listener.note(f"stopped; the same command resumes at step {saved_step or 0:,}")
                raise SystemExit(128 + stop[0])
            if progress >= 1:
                return state
            trainer.update(outcome, progress)
            state = state._replace(tokens=state.tokens + outcome.tokens)
            elapsed = time.monotonic() - started
            done = min(1, progress_of(settings, trainer.step, elapsed))
            listener.step(Status(trainer.step, done, outcome.loss, state.tokens, elapsed))


def config_for(settings: TrainingConfig, tokenizer: dict[str, Any]) -> AtomicConfig:
    size = max(tokenizer["vocab"].values()) + 1
    return AtomicConfig(**settings.shape._replace(vocab_size=size)._asdict())


def _source_for(settings: TrainingConfig, data: Sequence[Path]) -> Source:
    if data:
        return FileSource(data, settings.context, settings.encoding)
    return RecallSource() if settings.task == "mqar" else TaskSource(settings.task)


def train(
    folder: Path,
    settings: TrainingConfig,
    listener: Listener,
    threads: int,
    data: Sequence[Path] = (),
    teacher_path: Path | None = None,
    type_name: str = "q8_0",
    start_path: Path | None = None,
) -> Result | None:
    """Resumes the run in `folder`, if there is one. Processes after the first return None."""
    dtype = machine.activations_type(settings.precision)
    if start_path and files.same_file(start_path, folder):
        raise InputError(f"{folder} is the model to start from; name a new folder with -o")
    if start := read_start(start_path) if start_path else None:
        size = (settings if settings.new_vocabulary else start).shape.vocab_size
        settings = replace(settings, shape=start.shape._replace(vocab_size=size))
    source = _source_for(settings, data)
    with ExitStack() as stack:
        teacher = EngineTeacher(teacher_path, stack) if teacher_path else None
        pool = stack.enter_context(machine.workers(threads))
        state: State | AtomicError | None = None
        if first := stack.enter_context(_process_group()):
            try:
                stack.enter_context(claimed(folder))
                state = _starting_state(folder, settings, source, teacher, start)
            except AtomicError as error:
                state = error
        else:
            listener = Listener(lambda _: None, lambda _: None)
        if isinstance(state := _from_first(state), AtomicError):
            raise state
        assert state is not None
        if state.identity != _identity(settings, source, teacher, start):
            raise InputError("this process has other data or flags than the first; match them")
        source.prepare(state.tokenizer)

        config = config_for(settings, state.tokenizer)
        parameters = initial(config, state.tokenizer["vocab"], settings.seed)
        if start:
            start.copy_into(parameters, config, state.tokenizer["vocab"], settings.seed)
        network = Network(parameters, config, dtype, settings.qat)
        trainer = Trainer(network, source, settings, pool, teacher)
        trainer.restore(state.step, state.furthest, state.tensors)
        count = sum(map(torch.numel, by_checkpoint_name(parameters, config).values()))
        listener.note(
            f"{'resuming at step ' + format(state.step, ',') if state.step else 'training'}: "
            f"{count:,} parameters, {config.vocab_size:,} tokens in the vocabulary, "
            f"{'BF16' if dtype == torch.bfloat16 else 'F32'}"
        )
        state = _optimize(trainer, state, settings, folder if first else None, listener)
        if not first:
            return None
        if settings.qat and state.furthest < qat.ROUNDED_FROM:
            listener.note("the budget ended before any step on the rounded weights; raise it")
        model = export(
            folder, config, qat.rounded(parameters, settings.qat), state.tokenizer,
            settings.context, source.chat_template is None,
            QAT_TYPES[settings.qat] if settings.qat else type_name,
            getattr(source, "normalizes_questions", False), getattr(source, "decline_below", 0),
        )  # fmt: skip
        loss = trainer.held_out_loss()
        return Result(model, count, state.step, state.tokens, state.seconds, loss)
