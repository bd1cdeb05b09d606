"""The options of generation, and the choice of each token."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from atomic._checks import real_number, whole_number
from atomic._errors import InputError, ModelError
from atomic._gguf import GGUF
from atomic._kernels import InstructionSet, native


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


@dataclass
class Settings:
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

    @classmethod
    def of(cls, options: Options, defaults: Options | None = None) -> Self:
        known = [field.name for field in fields(cls)]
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


def defaults_in(file: GGUF) -> Options:
    """The temperature that an ATOMIC file asks for: 0 where questions have one right answer."""
    temperature = file.keys.get("general.sampling.temp")
    if file.keys.get("general.architecture") == "atomic" and isinstance(temperature, float):
        return {"temperature": temperature}
    return {}


class Sampler:
    """Takes one random number for each token, so a seed's tokens depend on the logits alone."""

    def __init__(
        self, settings: Settings, isa: InstructionSet, vocabulary: int, banned: NDArray[np.intp]
    ) -> None:
        self._settings = settings
        self._table = isa.table
        self._banned = banned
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
