"""From messages to a prompt, and from a reply's text to its reasoning, answer and tool calls."""

from atomic.chat.preparation import Preparer
from atomic.chat.questions import normalized
from atomic.chat.reasoning import sections_of
from atomic.chat.template import ChatFormat
from atomic.generation import DECLINED

__all__ = ["DECLINED", "ChatFormat", "Preparer", "normalized", "sections_of"]
