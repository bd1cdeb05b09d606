"""Tool calls, in the formats of the supported families."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from atomic.chat.harmony import Calls
from atomic.chat.prepared import Prepared
from atomic.chat.template import ChatFormat
from atomic.chat.tools.formats import HARMONY
from atomic.chat.tools.parser import Parser
from atomic.chat.tools.replies import reply_grammar
from atomic.chat.tools.request import checked_history, checked_tools, chosen
from atomic.chat.tools.template import template_of
from atomic.generation import Messages, Request
from atomic.generation.grammar import Grammar
from atomic.generation.schema import Schema

__all__ = ["Parser", "prepare"]


def prepare(
    chat: ChatFormat,
    messages: Messages,
    request: Request,
    schema: Schema | None,
    variables: Mapping[str, Any],
) -> Prepared:
    """Checks a request's tools.

    `schema` is for an answer without calls, and `variables` are the template's.
    """
    offered, history = checked_tools(request.tools), checked_history(messages)
    allowed, required, several = chosen(offered, request.tool_choice or "auto")
    shown = offered if allowed else []
    has_called = any("tool_calls" in message for message in history)
    template = template_of(chat, uses_tools=bool(shown) or has_called)
    prompt, form = template.prompt(history, shown, variables), template.format

    if form is HARMONY:
        if not allowed:
            return Prepared(prompt)
        lark = reply_grammar(form, tuple(allowed), False, False)
        names = [tool.name for tool in allowed]
        return Prepared(
            prompt, calls=Calls(Grammar(chat.tokenizer, prompt, None, lark), names, required)
        )

    free_text, grammar = schema is None and not required, None
    if allowed or (free_text and has_called):
        several = several and request.parallel_tool_calls
        calls = reply_grammar(form, tuple(allowed), free_text, several)
        grammar = Grammar(chat.tokenizer, prompt, None if required else schema, calls, form.tokens)
    return Prepared(prompt, grammar, partial(Parser, form, allowed, schema is not None))
