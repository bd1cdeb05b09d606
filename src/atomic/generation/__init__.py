"""From a request to its events: sampling, grammars, speculation and the scheduler."""

from atomic.generation.declining import DECLINED
from atomic.generation.drafting import Drafting
from atomic.generation.embedding import Encoder, Results
from atomic.generation.events import (
    End,
    Event,
    Failure,
    Logprob,
    Progress,
    Reasoning,
    Text,
    ToolCallDelta,
    Usage,
)
from atomic.generation.generation import Resources, Task
from atomic.generation.lines import LineLimits, LineStream
from atomic.generation.params import OPTIONS, Options, SamplingParams, checked, defaults_in
from atomic.generation.prefix_cache import DEFAULT_CACHE_BYTES, PrefixCache, shared_start
from atomic.generation.prompt import Prompt, Sections, Tags
from atomic.generation.reply import NOTES, Assembler, Reply, ToolCall, reply_of
from atomic.generation.request import MOST_LOGPROBS, Messages, Request
from atomic.generation.sampling import Sampler
from atomic.generation.scheduler import DEFAULT_SLOTS, Job, Scheduler
from atomic.generation.stops import undecided_from
from atomic.generation.stream import TextStream

__all__ = [
    "DECLINED",
    "DEFAULT_CACHE_BYTES",
    "DEFAULT_SLOTS",
    "MOST_LOGPROBS",
    "NOTES",
    "OPTIONS",
    "Assembler",
    "Drafting",
    "Encoder",
    "End",
    "Event",
    "Failure",
    "Job",
    "LineLimits",
    "LineStream",
    "Logprob",
    "Messages",
    "Options",
    "PrefixCache",
    "Progress",
    "Prompt",
    "Reasoning",
    "Reply",
    "Request",
    "Resources",
    "Results",
    "Sampler",
    "SamplingParams",
    "Scheduler",
    "Sections",
    "Tags",
    "Task",
    "Text",
    "TextStream",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "checked",
    "defaults_in",
    "grammar",
    "grammar_lark",
    "grammar_rules",
    "grammar_terminals",
    "reply_of",
    "schema",
    "shared_start",
    "trained_drafter",
    "undecided_from",
]
