"""Tool calls, in the formats of the supported families."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from atomic.chat.template import ChatFormat
from atomic.chat.tools.formats import Format
from atomic.chat.tools.parser import CallDelta, Parser
from atomic.chat.tools.replies import reply_grammar
from atomic.chat.tools.request import Tool, checked_history, checked_tools, chosen
from atomic.chat.tools.template import template_of
from atomic.generation import Constraint, Messages, Prompt, SamplingParams
from atomic.generation.grammar import ANSWER_SCHEMA, Grammar, answer_grammar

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
    params: SamplingParams,
    tools: object,
    tool_choice: object,
    parallel: bool,
    **template_variables: Any,
) -> ToolUse:
    """Checks a request in OpenAI's terms, with or without tools."""
    offered, history = checked_tools(tools), checked_history(messages)
    allowed, required, several = chosen(offered, tool_choice)
    shown = offered if allowed else []
    has_called = any("tool_calls" in message for message in history)
    template = template_of(chat, uses_tools=bool(shown) or has_called)
    if params.think is not None:
        template_variables["enable_thinking"] = params.think
    prompt = template.prompt(history, shown, template_variables)

    form, schema, options = template.format, params.json_schema, {}
    if schema is not None and not required:
        options[ANSWER_SCHEMA] = answer_grammar(schema, prompt)
    free_text = schema is None and not required
    markers = form.tokens if allowed or (free_text and has_called) else ()
    if markers:
        options["tools"] = reply_grammar(form, tuple(allowed), free_text, several and parallel)
    tags = [tag for section in prompt.sections if section for tag in section]
    grammar = Grammar(chat.tokenizer, options, [*markers, *tags]) if options else None
    return ToolUse(prompt, required, grammar, form, allowed, schema is not None)
