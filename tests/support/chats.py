"""Conversations with tiny models."""

import atomic
from support import tiny

# As Qwen3's does, it opens a scratchpad that the history then leaves out.
REWRITING = tiny.CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")
AROUND_A_TURN = 45  # tokens of the template


def words(rng, count=12):
    return " ".join("".join(rng.choices("abcdeht", k=4)) for _ in range(count))


def load(path, template=tiny.CHATML, **options):
    return atomic.load(path, threads=1, chat_template=template, **options)


def user(text):
    return {"role": "user", "content": text}
