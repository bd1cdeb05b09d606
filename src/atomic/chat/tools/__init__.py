"""Tool calls, in the formats of the supported families."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from atomic.chat.template import ChatFormat, Messages
from atomic.chat.tools.formats import Format
from atomic.chat.tools.parser import CallDelta, Parser
from atomic.chat.tools.replies import reply_grammar
from atomic.chat.tools.request import Tool, checked_history, checked_tools, chosen
from atomic.chat.tools.template import template_of
from atomic.generation.generation import Constraint
from atomic.generation.grammar import ANSWER_SCHEMA, Grammar, answer_grammar
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import SamplingParams

__all__ = ["CallDelta", "Parser", "ToolUse", "prepare"]


@dataclass(frozen=True)
class ToolUse:
    prompt: Prompt
    required: bool  # the reply is calls alone
    _grammar: Grammar | None
    _format: Format
    _callable: Sequence[Tool]
    _answers_json: bool

    def constraint(self) -> Constraint | None:
        """A fresh one, for one reply."""
        return self._grammar.constraint(self.prompt) if self._grammar else None

    def parser(self) -> Parser:
        """A fresh one, for a reply that was made under `constraint`."""
        return Parser(self._format, self._callable, self._answers_json)


def prepare(
    chat: ChatFormat,
    messages: Messages,
    settings: SamplingParams,
    tools: object,
    tool_choice: object,
    parallel: bool,
    **template_variables: Any,
) -> ToolUse:
    """Checks a request in OpenAI's terms, with or without tools."""
    offered, history = checked_tools(tools), checked_history(messages)
    allowed, required = chosen(offered, tool_choice)
    template = template_of(chat)
    if settings.think is not None:
        template_variables["enable_thinking"] = settings.think
    prompt = template.prompt(history, offered if allowed else [], template_variables)

    form, schema, options = template.format, settings.json_schema, {}
    if schema is not None and not required:
        options[ANSWER_SCHEMA] = answer_grammar(schema, prompt)
    free_text = schema is None and not required
    tempted = free_text and any("tool_calls" in message for message in history)
    markers = form.tokens if allowed or tempted else ()
    if markers:
        several = parallel and isinstance(tool_choice, str | None)
        options["a tool's schema"] = reply_grammar(form, allowed, free_text, several)
    grammar = Grammar(chat.tokenizer, options, markers) if options else None
    return ToolUse(prompt, required, grammar, form, allowed, schema is not None)
