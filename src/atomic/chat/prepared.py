"""What a request's messages and tools come to."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from atomic.chat.harmony import Calls
from atomic.generation import Prompt

if TYPE_CHECKING:
    from atomic.chat.tools import Parser
    from atomic.generation.grammar import Grammar


class Prepared(NamedTuple):
    """A prompt, and what its reply's tool calls need."""

    prompt: Prompt
    grammar: "Grammar | None" = None
    parser: "Callable[[], Parser] | None" = None
    calls: Calls | None = None  # in Harmony, in place of those two
