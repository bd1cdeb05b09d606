"""The choice of each token."""

import random
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import InstructionSet, native
from atomic.errors import ModelError
from atomic.generation.params import SamplingParams


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # the sampler reports NaN
        shifted: NDArray[np.float32] = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def likeliest(logprobs: NDArray[np.float32], count: int) -> list[int]:
    count = min(count, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return sorted(best, key=lambda token: (-logprobs[token], token))


class Noise:
    """A reply's Gumbel noise. It is known before the logits are, so a drafter can use it too.

    Each draw has its own, so a seed's tokens do not depend on what was drafted. So has each prompt,
    or one seed would draw the replies to many prompts towards the same words.
    """

    def __init__(self, params: SamplingParams, prompt: bytes = b"") -> None:
        seed = None if params.seed is None else f"{params.seed} {zlib.crc32(prompt)}"
        self._first, self.drawn = random.Random(seed).getrandbits(64), 0
        # A drafter is less sure of its logits than the model is, and the filters damp the noise.
        kept = params.top_p * (1 - params.min_p) * (params.top_k != 1)
        self._strength = min(1, 0.8 * params.temperature * kept)

    def draw(self, ahead: int = 0) -> int:
        return (self._first + (self.drawn + ahead << 32)) % (1 << 64)

    def for_draft(self, ahead: int) -> dict[str, float]:
        return {"draw": self.draw(ahead), "strength": self._strength}


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        isa: InstructionSet,
        vocabulary: int,
        banned: NDArray[np.intp],
        prompt: bytes = b"",
    ) -> None:
        self._params = params
        self._table = isa.table
        self._banned = banned
        self._biased = np.array(list(params.logit_bias), np.intp)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self.noise = Noise(params, prompt)
        self._filters = {k: vars(params)[k] for k in ("temperature", "top_k", "top_p", "min_p")}
        self._keys = np.empty(vocabulary, np.uint64)
        self._weights = np.empty(vocabulary, np.float32)

    def ban(self, token: int) -> None:
        self._banned = np.append(self._banned, token)

    def _penalize(self, logits: NDArray[np.float32], history: Sequence[int], prompt: int) -> None:
        p = self._params
        if p.repeat_last_n and p.repeat_penalty != 1:
            ids = np.asarray(history[-p.repeat_last_n if p.repeat_last_n > 0 else 0 :], np.intp)
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / p.repeat_penalty, seen * p.repeat_penalty)
        if p.presence_penalty or p.frequency_penalty:
            ids, counts = np.unique(np.asarray(history[prompt:], np.intp), return_counts=True)
            logits[ids] = logits[ids] - p.presence_penalty - p.frequency_penalty * counts

    def choose(self, logits: NDArray[np.float32], history: Sequence[int], prompt: int) -> int:
        """Draws a token, changing `logits` as it goes. `history` starts with `prompt` tokens."""
        self._penalize(logits, history, prompt)
        if len(self._biased):
            logits[self._biased] += self._biases
        logits[self._banned] = -np.inf
        draw = self.noise.draw()
        self.noise.drawn += 1
        token = native.sample(self._table, logits, self._filters, draw, self._keys, self._weights)
        if token < 0:
            raise ModelError(
                "the model computed NaN, so its weights are damaged; download or convert it again"
            )
        return token
