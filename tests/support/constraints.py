"""Tiny models with chosen tokens and templates, and what their constraints allow."""

import json
import weakref
from types import SimpleNamespace

import numpy as np

import atomic
from atomic.chat.tools import prepare
from atomic.generation import Request, ToolCallDelta
from atomic.generation.grammar import Grammar
from atomic.generation.sampling import Sampler
from support import tiny

CONTROL, USER_DEFINED = 3, 4

_PIECES = weakref.WeakKeyDictionary()


def blueprint(template=tiny.CHATML, tokens=(), kind=CONTROL):
    model = tiny.llama(layers=1, context=16384)
    model.keys["tokenizer.chat_template"] = template
    model.keys["tokenizer.ggml.tokens"] += tokens
    model.keys["tokenizer.ggml.token_type"] += [kind] * len(tokens)
    model.matrix("token_embd", len(model.keys["tokenizer.ggml.tokens"]) + 5, 96)
    return model


def load(model, folder):
    return atomic.load(model.write(folder / "model.gguf"), threads=1)


def script(monkeypatch, model, text):
    """Makes the model say `text`, in its usual tokens. Each must be allowed when its turn comes."""
    ids = list(model.tokenizer.continuation(text))[::-1]

    def choose(_, logits, *__):
        if logits[ids[-1]] == -np.inf:
            raise atomic.AtomicError(f"not allowed: {model.tokenizer.decode(ids[::-1])}")
        return ids.pop()

    monkeypatch.setattr(Sampler, "choose", choose)
    return ids


def allowed(model, constraint):
    logits = np.zeros(model.tokenizer.vocabulary.rows, np.float32)
    constraint.restrict(logits)
    return set(np.flatnonzero(logits == 0).tolist())


def _pieces(tokenizer):
    """Returns the tokens and their bytes, by the first byte, the longest first."""
    if tokenizer in _PIECES:
        return _PIECES[tokenizer]
    vocabulary, starting = tokenizer.vocabulary, _PIECES.setdefault(tokenizer, {})
    pieces = [(t, tokenizer.bytes_of(t)) for t in set(range(vocabulary.rows)) - vocabulary.endings]
    for token, piece in sorted(pieces, key=lambda each: -len(each[1])):
        starting.setdefault(piece[:1], []).append((token, piece))
    return starting


def allows(model, constraint, text):
    """Whether `text` could be a whole reply. Some tokenization of it is enough."""
    vocabulary, rest = model.tokenizer.vocabulary, text.encode()
    while rest:
        constraint.restrict(logits := np.zeros(vocabulary.rows, np.float32))
        pieces = _pieces(model.tokenizer)[rest[:1]]
        if not (options := [(t, p) for t, p in pieces if not logits[t] and rest.startswith(p)]):
            return False
        constraint.accept(options[0][0])
        rest = rest.removeprefix(options[0][1])
    return vocabulary.endings <= allowed(model, constraint)


def random_reply(model, constraint, random):
    """Returns any whole reply that the constraint allows. It leans to what ends a value."""
    tokenizer, text = model.tokenizer, b""
    ends = {*tokenizer.encode("\"'])}<,\n"), *tokenizer.vocabulary.endings}
    while True:
        options = allowed(model, constraint)
        if text.endswith(b"<") and ord("/") in options:
            for token in tokenizer.encode("/parameter>"):
                if token in allowed(model, constraint):
                    constraint.accept(token)
                    text += tokenizer.bytes_of(token)
            options = allowed(model, constraint)
        token = random.choice(sorted((random.random() < 0.3 and options & ends) or options))
        if token in tokenizer.vocabulary.endings:
            return text.decode()
        constraint.accept(token)
        text += tokenizer.bytes_of(token)
        assert len(text) < 50_000, "the reply does not end"


def tool_use(chat, messages, tools, choice="auto", parallel=True, json_schema=None):
    """Returns a request's `prompt`, and functions that make a `constraint` and a `parser`."""
    request = Request(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)
    prompt, grammar, parser, _ = prepare(chat, messages, request, json_schema, {})
    if not grammar and json_schema is not None:
        grammar = Grammar(chat.tokenizer, prompt, json_schema)
    constraint = grammar.constraint if grammar else lambda: None
    return SimpleNamespace(prompt=prompt, constraint=constraint, parser=parser)


def parsed(use, pieces, parse_float=float):
    """Returns a reply's text, and each call's name and arguments."""
    parser, text, calls = use.parser(), "", []
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.finish():
        assert part
        if not isinstance(part, ToolCallDelta):
            text += part
            continue
        if part.name is not None:
            calls.append([part.name, ""])
        assert part.index == len(calls) - 1
        calls[-1][1] += part.arguments
    return text, [
        (name, json.loads(arguments, parse_float=parse_float)) for name, arguments in calls
    ]
