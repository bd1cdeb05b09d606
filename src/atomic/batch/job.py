"""From a batch job's rows to their answers."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from atomic.batch.rows import Row
from atomic.errors import InputError
from atomic.generation import End, Failure, Request, reply_of
from atomic.model import Model
from atomic.serve.body import Body
from atomic.serve.failures import error_body, refusal_of
from atomic.serve.protocol import Step
from atomic.serve.protocols.openai.completions import BY_URL, Completion, answer_logprobs

_BATCHES_AHEAD = 32  # of a slow row; their answers wait in memory, and a kill loses them

Answer = dict[str, Any]


@dataclass
class _Task:
    """A row under way. Its answer holds nothing that depends on chance, the clock or other rows."""

    row: Row
    completion: Completion | None = None  # for a row in OpenAI's format
    numbers: list[int] = field(default_factory=list)  # of its replies in the job
    events: Step = field(default_factory=list)
    answer: Answer | None = None

    def _name_calls(self, message: dict[str, Any], choice: int) -> None:
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = f"call_{self.row.number}_{choice}_{index}"

    def _plain(self) -> Answer:
        reply = reply_of(event for _, event in self.events)
        assert reply.usage
        answer: Answer = {
            "text": reply.text,
            "reasoning": reply.reasoning,
            "finish_reason": reply.finish_reason,
            "usage": {k: getattr(reply.usage, k) for k in ("prompt_tokens", "completion_tokens")},
        }
        if reply.tool_calls:
            answer["tool_calls"] = reply.message["tool_calls"]
            self._name_calls(answer, 0)
        if "logprobs" in self.row.fields:
            answer["logprobs"] = answer_logprobs(reply.logprobs)
        return answer

    def _response(self, completion: Completion, model: str) -> Answer:
        response = completion.response(model, self.events)
        response |= {"id": f"{response['id'].partition('-')[0]}-{self.row.number}", "created": 0}
        del response["usage"]["prompt_tokens_details"]
        for choice in response["choices"]:
            self._name_calls(choice.get("message", {}), choice["index"])
        return response

    def _end(self, status: int, body: Answer) -> None:
        response = {"status_code": status, "request_id": f"req_{self.row.number}", "body": body}
        self.answer = {"response": response, "error": None} if self.row.is_request else body
        self.completion, self.events = None, []

    def fail(self, error: Exception) -> None:
        """Even a bug is an answer, or every resumed run would end at the same row."""
        refusal = refusal_of(error)
        self._end(refusal.status, error_body(refusal))

    def finish(self, model: str) -> None:
        try:
            for _, event in self.events:
                if isinstance(event, Failure):
                    raise event.error
            self._end(
                200, self._response(self.completion, model) if self.completion else self._plain()
            )
        except Exception as error:
            self.fail(error)


@dataclass(frozen=True)
class BatchJob:
    model_name: str  # in responses
    defaults: dict[str, Any]  # options for what a row leaves out
    raw: bool
    parallel: int

    def _requests(self, model: Model, task: _Task) -> list[Request]:
        if task.row.is_request:
            fields = task.row.fields
            task.completion = BY_URL[fields["url"]](Body(fields["body"]), model.tokenizer)
            return task.completion.requests
        request = task.row.request()
        if not isinstance(prompt := request.prompt, str):
            return [request]
        if self.raw and not (request.tools or request.chat_template_kwargs):
            return [request]
        if self.raw:
            raise InputError("with --raw, tools and template variables need 'messages'; give those")
        if not prompt.strip():
            raise InputError("the prompt is empty; give it some text")
        return [replace(request, prompt=None, messages=[{"role": "user", "content": prompt}])]

    def answers(self, model: Model, rows: Iterable[Row]) -> Iterator[Answer]:
        """Yields them in the order of the rows, each as soon as those before it have ended."""
        waiting, tasks, running = iter(rows), deque[_Task](), dict[int, _Task]()
        with model.submit() as job:
            while True:
                room = (
                    job.unfinished < self.parallel and len(tasks) < _BATCHES_AHEAD * self.parallel
                )
                if tasks and (answer := tasks[0].answer):
                    tasks.popleft()
                    yield answer
                elif room and (row := next(waiting, None)):
                    tasks.append(task := _Task(row))
                    try:
                        requests = [
                            replace(request, options={**self.defaults, **request.options})
                            for request in self._requests(model, task)
                        ]
                        model.submit(*requests[1:])  # only a check, so that none runs in vain
                        task.numbers = [n for request in requests for n in job.add(request)]
                        running |= dict.fromkeys(task.numbers, task)
                    except Exception as error:
                        task.fail(error)
                elif not tasks:
                    return
                else:
                    for number, event in job.take():
                        task = running[number]
                        task.events.append((number - task.numbers[0], event))
                        if isinstance(event, End | Failure):
                            del running[number]
                            if running.keys().isdisjoint(task.numbers):
                                task.finish(self.model_name)
