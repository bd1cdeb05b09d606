"""Conversations with tiny models."""

import atomic
from atomic.chat.template import ChatFormat
from support import tiny

# As Qwen3's does, it opens a scratchpad that the history then leaves out.
REWRITING = tiny.CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")
AROUND_A_TURN = 45  # tokens of the template


def words(rng, count=12):
    return " ".join("".join(rng.choices("abcdeht", k=4)) for _ in range(count))


def load(path, template=tiny.CHATML, **options):
    model = atomic.load(path, threads=1, **options)
    model.chat_format = ChatFormat(model.engine.plan.file, model.tokenizer, template)
    return model
