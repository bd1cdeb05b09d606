"""Tool calls, in the formats of the supported families."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from atomic._generation import Constraint
from atomic._grammar import Grammar, answer_rule
from atomic._model import Model
from atomic._sampling import Settings
from atomic._text.chat import Messages, Prompt
from atomic.serve._tools.formats import Format
from atomic.serve._tools.parser import CallDelta, Parser
from atomic.serve._tools.replies import reply_grammar
from atomic.serve._tools.request import Tool, checked_history, checked_tools, chosen
from atomic.serve._tools.template import template_of

__all__ = ["CallDelta", "Parser", "ToolUse", "prepare"]


@dataclass(frozen=True)
class ToolUse:
    prompt: Prompt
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
    model: Model,
    messages: Messages,
    settings: Settings,
    tools: object,
    tool_choice: object,
    parallel: bool,
    **template_variables: Any,
) -> ToolUse:
    """Checks a request in OpenAI's terms, with or without tools."""
    offered, history = checked_tools(tools), checked_history(messages)
    allowed, required = chosen(offered, tool_choice)
    template = template_of(model)
    if settings.think is not None:
        template_variables["enable_thinking"] = settings.think
    prompt = template.prompt(history, offered if allowed else [], template_variables)

    form, schema, grammar = template.format, settings.json_schema, None
    answer = None if schema is None else answer_rule(schema, prompt)
    if allowed or any("tool_calls" in message for message in history):
        several = parallel and isinstance(tool_choice, str | None)
        lark = reply_grammar(form, allowed, required, several, answer)
        what = "a tool's or the answer's schema" if answer else "a tool's schema"
        grammar = Grammar(model.tokenizer, lark, what, form.tokens)
    elif answer:
        grammar = Grammar(model.tokenizer, f"start: {answer}", "the JSON schema")
    return ToolUse(prompt, grammar, form, allowed, answer is not None)
