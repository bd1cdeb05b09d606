"""Tiny models with chosen tokens and templates, and what their constraints allow."""

import numpy as np

import atomic
from support import tiny

CONTROL, USER_DEFINED = 3, 4


def blueprint(template=tiny.CHATML, tokens=(), kind=CONTROL):
    model = tiny.llama(layers=1, context=16384)
    model.keys["tokenizer.chat_template"] = template
    model.keys["tokenizer.ggml.tokens"] += tokens
    model.keys["tokenizer.ggml.token_type"] += [kind] * len(tokens)
    model.matrix("token_embd", len(model.keys["tokenizer.ggml.tokens"]) + 5, 96)
    return model


def load(model, folder):
    return atomic.load(model.write(folder / "model.gguf"), threads=1)


def allowed(model, constraint):
    logits = np.zeros(model.tokenizer.vocabulary.rows, np.float32)
    constraint.restrict(logits)
    return set(np.flatnonzero(logits == 0).tolist())


def allows(model, constraint, text):
    """Whether `text` could be a whole reply. Some spelling of it is enough."""
    tokenizer = model.tokenizer
    vocabulary, rest = tokenizer.vocabulary, text.encode()
    while rest:
        options = [
            token
            for token in allowed(model, constraint) - vocabulary.endings
            if rest.startswith(tokenizer.bytes_of(token))
        ]
        if not options:
            return False
        token = max(options, key=lambda each: len(tokenizer.bytes_of(each)))
        constraint.accept(token)
        rest = rest[len(tokenizer.bytes_of(token)) :]
    return vocabulary.endings <= allowed(model, constraint)
