"""The bodies of requests. Null means the default, and unknown fields are ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from atomic.generation.sampling import Options
from atomic.serve.failures import Refusal, not_offered

MOST_CHOICES = 32  # `n`, times the number of prompts
_MOST_ALTERNATIVES = 20
_MOST_STOPS, _LONGEST_STOP = 32, 256
_MOST_MESSAGES = 10_000

_EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # tokens of scratchpad
_ROLES = {"developer": "system"}
# Names that the server gives to the template, or to the functions on the way there.
_TAKEN = {"self", "model", "messages", "settings", "tools", "tool_choice", "parallel"}

_Item = TypeVar("_Item")
# Pydantic would describe every bad item, at over a kilobyte for each two bytes of the body.
_List = Annotated[list[_Item], Field(fail_fast=True)]


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, f"{param}: {problem}", param=param)


def _named(*names: str, **limits: Any) -> Any:
    return Field(None, validation_alias=AliasChoices(*names), **limits)


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given

    @classmethod
    def of(cls, body: object) -> Self:
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            # Of a union's complaints, the deepest is about the form that was meant.
            found = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        steps = [str(step) for step in found["loc"]]  # among them a union's members, by type
        path = ".".join(s for s in steps if "[" not in s and not s.endswith(("-str", "str")))
        problem = "Input should be an object" if found["type"] == "model_type" else found["msg"]
        raise invalid(path, problem[:1].lower() + problem[1:])


class Tokenize(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: _List[int]


class _StreamOptions(Body):
    include_usage: bool = False


class _Schema(Body):
    given: dict[str, Any] | None = _named("schema")


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    given: dict[str, Any] | None = _named("schema")  # where llama.cpp also takes it

    def wanted(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = self.json_schema.given if self.json_schema else self.given
        if schema is None and self.type == "json_schema":
            raise invalid("response_format", "put a JSON Schema in json_schema.schema")
        return {"type": "object"} if schema is None else schema


_Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]


class Sampling(Body):
    """What the routes that generate have in common."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = _named("max_completion_tokens", "max_tokens", "n_predict", ge=-1)
    stop: Annotated[_List[_Stop], Field(max_length=_MOST_STOPS)] | _Stop = ""
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = _named("repeat_penalty", "repetition_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: dict[str, Any] = Field(
        default_factory=dict
    )  # `SamplingParams` stops at the first fault
    response_format: _Format | None = None

    def options(self) -> Options:
        if not all(key.isdecimal() and len(key) < 11 for key in self.logit_bias):
            raise invalid("logit_bias", "its keys must be token ids, as /tokenize gives them")
        options = {name: getattr(self, name, None) for name in Options.__annotations__}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        options.update(  # other servers take -1 for "none"
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            top_k=0 if self.top_k == -1 else self.top_k,
            stop=[stop for stop in stops if stop],
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            json_schema=self.response_format and self.response_format.wanted(),
        )
        return cast("Options", options)


class TextRequest(Sampling):
    prompt: str | list[Any]
    logprobs: int | None = Field(None, ge=0, le=_MOST_ALTERNATIVES)
    echo: bool = False
    best_of: int = 1
    suffix: str = ""

    def prompts(self) -> list[str | list[int]]:
        if self.suffix:
            raise not_offered("text insertion", "leave out `suffix`", "suffix")
        if self.best_of > self.n:
            raise not_offered("`best_of`", "ask for `n` choices with `logprobs`", "best_of")
        if self.echo and self.logprobs is not None:
            raise not_offered("a prompt's logprobs", "leave out `echo` or `logprobs`", "echo")
        if isinstance(self.prompt, str) or all(type(each) is int for each in self.prompt):
            return [self.prompt]
        if not all(isinstance(each, str | list) for each in self.prompt):
            raise invalid("prompt", "give a string, a list of token ids, or a list of either")
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise invalid("prompt", f"the prompts times `n` may be {MOST_CHOICES} at most")
        return self.prompt


class _Part(Body):
    type: str
    text: str | None = _named("text", "refusal")

    def as_text(self) -> str:
        if self.type not in ("text", "refusal"):
            raise not_offered(f"{self.type!r} content", "send text alone", "messages")
        if self.text is None:
            raise invalid("messages", "a text part needs `text`")
        return self.text


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise invalid("messages", f"a {self.role} message needs `content`")
        content = self.content or ""
        if not isinstance(content, str):
            content = "\n".join(part.as_text() for part in content)
        given = {name: value for name, value in self if value}
        return given | {"role": _ROLES.get(self.role, self.role), "content": content}


class ChatRequest(Sampling):
    messages: _List[_Message] = Field(min_length=1, max_length=_MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_ALTERNATIVES)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] = "high"
    budget: int | None = _named("thinking_budget_tokens", "thinking_token_budget", ge=-1)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    functions: list[Any] = Field(default_factory=list)
    modalities: _List[str] = Field(default_factory=list)

    def conversation(self) -> list[dict[str, Any]]:
        if self.functions:
            raise not_offered("the old `functions`", "use `tools`", "functions")
        if set(self.modalities) - {"text"}:
            raise not_offered("any output but text", "leave out `modalities`", "modalities")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "set `logprobs` to true as well")
        return [message.for_template() for message in self.messages]

    def variables(self) -> dict[str, Any]:
        """For the template, which gets `enable_thinking` from the settings."""
        if taken := _TAKEN & self.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"{min(taken)!r} is reserved; leave it out")
        return {k: v for k, v in self.chat_template_kwargs.items() if k != "enable_thinking"}

    def options(self) -> Options:
        options = super().options()
        think = self.chat_template_kwargs.get("enable_thinking")
        if not isinstance(think, bool | None):
            raise invalid("chat_template_kwargs.enable_thinking", "give true or false")
        options["think"] = False if self.reasoning_effort == "none" else think
        budget = _EFFORT_BUDGETS.get(self.reasoning_effort)
        options["think_budget"] = budget if self.budget in (None, -1) else self.budget
        return options
