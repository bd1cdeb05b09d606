"""Lets a reply go on from the start that the caller has written for it."""

from atomic.errors import InputError
from atomic.generation import Messages, Prompt, SamplingParams
from atomic.text import Tokenizer


def split_prefill(messages: Messages, params: SamplingParams) -> tuple[Messages, str]:
    """Returns the checked messages before the assistant's last, and its text."""
    *earlier, last = messages
    if not earlier or last["role"] != "assistant" or last.get("tool_calls"):
        raise InputError(
            "only the assistant's text after other messages can be continued; end with a "
            "message of the user or of a tool"
        )
    if last["content"] and (params.json_schema is not None or params.grammar):
        raise InputError(
            "a schema or grammar covers a whole answer; leave it out, or the assistant's last "
            "message"
        )
    return earlier, last["content"]


def continued(prompt: Prompt, text: str, tokenizer: Tokenizer, header: str) -> Prompt:
    """Returns the prompt with `header` and the start of its answer. What follows is answer too."""
    if prompt.needs_scratchpad:
        raise InputError(
            "this model answers only after its scratchpad; leave out the assistant's last message"
        )
    ids = list(tokenizer.continuation(header))
    if prompt.thinking and (tags := prompt.sections.reasoning):
        ids += tokenizer.continuation(f"\n{tags.closing}\n\n")
    elif prompt.spaced and not text[0].isspace():
        text = " " + text
    ids += tokenizer.continuation(text, special=False)
    size = sum(len(tokenizer.bytes_of(token)) for token in ids)
    return Prompt([*prompt.ids, *ids], False, tails=[tail + size for tail in prompt.tails])
