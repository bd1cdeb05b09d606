"""The options of generation, and the choice of each token."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import InstructionSet, native
from atomic.errors import InputError, ModelError, real_number, token_ids, whole_number
from atomic.store.gguf import GGUF


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `chat`; None means the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    think: bool | None
    think_budget: int | None
    json_schema: Mapping[str, Any] | None


@dataclass
class SamplingParams:
    """Checked options. The defaults are llama.cpp's."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    think: bool | None = None  # None leaves it to the template and the model
    think_budget: int | None = None
    json_schema: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, options: Options, defaults: Options | None = None) -> Self:
        known = [each.name for each in fields(cls)]
        for name in options:
            if name not in known:
                raise InputError(f"there is no option {name!r}; choose from {', '.join(known)}")
        given: dict[str, Any] = {k: value for k, value in options.items() if value is not None}
        return cls(**{**(defaults or {}), **given})

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = whole_number("max_tokens", self.max_tokens, 0)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, 0, 2**64 - 1)
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        if not isinstance(self.stop, Sequence) or not all(s and type(s) is str for s in self.stop):
            raise InputError("stop must be a string that is not empty, or a list of such strings")
        self.temperature = real_number("temperature", self.temperature, 0)
        self.top_k = whole_number("top_k", self.top_k, 0)
        self.top_p = real_number("top_p", self.top_p, 0, 1)
        self.min_p = real_number("min_p", self.min_p, 0, 1)
        self.repeat_penalty = real_number("repeat_penalty", self.repeat_penalty, 0.001, 1000)
        self.presence_penalty = real_number("presence_penalty", self.presence_penalty, -1000, 1000)
        self.frequency_penalty = real_number(
            "frequency_penalty", self.frequency_penalty, -1000, 1000
        )
        self.repeat_last_n = whole_number("repeat_last_n", self.repeat_last_n, -1)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers")
        self.logit_bias = {
            whole_number("a token id in logit_bias", token, 0): real_number("a bias", bias)
            for token, bias in self.logit_bias.items()
        }
        if self.think is not None and not isinstance(self.think, bool):
            raise InputError(f"think must be True or False, not {self.think!r}")
        if self.think_budget is not None:
            self.think_budget = whole_number("think_budget", self.think_budget, 0)
        if self.json_schema is not None and not isinstance(self.json_schema, Mapping):
            raise InputError("json_schema must be a JSON Schema object; {} allows any JSON")


# llama.cpp's keys, after `general.sampling.`
_OPTIONS_BY_KEY = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def defaults_in(file: GGUF) -> Options:
    """What the file asks for, less any value that is out of range."""
    found: Any = {}
    for key, option in _OPTIONS_BY_KEY.items():
        if (value := file.keys.get(f"general.sampling.{key}")) is not None:
            asked: Any = {option: value}
            with suppress(InputError):
                found[option] = getattr(SamplingParams(**asked), option)
    return cast(Options, found)


class Scored(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, likeliest first
    thinking: bool


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # the sampler reports NaN
        shifted: NDArray[np.float32] = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def scored(logprobs: NDArray[np.float32], token: int, top: int, thinking: bool) -> Scored:
    top = min(top, len(logprobs))
    best = np.argpartition(logprobs, -top)[-top:].tolist() if top else []
    pairs = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return Scored(token, float(logprobs[token]), pairs, thinking)


class Sampler:
    """Takes one random number for each token, so a seed's tokens depend on the logits alone."""

    def __init__(
        self,
        settings: SamplingParams,
        isa: InstructionSet,
        vocabulary: int,
        banned: NDArray[np.intp],
    ) -> None:
        self._settings = settings
        self._table = isa.table
        self._banned = banned
        self._biased = np.array(token_ids(settings.logit_bias, vocabulary), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        self._random = random.Random(settings.seed)
        self._filters = {
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "min_p": settings.min_p,
        }
        self._keys = np.empty(vocabulary, np.uint64)
        self._weights = np.empty(vocabulary, np.float32)

    def _penalize(self, logits: NDArray[np.float32], history: Sequence[int]) -> None:
        s = self._settings
        if not s.repeat_last_n or (s.repeat_penalty, s.presence_penalty, s.frequency_penalty) == (
            1,
            0,
            0,
        ):
            return
        recent = history[-s.repeat_last_n :] if s.repeat_last_n > 0 else history
        ids, counts = np.unique(np.array(recent, np.intp), return_counts=True)
        seen = logits[ids]
        scaled = np.where(seen > 0, seen / s.repeat_penalty, seen * s.repeat_penalty)
        logits[ids] = scaled - s.presence_penalty - s.frequency_penalty * counts

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """Changes `logits` as it goes."""
        self._penalize(logits, history)
        if len(self._biased):
            logits[self._biased] += self._biases
        logits[self._banned] = -np.inf
        uniform = self._random.random()
        token = native.sample(
            self._table, logits, self._filters, uniform, self._keys, self._weights
        )
        if token < 0:
            raise ModelError(
                "the model computed NaN, so its weights are damaged; download or convert it again"
            )
        return token
