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


def conversation(roles, content="Text {} here."):
    """Returns a message for each of the letters s, d, u and a, with its index in its content."""
    names = {name[0]: name for name in ("system", "developer", "user", "assistant")}
    return [{"role": names[r], "content": content.format(n)} for n, r in enumerate(roles)]
