"""From a request to its tasks: the prompt's tokens, the grammar, and how to parse each reply."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, cast

from atomic.chat import harmony
from atomic.chat.messages import checked_messages
from atomic.chat.prefill import continued, split_prefill
from atomic.chat.prepared import Prepared
from atomic.chat.reasoning import ALL_TAGS
from atomic.chat.stream import ChatStream
from atomic.chat.template import ChatFormat
from atomic.errors import InputError, token_ids, whole_number
from atomic.generation import (
    MOST_LOGPROBS,
    LineStream,
    Messages,
    Prompt,
    Request,
    Resources,
    SamplingParams,
    Task,
    TextStream,
)
from atomic.platform.locks import cached, importing
from atomic.store.names import Located

if TYPE_CHECKING:
    from atomic.generation.grammar import Grammar

# Names that the template, or a method on the way there, gets from the request itself.
_RESERVED = {"self", "messages", "tools"}

# Tokens. A tiny reasoning model can loop on a question beyond it, and no context would end that.
_LONGEST_WORKING = 8192


def _uses_tools(request: Request, messages: Messages) -> bool:
    if request.tools or request.tool_choice not in (None, "none", "auto"):
        return True
    return any(each.get("role") == "tool" or each.get("tool_calls") for each in messages)


def _variables(request: Request) -> dict[str, Any]:
    given = {} if request.chat_template_kwargs is None else request.chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError("chat_template_kwargs must map names to values")
    if taken := _RESERVED & given.keys():
        raise InputError(f"{min(taken)!r} in chat_template_kwargs is reserved; leave it out")
    if not isinstance(given.get("enable_thinking"), bool | None):
        raise InputError("enable_thinking in chat_template_kwargs must be true or false")
    return dict(given)


class Preparer:
    """Checks one model's requests, on any thread."""

    def __init__(
        self, shared: Resources, origin: Located, defaults: Mapping[str, Any], template: str | None
    ) -> None:
        """`defaults` are the model's options, and `template` replaces the file's."""
        self._shared, self._origin = shared, origin
        self._defaults, self._template = defaults, template

    @cached
    def chat_format(self) -> ChatFormat:
        engine, tokenizer, _, _ = self._shared
        file = engine.plan.file
        has_template = self._template or file.get("tokenizer.chat_template", str, "")
        if self._origin.lacks_template and not has_template:
            raise InputError(
                f"{self._origin.name} has only Ollama's template, which Atomic cannot run; give a "
                "Jinja one with --chat-template-file (`chat_template=`), or use --raw"
            )
        return ChatFormat(file, tokenizer, self._template, engine.longest)

    def params(self, request: Request) -> SamplingParams:
        params = SamplingParams(self._defaults, **request.options)
        if request.messages is None and request.prompt is not None:
            if request.options.get("decline_below"):
                raise InputError("decline_below is for chats; leave it out for a plain prompt")
            params.decline_below = 0.0
        if params.think is None:
            params.think = _variables(request).get("enable_thinking")
        rows = self._shared.engine.plan.vocabulary
        if (token := max(params.logit_bias, default=0)) >= rows:
            raise InputError(f"token id {token} in logit_bias is out of range: use 0 to {rows - 1}")
        return params

    def _messages(self, messages: object) -> Messages:
        """Puts those of an Ollama model first."""
        first, *rest = checked_messages(messages)
        if first["role"] == "system":
            return [first, *self._origin.messages, *rest]
        system = [{"role": "system", "content": self._origin.system}] * bool(self._origin.system)
        return [*system, *self._origin.messages, first, *rest]

    def _plain_prompt(self, given: str | Sequence[int] | None) -> Prompt:
        engine, tokenizer, _, _ = self._shared
        if isinstance(given, str):
            return Prompt(tokenizer.encode_prompt(given, engine.longest))
        if given is None:
            raise InputError("the prompt must be a string, not None")
        return Prompt(token_ids(given, engine.plan.vocabulary).tolist())

    def _prompt(self, request: Request, params: SamplingParams) -> Prepared:
        if request.messages is None:
            return Prepared(self._plain_prompt(request.prompt))
        chat, messages = self.chat_format, self._messages(request.messages)
        variables, begun = _variables(request), ""
        if request.continue_final_message:
            messages, begun = split_prefill(messages, params)
        if begun:
            params.think = False
        if params.think is not None:
            variables["enable_thinking"] = params.think
        if chat.is_harmony:
            variables["reasoning_effort"] = harmony.effort(
                variables.get("reasoning_effort"), params
            )
        if not isinstance(request.parallel_tool_calls, bool):
            raise InputError("parallel_tool_calls must be True or False")
        if _uses_tools(request, messages):
            with importing:
                from atomic.chat import tools

            ready = tools.prepare(chat, messages, request, params.json_schema, variables)
        else:
            ready = Prepared(chat.prompt(messages, **variables))
        prompt = ready.prompt
        if request.varying_bytes and prompt.tails:
            tails = sorted([*prompt.tails, prompt.tails[0] + request.varying_bytes])
            prompt = prompt._replace(tails=tails)
        answer = prompt.sections.answer
        if prompt.thinking and answer and answer.opening in chat.tokenizer.vocabulary.special:
            prompt = prompt._replace(needs_scratchpad=True)
        if begun:
            prompt = continued(prompt, begun, chat.tokenizer, harmony.FINAL * chat.is_harmony)
        return ready._replace(prompt=prompt)

    def prompt(self, request: Request) -> Prompt:
        return self._prompt(request, self.params(request)).prompt

    def tasks(self, request: Request) -> list[Task]:
        engine, tokenizer, _, _ = self._shared
        engine.check_open()
        params = self.params(request)
        if request.logprobs is not None:
            whole_number("logprobs", request.logprobs, 0, MOST_LOGPROBS)
        prompt, grammar, parser, calls = self._prompt(request, params)
        if not prompt.ids:
            raise InputError("the prompt is empty; give some text to continue")
        engine.check_fit(len(prompt.ids), "the prompt")
        if prompt.needs_scratchpad and params.max_tokens is None:
            params.max_tokens = _LONGEST_WORKING
        limits = [limit for limit in (params.max_tokens, request.token_limit) if limit is not None]
        params.max_tokens = min(limits, default=None)
        if params.grammar and (params.json_schema is not None or request.tools):
            raise InputError("grammar cannot go with json_schema or tools; leave one out")
        if params.grammar or (not grammar and params.json_schema is not None):
            with importing:
                from atomic.generation.grammar import Grammar

            grammar = Grammar(tokenizer, prompt, params.json_schema, gbnf=params.grammar)
            parser = None if params.grammar else parser
        if is_harmony := request.messages is not None and self.chat_format.is_harmony:
            grammar = cast("Grammar", harmony.Channels(tokenizer, prompt, params, grammar, calls))
            prompt = prompt._replace(sections=self.chat_format.sections)
        spoken = grammar.spoken if grammar else frozenset()

        def stream() -> TextStream:
            if is_harmony:
                return harmony.HarmonyStream(tokenizer, params.stop, prompt)
            if prompt.thinking is None:
                control, markup = tokenizer.vocabulary.control, tokenizer.vocabulary.markup
                tags = {control[tag] for tag in (*ALL_TAGS, *markup) if tag in control}
                if request.line_limits:
                    return LineStream(tokenizer, params.stop, spoken | tags, request.line_limits)
                return TextStream(tokenizer, params.stop, spoken | tags)
            hidden = prompt.needs_scratchpad and (params.think is False or params.think_budget == 0)
            reader = parser() if parser else None
            # A capital would break a grammar, or stand in the middle of an answer that was begun.
            free = params.json_schema is None and not (
                params.grammar or request.continue_final_message
            )
            capital = free and self.chat_format.normalizes
            return ChatStream(tokenizer, params.stop, spoken, prompt, reader, not hidden, capital)

        tasks = []
        for offset in range(request.n):
            own = copy(params)
            own.seed = None if params.seed is None else (params.seed + offset) % 2**64
            rest = request.logprobs, request.owner, request.speculate
            tasks.append(Task(prompt, own, stream, grammar, *rest))
        return tasks
