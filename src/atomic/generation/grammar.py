"""Replies that follow a grammar, through llguidance."""

import re
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from atomic.chat.reasoning import END_OF_THOUGHT, TAGS
from atomic.errors import AtomicError, InputError, ModelError, needs_extra
from atomic.generation.generation import Constraint
from atomic.generation.prompt import Prompt
from atomic.generation.schema import Schema, checked_schema
from atomic.platform.locks import Locks, importing
from atomic.text.tokenizer import Tokenizer, any_of

if TYPE_CHECKING:
    from llguidance import LLMatcher

ANSWER_SCHEMA = "the JSON schema"

_WHITE_SPACE = r" |\n[ \t]{0,40}"  # once between two parts of a value, so that nothing loops on it
_BLANKS = 3  # tokens of white space beside a tag


def json_rule(schema: Schema, what: str, **options: object) -> str:
    """In llguidance's Lark, with its `options` in place of any that the schema brings."""
    return "%json " + checked_schema({**schema, "x-guidance": options}, what)


def answer_grammar(schema: Schema, prompt: Prompt) -> str:
    rule = json_rule(schema, ANSWER_SCHEMA, whitespace_pattern=_WHITE_SPACE)
    return "start: " + '" "? ' * prompt.spaced + rule


class _Tokens:
    """A vocabulary as llguidance reads it. Of the control tokens, only the `spoken` are text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, spoken: frozenset[int]) -> None:
        try:
            with importing:
                import llguidance
        except ImportError:
            raise AtomicError(needs_extra("constrained output", "serve")) from None

        vocabulary = tokenizer.vocabulary
        self.endings = [t for t in range(vocabulary.rows) if t in vocabulary.endings]
        if not self.endings:
            raise ModelError("no token ends this model's turn, so no grammar can; use another")
        self.eos_token_id = self.endings[0]
        self.tags = {tag: vocabulary.special[tag] for tag in TAGS & vocabulary.special.keys()}
        self.tokens = [tokenizer.bytes_of(token) for token in range(vocabulary.rows)]
        for token in {*vocabulary.control.values(), *self.endings, *self.tags.values()} - spoken:
            self.tokens[token] = b"\xff[%d]" % token  # no text holds this byte
        self.blanks = [
            token
            for token, text in enumerate(self.tokens)
            if 0 < len(text) <= 4 and not text.strip(b" \n")
        ]
        self._tokenizer = weakref.proxy(tokenizer)
        self._spoken = any_of(vocabulary.tokens[token] for token in spoken)
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar leaves no choice about."""
        ids: list[int] = []
        for index, part in enumerate(self._spoken.split(text)):
            ids += self._tokenizer.continuation(part, special=bool(index % 2))
        if b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return self.compiled.greedy_tokenize(text)  # it was normalized, or spells a tag


_known: weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], _Tokens]]
_known, _building = weakref.WeakKeyDictionary(), Locks()


def _tokens_of(tokenizer: Tokenizer, spoken: frozenset[int]) -> _Tokens:
    with _building.here:
        known = _known.setdefault(tokenizer, {})
        if spoken not in known:
            known[spoken] = _Tokens(tokenizer, spoken)
        return known[spoken]


def _allowed(matcher: "LLMatcher", tokens: _Tokens) -> NDArray[np.bool_]:
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    allowed[tokens.endings] = matcher.is_accepting()
    return allowed


def _reason(matcher: "LLMatcher") -> str:
    line = matcher.get_error().partition("\n")[0]
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*", "", line)
    if "regex parse error" in line:
        return "a pattern is malformed, or looks ahead or behind"
    if "does not fetch" in line:
        return "a $ref points outside it, and nothing is fetched"
    return "".join(filter(str.isprintable, line[:200])) or "no value fits it"


def _failure(matcher: "LLMatcher") -> AtomicError:
    return AtomicError(f"the reply cannot follow its schema ({_reason(matcher)}); simplify it")


class Grammar:
    """Compiled once, for any number of replies."""

    def __init__(
        self, tokenizer: Tokenizer, options: Mapping[str, str], markers: Iterable[str] = ()
    ) -> None:
        """A reply follows one of `options`: grammars in Lark, by what an error calls them.

        They are matched apart, as llguidance's lexer could not tell two that start alike. One that
        has made a capture rules out the others. `markers` are texts in them that the vocabulary
        may have as control tokens.
        """
        control = tokenizer.vocabulary.control
        self._spoken = frozenset(control[text] for text in markers if text in control)
        self._tokenizer, self._tokens = tokenizer, _tokens_of(tokenizer, self._spoken)
        self._matchers = [self._compiled(lark, what) for what, lark in options.items()]

    def _compiled(self, lark: str, what: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens.compiled, lark, log_level=0, limits=limits)
        if not _allowed(matcher, self._tokens).any() or matcher.is_error():
            raise InputError(f"{what} cannot be used ({_reason(matcher)}); correct that part")
        return matcher

    def constraint(self, prompt: Prompt) -> Constraint:
        end = b"".join(map(self._tokenizer.bytes_of, prompt.ids[-16:])).rstrip()
        thought = bool(prompt.thinking) or end.endswith(END_OF_THOUGHT.encode())
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        return _Constraint(matchers, self._tokens, self._spoken, prompt, thought)


class _Constraint:
    """Around the grammar's text, allows what `Splitter` takes out again, each part optional:

        blanks <think>…</think> blanks <answer> blanks TEXT blanks </answer>

    A tag must be one token, or a model that knows none could stray into it. Kept out of the
    grammar, these leave llguidance free to force the usual tokens of an opening marker.
    """

    def __init__(
        self,
        matchers: list["LLMatcher"],
        tokens: _Tokens,
        spoken: frozenset[int],
        prompt: Prompt,
        thought: bool,
    ) -> None:
        self.spoken = spoken
        self._matchers, self._tokens = matchers, tokens
        self._openings = [] if prompt.thinking is None else ["<think>", "<answer>"][thought:]
        self._blanks = _BLANKS * (prompt.spaced or bool(prompt.thinking))
        self._started = self._tagged = self._finished = False

    def _around(self) -> list[int]:
        """The tokens that may come next and are no part of the text."""
        if not self._started:
            tags = self._openings
        elif self._tagged and any(matcher.is_accepting() for matcher in self._matchers):
            tags = ["</answer>"]
        else:
            return []
        known, blanks = self._tokens.tags, self._tokens.blanks if self._blanks else []
        return [known[tag] for tag in tags if tag in known] + blanks

    def restrict(self, logits: NDArray[np.float32]) -> None:
        allowed = np.zeros(len(logits), np.bool_)
        allowed[self._tokens.endings] = self._finished
        for matcher in () if self._finished else self._matchers:
            allowed |= _allowed(matcher, self._tokens)
            if matcher.is_error() or not allowed.any():
                raise _failure(matcher)
        allowed[self._around()] = True
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        around = token in self._around()
        matchers = [] if self._finished or (around and not self._started) else self._matchers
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
            self._tagged = token == self._tokens.tags.get("<answer>")
            self._openings = [] if self._tagged else ["<answer>"]
            self._blanks = _BLANKS


def json_constraint(tokenizer: Tokenizer, schema: Schema, prompt: Prompt) -> Constraint:
    return Grammar(tokenizer, {ANSWER_SCHEMA: answer_grammar(schema, prompt)}).constraint(prompt)
