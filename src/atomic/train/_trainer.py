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
from torch import Tensor, distributed, nn
from torch.nn import functional

from atomic.train._network import Weights
from atomic.train._optimizer import Optimizer
from atomic.train._settings import Settings
from atomic.train._sources import Sample, Source

SHARD_TOKENS = 1024  # enough for the matrix products' speed, few enough to stay in cache

_ROW_MULTIPLE = 32  # oneDNN compiles each new shape
_WARM_UP_STEPS = 100
_COOLING = 0.6  # the last part of the budget, in which the rate falls to zero
_LARGEST_GRADIENT = 1.0
_IGNORED = -100  # a target that cross_entropy skips

Teacher = Callable[[list[Sample]], Tensor]  # logits at each scored position


class Trainable(Protocol):
    @property
    def model(self) -> nn.Module: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def weights(self) -> Weights: ...
    def logits(self, w: Weights, ids: Tensor, lengths: list[int], wanted: Tensor) -> Tensor: ...


class Outcome(NamedTuple):
    loss: float  # for each scored token
    tokens: int
    gradients: dict[str, Tensor]
    scale: float  # which makes them a clipped mean; NaN if they are not finite


def _shard(samples: Iterable[Sample]) -> list[Sample]:
    """The fewest samples that come nearest to a shard's size."""
    shard, tokens = [], 0
    for sample in samples:
        shard.append(sample)
        tokens += len(sample.ids)
        if tokens + tokens / len(shard) / 2 >= SHARD_TOKENS:
            break
    return shard


def scored_logits(network: Trainable, w: Weights, shard: list[Sample]) -> tuple[Tensor, Tensor]:
    """Logits and their targets, with ignored rows at the end."""
    ids, lengths, wanted, targets = list[int](), [], [], []
    for sample in shard:
        wanted += [len(ids) + position - 1 for position in sample.scored]
        targets += [sample.ids[position] for position in sample.scored]
        ids += sample.ids[:-1]
        lengths.append(len(sample.ids) - 1)
    if padding := -len(ids) % _ROW_MULTIPLE:
        ids += [0] * padding
        lengths.append(padding)
    padding = -len(wanted) % _ROW_MULTIPLE
    logits = network.logits(w, torch.tensor(ids), lengths, torch.tensor(wanted + [0] * padding))
    return logits, torch.tensor(targets + [_IGNORED] * padding)


class Trainer:
    def __init__(
        self,
        network: Trainable,
        source: Source,
        settings: Settings,
        pool: Executor,
        teacher: Teacher | None = None,
    ) -> None:
        self.network, self._source, self._settings = network, source, settings
        self._pool, self._teacher = pool, teacher
        self.parameters: dict[str, Tensor] = dict(network.model.named_parameters())
        self.optimizer = Optimizer(self.parameters, network.dtype)
        self.step = 0

    @torch.no_grad()
    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        self.step, ours = step, self.parameters | self.optimizer.state
        for name, tensor in tensors.items():
            ours[name].copy_(tensor)

    def _loss(self, w: Weights, shard: list[Sample]) -> Tensor:
        logits, targets = scored_logits(self.network, w, shard)
        predicted = logits.log_softmax(-1)
        loss = functional.nll_loss(predicted, targets, reduction="sum")
        if self._teacher is None:
            return loss
        taught = self._teacher(shard).log_softmax(-1)
        divergence = functional.kl_div(
            predicted[: len(taught)], taught, reduction="sum", log_target=True
        )
        return loss.lerp(divergence, self._settings.teacher_weight)

    def measure(self, progress: float) -> Outcome:
        """The loss and the gradients of the next step's batch, over all processes."""
        arranged = self.network.weights()
        w = {name: weight.detach().requires_grad_() for name, weight in arranged.items()}

        def run(index: int) -> list[Tensor]:
            random = Random(f"{self._settings.seed} {self.step} {index}")
            shard = _shard(self._source.samples(random, progress, False))
            loss = self._loss(w, shard)
            counts = [sum(len(s.scored) for s in shard), sum(len(s.ids) for s in shard)]
            gradients = torch.autograd.grad(loss, list(w.values()))
            return [torch.tensor([loss.item(), *counts]), *gradients]

        shards = range(math.ceil(self._settings.batch_tokens / SHARD_TOKENS))
        if distributed.is_initialized():
            shards = shards[distributed.get_rank() :: distributed.get_world_size()]
        sizes = [3, *(weight.numel() for weight in w.values())]
        flat = torch.zeros(sum(sizes))
        totals = flat.split(sizes)
        for parts in self._pool.map(run, shards):
            for total, part in zip(totals, parts, strict=True):
                total.view(part.shape).add_(part)
        if distributed.is_initialized():
            distributed.all_reduce(flat)

        loss, scored, tokens = totals[0].tolist()
        shaped = [t.view(v.shape) for t, v in zip(totals[1:], w.values(), strict=True)]
        found = torch.autograd.grad(list(arranged.values()), list(self.parameters.values()), shaped)
        norm = math.hypot(*(gradient.norm().item() for gradient in found)) / scored
        scale = min(1, _LARGEST_GRADIENT / (norm + 1e-20)) if math.isfinite(norm) else math.nan
        gradients = dict(zip(self.parameters, found, strict=True))
        return Outcome(loss / scored, int(tokens), gradients, scale / scored)

    def update(self, outcome: Outcome, progress: float) -> None:
        self.step += 1
        warm = max(self.step / _WARM_UP_STEPS, 10 * progress)
        rate = self._settings.learning_rate * min(1, warm, (1 - progress) / _COOLING)
        self.optimizer.step(outcome.gradients, outcome.scale, rate, self.step, self._pool)

    def held_out_loss(self, shards: int = 16) -> float | None:
        """None if the source holds nothing out."""

        @torch.no_grad()
        def run(index: int) -> tuple[float, int]:
            if not (shard := _shard(self._source.samples(Random(f"held out {index}"), 1, True))):
                return 0, 0
            logits, targets = scored_logits(self.network, w, shard)
            loss = functional.cross_entropy(logits, targets, reduction="sum").item()
            return loss, sum(len(sample.scored) for sample in shard)

        w = self.network.weights()
        losses, counts = zip(*self._pool.map(run, range(shards)), strict=True)
        return float(sum(losses) / sum(counts)) if any(counts) else None
