"""What every front end asks of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atomic.generation.lines import LineLimits

Messages = Sequence[Mapping[str, Any]]

MOST_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class Request:
    """A chat, or else a prompt to continue. It is checked when it is submitted."""

    messages: Messages | None = None  # in OpenAI's form, as are the tools
    prompt: str | Sequence[int] | None = None  # text, or token ids that get no BOS
    options: Mapping[str, Any] = field(default_factory=dict)  # see `Options`
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False  # the assistant's, in place of a new turn
    line_limits: LineLimits | None = None  # for a prompt
    logprobs: int | None = None  # alternatives for each token; None asks for no `Logprob` events
    n: int = 1  # replies, with consecutive seeds
    token_limit: int | None = None  # the front end's own cap on `max_tokens`
    speculate: bool = True  # false leaves out the model's draft tokens, to measure their gain
    owner: str = ""  # only requests of one owner share the prefix cache
    varying_bytes: int = 0  # at the end of the last message, where the next request may differ
