"""One optimizer step.

A batch is a fixed list of shards, each drawn from the seed and the step's number and computed on
one thread. Their gradients are added in order, so the thread count changes no bit of the result,
and a resumed run needs no state from the data.
"""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from random import Random
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.nn import functional

from atomic.train.network import SoftTargets
from atomic.train.optimizer import Optimizer
from atomic.train.parameters import Parameters
from atomic.train.settings import TrainingConfig
from atomic.train.sources import Sample, Source

SHARD_TOKENS = 1024  # enough for the matrix products' speed, few enough to stay in cache

_WARM_UP_STEPS = 100
_COOLING = 0.6  # the last part of the budget, in which the rate falls to zero
_LARGEST_GRADIENT = 1.0

Teacher = Callable[[list[Sample]], Tensor]  # logits at each scored position


class Trainable(Protocol):
    """See `Network`."""

    parameters: Parameters
    dtype: torch.dtype
    size: int

    def arrange(self, progress: float = 1) -> None: ...
    def run(
        self, shard: list[Sample], soft_targets: SoftTargets | None = None
    ) -> tuple[float, Tensor]: ...
    def gradients(self, flat: Tensor) -> Parameters: ...
    def logits(self, shard: list[Sample]) -> Tensor: ...


class Outcome(NamedTuple):
    loss: float  # for each scored token
    tokens: int
    gradients: Parameters  # of that loss, clipped
    norm: float  # before clipping


def _shard(samples: Iterable[Sample]) -> list[Sample]:
    """The fewest samples that come nearest to a shard's size."""
    shard, tokens = [], 0
    for sample in samples:
        shard.append(sample)
        tokens += len(sample.ids)
        if tokens + tokens / len(shard) / 2 >= SHARD_TOKENS:
            break
    return shard


def targets_of(shard: list[Sample]) -> Tensor:
    return torch.tensor([sample.ids[position] for sample in shard for position in sample.scored])


class Trainer:
    def __init__(
        self,
        network: Trainable,
        source: Source,
        settings: TrainingConfig,
        pool: Executor,
        teacher: Teacher | None = None,
    ) -> None:
        self.network, self.source, self._settings = network, source, settings
        self._pool, self._teacher = pool, teacher
        self._optimizer = Optimizer(network.parameters, network.dtype)
        self.tensors = network.parameters | self._optimizer.state  # all that change
        self.step, self.furthest = 0, 0.0

    def restore(self, step: int, furthest: float, tensors: Parameters) -> None:
        self.step, self.furthest = step, furthest
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)

    def measure(self, progress: float) -> Outcome:
        """The loss and the gradients of the next step's batch, over all processes."""

        def run(index: int) -> tuple[Tensor, Tensor]:
            random = Random(f"{self._settings.seed} {self.step} {index}")
            shard, soft_targets = _shard(self.source.samples(random, progress, False)), None
            if self._teacher:
                soft_targets = SoftTargets(
                    self._teacher(shard).softmax(-1), self._settings.teacher_weight
                )
            loss, gradient = self.network.run(shard, soft_targets)
            counts = [sum(len(s.scored) for s in shard), sum(len(s.ids) for s in shard)]
            return gradient, torch.tensor([loss, *counts], dtype=torch.float64)

        self.network.arrange(max(progress, self.furthest))
        shards = range(math.ceil(self._settings.batch_tokens / SHARD_TOKENS))
        if distributed.is_initialized():
            shards = shards[distributed.get_rank() :: distributed.get_world_size()]
        results = self._pool.map(run, shards)
        # A process may have no shard.
        first = next(results, None)
        flat, sums = first or (torch.zeros(self.network.size), torch.zeros(3).double())
        for gradient, more in results:
            flat += gradient
            sums += more
        if distributed.is_initialized():
            distributed.all_reduce(flat)
            distributed.all_reduce(sums)

        loss, scored, tokens = sums.tolist()
        gradients = self.network.gradients(flat)
        norm = math.hypot(*(gradient.norm().item() for gradient in gradients.values())) / scored
        for gradient in gradients.values():
            gradient *= _LARGEST_GRADIENT / max(_LARGEST_GRADIENT, norm) / scored
        return Outcome(loss / scored, int(tokens), gradients, norm)

    def update(self, outcome: Outcome, progress: float) -> None:
        self.step, self.furthest = self.step + 1, max(progress, self.furthest)
        warm = max(self.step / _WARM_UP_STEPS, 10 * progress)
        rate = self._settings.learning_rate * min(1, warm, (1 - progress) / _COOLING)
        self._optimizer.step(outcome.gradients, rate, self.step, self._pool)

    def _mean_loss(self, shards: Iterable[list[Sample]]) -> float | None:
        def run(shard: list[Sample]) -> Tensor:
            logits = self.network.logits(shard)
            return functional.cross_entropy(logits, targets_of(shard), reduction="none")

        losses = list(self._pool.map(run, filter(None, shards)))
        return torch.cat(losses).mean().item() if losses else None

    def loss_on(self, samples: Iterable[Sample]) -> float | None:
        """The loss for each scored token, with the weights that `measure` last used."""
        rest = iter(samples)
        return self._mean_loss(iter(lambda: _shard(rest), []))

    def held_out_loss(self, shards: int = 16) -> float | None:
        """None if the source holds nothing out."""
        self.network.arrange()
        randoms = (Random(f"held out {index}") for index in range(shards))
        return self._mean_loss(_shard(self.source.samples(each, 1, True)) for each in randoms)
