"""From a batch job's rows to their answers."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

from atomic.batch.rows import Row
from atomic.chat import reasoning
from atomic.errors import AtomicError, InputError, needs_extra
from atomic.generation.batch import Batch
from atomic.generation.generation import Generation
from atomic.generation.sampling import Options
from atomic.model import Model
from atomic.serve.choices import finish_reason
from atomic.serve.failures import reported, status_and_body

_BATCHES_AHEAD = 32  # of a slow row; their answers wait in memory, and a kill loses them

Answer = dict[str, Any]


class _Work(Protocol):
    generations: list[Generation]

    def response(self) -> Answer: ...


class _Plain:
    def __init__(self, model: Model, row: Row, defaults: Options, raw: bool) -> None:
        settings, prompt = model._settings(defaults | row.options), row.fields.get("prompt")
        if prompt is None:
            generation = model._answer(row.fields["messages"], settings)
        elif raw:
            generation = model._continue(prompt, settings)
        elif prompt.strip():
            generation = model._answer([{"role": "user", "content": prompt}], settings)
        else:
            raise InputError("the prompt is empty; give it some text")
        self.generations = [generation]

    def response(self) -> Answer:
        (generation,) = self.generations
        whole, figures = reasoning.join(generation.pieces), generation.statistics
        return {
            "text": whole.text,
            "reasoning": whole.reasoning,
            "finish_reason": finish_reason(generation),
            "usage": {"prompt_tokens": figures.prompt_tokens, "completion_tokens": figures.tokens},
        }


def _answer(row: Row, outcome: Answer | Exception) -> Answer:
    """Even a bug is an answer, or every resumed run would end at the same row."""
    if isinstance(outcome, Exception) and not isinstance(outcome, AtomicError):
        outcome = reported(outcome)
    status, body = status_and_body(outcome) if isinstance(outcome, AtomicError) else (200, outcome)
    if not row.is_request:
        return body
    response = {"status_code": status, "request_id": f"req_{row.number}", "body": body}
    return {"response": response, "error": None}


@dataclass
class _Task:
    row: Row
    work: _Work | None = None
    answer: Answer | None = None

    def end(self, error: AtomicError | None, batch: Batch) -> None:
        """Follows the end of one of its generations."""
        if not self.work or not (error or all(each.ending for each in self.work.generations)):
            return
        for generation in self.work.generations:
            batch.cancel(generation)
        try:
            self.answer = _answer(self.row, error or self.work.response())
        except Exception as refusal:
            self.answer = _answer(self.row, refusal)
        self.work = None


@dataclass(frozen=True)
class Job:
    defaults: Options  # for what a row leaves out
    raw: bool
    parallel: int

    def check_extras(self, rows: list[Row]) -> None:
        """Or a missing package would be written down as the answer to every row."""
        needed = self.defaults.get("json_schema") is not None or any(
            row.is_request or "json_schema" in row.fields for row in rows
        )
        if needed and not all(map(find_spec, ("pydantic", "llguidance"))):
            raise InputError(needs_extra("OpenAI's format or a JSON schema", "serve"))

    def _start(self, model: Model, row: Row) -> _Task:
        try:
            if row.is_request:
                from atomic.batch.requests import Request

                return _Task(row, Request(model, row, self.defaults))
            return _Task(row, _Plain(model, row, self.defaults, self.raw))
        except Exception as error:
            return _Task(row, answer=_answer(row, error))

    def answers(self, model: Model, rows: Iterable[Row]) -> Iterator[Answer]:
        """In the order of the rows, each as soon as those before it have ended."""
        batch, waiting = Batch(model.engine), iter(rows)
        tasks: deque[_Task] = deque()
        owners: dict[Generation, _Task] = {}
        while True:
            room = (
                len(batch.running) < self.parallel and len(tasks) < _BATCHES_AHEAD * self.parallel
            )
            if tasks and (answer := tasks[0].answer):
                tasks.popleft()
                yield answer
            elif room and (row := next(waiting, None)):
                tasks.append(task := self._start(model, row))
                for generation in task.work.generations if task.work else ():
                    owners[generation] = task
                    batch.add(generation)
            elif tasks:
                # Failures first, since a row whose choices have all ended is answered at once.
                for generation, error in sorted(batch.step().items(), key=lambda p: not p[1]):
                    owners[generation].end(error, batch)
                owners = {generation: owners[generation] for generation in batch.running}
            else:
                return
