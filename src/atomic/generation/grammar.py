"""Replies that follow a grammar, through llguidance."""

import re
import weakref
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

import llguidance
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from atomic.errors import AtomicError, InputError, ModelError
from atomic.generation.grammar_gbnf import lark_of
from atomic.generation.grammar_lark import Rules, matcher_of
from atomic.generation.grammar_rules import Values, blaming
from atomic.generation.prompt import Prompt
from atomic.generation.schema import Schema, checked_schema
from atomic.platform.locks import Locks
from atomic.text import Tokenizer, any_of

CACHED_GRAMMARS = 8  # the latest are kept, since a batch repeats one many times

_ANSWER = "json_schema"  # what an error calls it
_BLANKS = 3  # tokens of white space beside a tag


@lru_cache(CACHED_GRAMMARS)
def _answer_grammar(schema: str, spaced: bool) -> str:
    """Returns the grammar, in llguidance's Lark, of a reply that is one value of the schema."""
    with blaming(_ANSWER):
        values = Values(Rules(), schema, strict=True)
        if not (value := values.value([values.root])):
            raise ValueError("no value fits it")
    return values.rules.lark('" "? ' * spaced + value)


def _gbnf_grammar(text: str, tokenizer: Tokenizer, prompt: Prompt) -> str:
    def token_of(spelling: str) -> int | None:
        ids = list(islice(tokenizer.continuation(spelling), 2))
        return ids[0] if len(ids) == 1 else None

    with blaming("grammar"):
        lark, named = lark_of(text, token_of, tokenizer.vocabulary.rows, prompt.spaced)
        for tag in (tag for tags in prompt.sections if tags for tag in tags):
            if (token := tokenizer.vocabulary.special.get(tag), token) in named:
                raise ValueError(f"in a chat it covers the answer alone, so it cannot name {tag}")
    return lark


class _Tokens:
    """A vocabulary as llguidance reads it. Of the control tokens, only the `spoken` are text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, spoken: frozenset[int]) -> None:
        vocabulary = tokenizer.vocabulary
        self.endings = [t for t in range(vocabulary.rows) if t in vocabulary.endings]
        if not self.endings:
            raise ModelError("no token ends this model's turn, so no grammar can; use another")
        self.eos_token_id = self.endings[0]
        self.tokens = [tokenizer.bytes_of(token) for token in range(vocabulary.rows)]
        for token in {*vocabulary.control.values(), *self.endings} - spoken:
            self.tokens[token] = b"\xff[%d]" % token  # no text holds this byte
        self.blanks = [
            token
            for token, text in enumerate(self.tokens)
            if 0 < len(text) <= 4 and not text.strip(b" \n")
        ]
        self._tokenizer = weakref.proxy(tokenizer)
        self._spoken = any_of(vocabulary.tokens[token] for token in spoken)
        # The collector cannot see a cycle through llguidance, so this would never be freed.
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(weakref.proxy(self)))
        self.matchers: dict[str, LLMatcher] = {}  # by grammar, the latest last

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar leaves no choice about."""
        ids: list[int] = []
        for index, part in enumerate(self._spoken.split(text)):
            ids += self._tokenizer.continuation(part, special=bool(index % 2))
        if b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self.compiled.greedy_tokenize(text)  # it was normalized


_known: weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], _Tokens]]
_known, _building = weakref.WeakKeyDictionary(), Locks()


def _tokens_of(tokenizer: Tokenizer, spoken: frozenset[int]) -> _Tokens:
    with _building.here:
        known = _known.setdefault(tokenizer, {})
        if spoken not in known:
            known[spoken] = _Tokens(tokenizer, spoken)
        return known[spoken]


def _allowed(matcher: LLMatcher, tokens: _Tokens) -> NDArray[np.bool_]:
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    allowed[tokens.endings] = matcher.is_accepting()
    return allowed


def _reason(matcher: LLMatcher) -> str:
    line = re.sub(r"^(at \d+\(\d+\): )+", "", matcher.get_error().partition("\n")[0])
    return "".join(filter(str.isprintable, line[:200])) or "no value fits it"


def _failure(matcher: LLMatcher) -> AtomicError:
    return AtomicError(
        f"the reply cannot follow its schema or grammar ({_reason(matcher)}); simplify it"
    )


class Grammar:
    """Compiled once, for any number of replies."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        schema: Schema | None,
        calls: str | None = None,
        markers: Iterable[str] = (),
        gbnf: str | None = None,
    ) -> None:
        """A reply is a value of `schema`, or follows `calls`, a grammar in Lark, or `gbnf`.

        They are matched apart, as llguidance's lexer could not tell two that start alike. One that
        has made a capture rules out the other. `markers` are texts in `calls` that the vocabulary
        may have as control tokens.
        """
        larks = {}
        if schema is not None:
            larks[_ANSWER] = _answer_grammar(checked_schema(schema, _ANSWER), prompt.spaced)
        if gbnf:
            larks["grammar"] = _gbnf_grammar(gbnf, tokenizer, prompt)
        if calls:
            larks["tools"] = calls
        control = tokenizer.vocabulary.control
        texts = [*markers, *(tag for tags in prompt.sections if tags for tag in tags)]
        # The control tokens that belong to the text.
        self.spoken = frozenset(control[text] for text in texts if text in control)
        self._tokenizer, self._prompt = tokenizer, prompt
        self._tokens = _tokens_of(tokenizer, self.spoken)
        self._matchers = [self._compiled(lark, what) for what, lark in larks.items()]

    def _compiled(self, lark: str, what: str) -> LLMatcher:
        cache = self._tokens.matchers
        if not (matcher := cache.get(lark)):
            matcher = matcher_of(lark, self._tokens.compiled)
            if not _allowed(matcher, self._tokens).any() or matcher.is_error():
                raise InputError(f"{what} cannot be used ({_reason(matcher)}); simplify it")
        with _building.here:
            cache.pop(lark, None)
            cache[lark] = matcher
            if len(cache) > CACHED_GRAMMARS:
                del cache[next(iter(cache))]
        return matcher

    def constraint(self) -> "Constraint":
        """Returns a fresh one, for one reply."""
        prompt = self._prompt
        reasoning, answer = prompt.sections
        end = b"".join(map(self._tokenizer.bytes_of, prompt.ids[-16:])).rstrip()
        if prompt.thinking or (reasoning and end.endswith(reasoning.closing.encode())):
            reasoning = None
        tags = reasoning and reasoning.opening, *(answer or (None, None))
        special = {} if prompt.thinking is None else self._tokenizer.vocabulary.special
        return Constraint(
            [matcher.deep_copy() for matcher in self._matchers],
            self._tokens,
            [special.get(tag or "") for tag in tags],
            prompt.spaced or bool(prompt.thinking),
        )


class Constraint:
    """Says which tokens may come next, outside the scratchpad.

    Around the grammar's text, it allows the tags that a chat takes out again, all optional:

        blanks <think>…</think> blanks <answer> blanks TEXT blanks </answer>

    A tag must be one token, or a model that knows none could stray into it. Kept out of the
    grammar, these leave llguidance free to force the usual tokens of an opening marker.
    """

    def __init__(
        self, matchers: list[LLMatcher], tokens: _Tokens, tags: list[int | None], spaced: bool
    ) -> None:
        """`tags` are the tokens, if any, that open the scratchpad and open and close the answer."""
        self._matchers, self._tokens = matchers, tokens
        self._openings, self._answer, self._end = tags[:2], tags[1], tags[2]
        self._closing: int | None = None  # once the answer has been opened
        self._blanks = _BLANKS * spaced
        self._started = self._finished = False

    def _around(self) -> list[int]:
        """Returns the tokens that may come next and are no part of the text."""
        if not self._started:
            tags = self._openings
        elif self._closing is not None and any(each.is_accepting() for each in self._matchers):
            tags = [self._closing]
        else:
            return []
        return [tag for tag in tags if tag is not None] + self._tokens.blanks * bool(self._blanks)

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of the other tokens to minus infinity."""
        allowed = np.zeros(len(logits), np.bool_)
        allowed[self._tokens.endings] = self._finished
        for matcher in () if self._finished else self._matchers:
            allowed |= _allowed(matcher, self._tokens)
            if matcher.is_error() or not allowed.any():
                raise _failure(matcher)
        if self._closing is not None:  # the one tag that is not plain text within the answer
            allowed[self._closing] = False
        allowed[self._around()] = True
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        around = token in self._around()
        outside = self._finished or (around and (not self._started or token == self._closing))
        matchers = [] if outside else self._matchers
        if fitting := [each for each in matchers if each.try_consume_tokens([token])]:
            self._matchers = [each for each in fitting if each.get_captures()] or fitting
            self._started, self._blanks = True, _BLANKS
            return
        if not around:
            raise _failure(self._matchers[0])
        self._finished = self._started
        if token in self._tokens.blanks:
            self._blanks -= 1
        else:
            self._closing = self._end if token == self._answer else None
            self._openings = [] if token == self._answer else [self._answer]
            self._blanks = _BLANKS
