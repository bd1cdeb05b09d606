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
from atomic.train import machine, qat
from atomic.train.file_source import FileSource
from atomic.train.folder import State, claimed, export, load_state, save_state
from atomic.train.mqar import RecallSource
from atomic.train.network import Network
from atomic.train.parameters import by_checkpoint_name, initial
from atomic.train.replay import ReplaySource
from atomic.train.settings import (
    DEFAULT_REPLAY,
    DEFAULT_STEPS,
    FEWEST_FINE_TUNING_STEPS,
    FINE_TUNING_EPOCHS,
    QAT_TYPES,
    TrainingConfig,
)
from atomic.train.sources import Sample, Source
from atomic.train.start import Start, read_start
from atomic.train.task_source import TaskSource
from atomic.train.teacher import EngineTeacher
from atomic.train.trainer import Trainer

_SPIKE = 2  # nats above the lowest loss, at which weights are not worth saving
# The held-out loss is measured after so much of the budget or so long, but not in closer steps.
_CHECK_PROGRESS, _CHECK_SECONDS, _CHECK_STEPS = 0.05, 60, 10
_OVERFITTING = 0.1  # nats above its lowest, at which the held-out loss gets a note
_SIGNALS = (signal.SIGINT, *platform.ENDING_SIGNALS)


class Status(NamedTuple):
    step: int
    progress: float  # of the budget
    loss: float
    tokens: int
    seconds: float
    held_out_loss: float | None = None  # of data files, when it was last measured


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
    training_loss: float | None  # of data files, measured as the held-out loss is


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
        "--replay": [settings.task, settings.replay] if settings.replay else None,
        "--hold-out": "by size" if settings.hold_out is None else settings.hold_out,
    }


def _differing(identity: dict[str, Any], state: State) -> list[str]:
    stored = {"--hold-out": "by size"} | state.identity  # a run begun in version 1 has none
    return [name for name in identity if identity[name] != stored.get(name)]


def _starting_state(
    folder: Path,
    settings: TrainingConfig,
    source: Source,
    teacher: EngineTeacher | None,
    start: Start | None,
) -> State:
    identity = _identity(settings, source, teacher, start)
    if state := load_state(folder):
        if differing := _differing(identity, state):
            raise InputError(
                f"{folder} holds a run with another {' and '.join(differing)}; "
                "repeat that run's command to resume it, or name another folder with -o"
            )
        return state
    if teacher:
        tokenizer = teacher.tokenizer
    elif start and not settings.new_vocabulary:
        tokenizer = start.tokenizer
    else:
        tokenizer = source.tokenizer(settings.shape.vocab_size)
    if source.chat_template is not None:
        tokenizer = tokenizer | {"chat_template": source.chat_template}
    return State(identity, tokenizer, 0, 0, 0, {}, 0)


def _is_check_due(now: Status, last: Status | None) -> bool:
    if not last:
        return True
    return now.step - last.step >= _CHECK_STEPS and (
        now.progress - last.progress >= _CHECK_PROGRESS
        or now.seconds - last.seconds >= _CHECK_SECONDS
    )


def _optimize(
    trainer: Trainer,
    state: State,
    settings: TrainingConfig,
    folder: Path | None,
    listener: Listener,
    held_out: list[Sample],
) -> State:
    """Steps until the budget is spent. Weights are saved only once a batch has shown them sound."""
    hopeless = 2 * math.log(len(state.tokenizer["vocab"]))  # twice the loss of guessing
    lowest = math.inf
    spike = math.inf if trainer.source.gets_harder else _SPIKE
    saved_step = state.step if state.tensors else None
    state = state._replace(tensors=trainer.tensors)
    saved_at = time.monotonic()
    started = saved_at - state.seconds
    held_out_loss: float | None = None
    checked: Status | None = None
    with _deferred_signals() as caught:
        while True:
            seconds, stop = _from_first((time.monotonic() - started, caught[:1]))
            state = state._replace(step=trainer.step, seconds=seconds, furthest=trainer.furthest)
            progress = progress_of(settings, trainer.step, seconds)
            outcome = trainer.measure(min(1, progress))
            if lowest == math.inf and state.identity.get("--from"):  # it may be sure, and wrong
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
            now = Status(trainer.step, progress, outcome.loss, state.tokens, seconds)
            if held_out and _is_check_due(now, checked):
                checked, paused = now, time.monotonic()
                held_out_loss = trainer.loss_on(held_out)
                started += time.monotonic() - paused  # the budget is for steps
                best = state.lowest_held_out
                if held_out_loss is not None and (not best or held_out_loss < best[0]):
                    state = state._replace(lowest_held_out=(held_out_loss, trainer.step))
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
            listener.step(
                Status(trainer.step, done, outcome.loss, state.tokens, elapsed, held_out_loss)
            )


def config_for(settings: TrainingConfig, tokenizer: dict[str, Any]) -> AtomicConfig:
    size = max(tokenizer["vocab"].values()) + 1
    return AtomicConfig(**settings.shape._replace(vocab_size=size)._asdict())


def _settings_from(start: Start, settings: TrainingConfig, has_data: bool) -> TrainingConfig:
    """Returns them with what the start decides."""
    size = (settings if settings.new_vocabulary else start).shape.vocab_size
    # Only the built-in tasks give a model this key, and a model passes it on.
    if settings.replay is None and has_data and start.conventions.normalizes_questions:
        usable = start.conventions.form == "question"
        settings = replace(settings, replay=DEFAULT_REPLAY if usable else None)
    return replace(settings, shape=start.shape._replace(vocab_size=size))


def _source_for(settings: TrainingConfig, files: FileSource | None) -> Source:
    if not files:
        return RecallSource() if settings.task == "mqar" else TaskSource(settings.task)
    if not settings.replay:
        return files
    if settings.task == "mqar" or not files.asks_questions:
        raise InputError(
            "only the reasoning tasks can be replayed, to a model that is asked single "
            "questions; leave out --task and --replay"
        )
    return ReplaySource(files, TaskSource(settings.task), settings.replay)


def _fine_tuning_steps(settings: TrainingConfig, tokens: int) -> int:
    each_step = settings.batch_tokens * (1 - (settings.replay or 0))
    steps = math.ceil(FINE_TUNING_EPOCHS * tokens / each_step)
    return min(max(steps, FEWEST_FINE_TUNING_STEPS), DEFAULT_STEPS)


def _data_notes(settings: TrainingConfig, files: FileSource) -> Iterator[str]:
    if note := files.held_out_note():
        yield note
    if settings.replay:
        yield (
            f"{settings.replay:.0%} of each step replays the built-in tasks, so that the model "
            "keeps them; --replay sets that share"
        )


def _overfitting_note(state: State, held_out_loss: float | None) -> str | None:
    if held_out_loss is None or not state.lowest_held_out:
        return None
    lowest, step = state.lowest_held_out
    if held_out_loss <= lowest + _OVERFITTING:
        return None
    return (
        f"overfitting: the held-out loss was lowest at step {step:,} ({lowest:.4f}); to do "
        "better on new data, add more of it, or train for fewer --steps in another folder"
    )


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
    if start := read_start(start_path, folder) if start_path else None:
        settings = _settings_from(start, settings, bool(data))
    inherited, files = start.conventions if start else None, None
    if data:
        files = FileSource(data, settings.context, settings.encoding, settings.hold_out, inherited)
    source = _source_for(settings, files)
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
        if _differing(_identity(settings, source, teacher, start), state):
            raise InputError("this process has other data or flags than the first; match them")
        if files and "--hold-out" not in state.identity:
            files.split_as_version_1()
        source.prepare(state.tokenizer)
        if start and files and not (settings.steps or settings.seconds):
            settings = replace(settings, steps=_fine_tuning_steps(settings, files.trained_tokens))

        config = config_for(settings, state.tokenizer)
        if start:
            config = replace(config, rms_norm_eps=start.epsilon)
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
        for note in _data_notes(settings, files) if files else ():
            listener.note(note)
        held_out = files.measured(held_out=True) if files and first else []
        state = _optimize(trainer, state, settings, folder if first else None, listener, held_out)
        if not first:
            return None
        if settings.qat and state.furthest < qat.ROUNDED_FROM:
            listener.note("the budget ended before any step on the rounded weights; raise it")
        greedy, threshold = source.chat_template is None, source.decline_below
        if inherited and inherited.chat_template == source.chat_template != "":
            greedy = inherited.greedy
        if inherited and source.chat_template != "":
            threshold = inherited.decline_below or threshold
        model = export(
            folder, config, qat.rounded(parameters, settings.qat), state.tokenizer,
            settings.context, greedy, QAT_TYPES[settings.qat] if settings.qat else type_name,
            source.normalizes_questions, threshold,
        )  # fmt: skip
        if not files:
            losses = trainer.held_out_loss(), None
            return Result(model, count, state.step, state.tokens, state.seconds, *losses)
        held, trained = trainer.loss_on(held_out), trainer.loss_on(files.measured(held_out=False))
        if warning := _overfitting_note(state, held):
            listener.note(warning)
        return Result(model, count, state.step, state.tokens, state.seconds, held, trained)
