"""The drafter in PyTorch, and its loss. models/drafter.py runs the same network."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from atomic._kernels import native
from atomic.store.gguf import GGUF
from atomic.train.drafter import shards
from atomic.train.drafter.tables import Table
from atomic.train.drafter.writing import Reply
from atomic.train.parameters import Parameters

WIDTH, UNITS, SHORTLIST = 384, 1024, 3072
EPSILON = 1e-6

_TEMPERATURE = 0.8  # of the model's distribution, as by default
_TARGETS = 16  # of the model's likeliest tokens make up that distribution
_SECOND_SHARE = 0.5  # of a batch's rows are also scored as second draft tokens
_SECOND_WEIGHT = 0.6  # beside the first draft token's loss
_OUTPUT_SCALE, _GAIN_SCALE, _GAIN_BIAS_SCALE = 0.12, 0.5, 4  # these set how fast each learns
_IMPOSSIBLE = -1e4


def statistics(paths: Sequence[Path]) -> dict[str, Tensor]:
    """Returns the mean and the deviation of each channel of the model's hidden states."""
    read = [shards.read(path) for path in paths[:: max(1, len(paths) // 3)]]
    stride = 4 if sum(len(each["hidden"]) for each in read) >= shards.TOKENS else 1
    hidden = np.concatenate([s["hidden"][::stride] * s["step"] + s["low"] for s in read])
    deviation = hidden.std(0)
    deviation = np.maximum(deviation, 1e-3 * deviation.mean() + 1e-20)
    return {
        "hidden mean": torch.tensor(hidden.mean(0)),
        "hidden deviation": torch.tensor(deviation),
    }


class Batch(NamedTuple):
    hidden: Tensor  # [rows][width], standardized
    embeddings: Tensor  # of the token that was drawn from each
    steps: Tensor  # how many rows of its reply come before each
    columns: Tensor  # the tokens that are scored: the texts', and then the rest of the shortlist
    classes: Tensor  # [rows][the texts' tokens]; COPY_CLASSES for one that cannot be chosen
    text_cues: Tensor  # [rows][TEXT_CUES][the texts' tokens]; see draft.h
    model_cues: Tensor  # [2][rows][columns + 1]
    targets: Tensor  # [rows][_TARGETS] columns; one past the last stands for all other tokens
    chances: Tensor


class Network:
    def __init__(
        self,
        file: GGUF,
        paths: Sequence[Path],
        fixed: dict[str, Tensor],
        dtype: torch.dtype,
        held_out: Sequence[Path] = (),
    ) -> None:
        """`fixed` are the `statistics`. It can score the `held_out` replies too."""
        self.mean, self.deviation = fixed["hidden mean"], fixed["hidden deviation"]
        self._dtype = dtype
        output = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        self.embeddings = Table(file, "token_embd.weight")
        self.outputs = Table(file, output, self.deviation.chunk(2)[1].numpy())

        mass, seen = np.zeros(self.outputs.count), np.zeros(self.outputs.count, bool)
        self.tokens = 0
        for shard in map(shards.read, paths):
            chances = torch.tensor(shard["logits"][:, :_TARGETS]).float().softmax(1).numpy()
            mass += np.bincount(
                shard["likeliest"][:, :_TARGETS].ravel(), chances.ravel(), len(mass)
            )
            seen[shard["text"]] = True
            self.tokens += len(chances)
        for shard in map(shards.read, held_out):
            seen[shard["text"]] = True
        self.shortlist = np.argsort(-mass, kind="stable")[:SHORTLIST]
        self._listed = np.zeros(len(mass), bool)
        self._listed[self.shortlist] = seen[self.shortlist] = True
        self._prior = torch.tensor(np.log(mass / (mass[self.shortlist[-1]] + 1) + 1) / 2).float()
        self._row_of = np.cumsum(seen) - 1  # in these, which hold only the tokens that occur
        self._embeddings, self._outputs = (
            torch.cat([torch.tensor(table.rows(part)).to(dtype) for part in parts])
            for parts in [np.array_split(np.flatnonzero(seen), 16)]
            for table in (self.embeddings, self.outputs)
        )

    def initial(self, seed: int) -> Parameters:
        generator = torch.Generator().manual_seed(seed)

        def matrix(rows: int, columns: int, size: float) -> Tensor:
            return torch.randn(rows, columns, generator=generator) * (size / math.sqrt(columns))

        return {
            "matrix.from_model": matrix(WIDTH, len(self.mean), 0.7),
            "matrix.from_token": matrix(WIDTH, self.embeddings.width, 0.7),
            "matrix.from_self": matrix(WIDTH, WIDTH, 0.7),
            "matrix.gate_up": matrix(2 * UNITS, WIDTH, 1),
            "matrix.down": matrix(WIDTH, UNITS, 0.3),
            "matrix.output": matrix(self.outputs.width, WIDTH, 0.1),
            "gains": torch.zeros(native.DRAFT_GAINS, WIDTH),
            "logit.gains": torch.zeros(native.DRAFT_GAINS),
            "logit.tokens": torch.zeros(self.outputs.count + 1),  # the last for all unlisted ones
        }

    def output_rows(self, parameters: Parameters, rows: Tensor) -> Tensor:
        """Returns the drafter's, from some of `outputs`."""
        return rows @ (parameters["matrix.output"] * _OUTPUT_SCALE).to(rows.dtype)

    def biases(self, parameters: Parameters, tokens: NDArray[np.integer]) -> Tensor:
        own = torch.tensor(np.where(self._listed[tokens], tokens, len(self._listed)))
        return parameters["logit.tokens"][own] + self._prior[tokens] * (own < len(self._listed))

    def gains(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """Returns the weights and the biases of the copy classes and the cues. See draft.h."""
        return parameters["gains"] * _GAIN_SCALE, parameters["logit.gains"] * _GAIN_BIAS_SCALE

    def batch(self, replies: Sequence[Reply]) -> Batch:
        in_texts = np.unique(np.concatenate([reply.text for reply in replies]))
        columns = np.concatenate([in_texts, np.setdiff1d(self.shortlist, in_texts)])
        column_of = np.full(len(self._listed), len(columns), np.int32)
        column_of[columns] = np.arange(len(columns))
        counts = [len(reply.hidden) - 1 for reply in replies]  # the last row has no next token
        classes, at = np.zeros((sum(counts), len(in_texts)), np.uint8), 0
        cues = np.zeros((len(classes), native.TEXT_CUES, len(in_texts)), np.float32)
        slots = np.zeros(len(in_texts), np.int16)
        for reply, count in zip(replies, counts, strict=True):
            rows = slice(at, at := at + count)
            native.mark_mentions(column_of[reply.text[:-1]], slots, classes[rows], cues[rows])
        classes[(classes == 0) & ~self._listed[in_texts]] = native.COPY_CLASSES
        targets = column_of[np.concatenate([reply.likeliest[1:, :_TARGETS] for reply in replies])]
        their_classes = np.take_along_axis(classes, np.minimum(targets, len(in_texts) - 1), 1)
        targets[(targets < len(in_texts)) & (their_classes == native.COPY_CLASSES)] = len(columns)
        drawn = np.concatenate([reply.text[-len(reply.hidden) : -1] for reply in replies])
        hidden = torch.from_numpy(np.concatenate([reply.hidden[:-1] for reply in replies]))
        logits = np.concatenate([reply.logits[1:, :_TARGETS] for reply in replies])
        return Batch(
            hidden.sub_(self.mean).div_(self.deviation).to(self._dtype),
            self._embeddings[self._row_of[drawn]],
            torch.cat([torch.arange(count) for count in counts]),
            torch.from_numpy(columns),
            torch.from_numpy(classes).long(),
            torch.from_numpy(cues).to(self._dtype),
            _model_cues(replies, column_of, len(columns)).to(self._dtype),
            torch.from_numpy(targets).long(),
            (torch.from_numpy(logits) / _TEMPERATURE).softmax(1),
        )

    def scores(
        self, parameters: Parameters, batch: Batch, shares: Sequence[float] = (1, 1)
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the logits of each row's next token, as a first draft token, a second and so on,
        each for that share of the rows. With them, what it read of the token before."""
        dtype, linear, columns = self._dtype, functional.linear, batch.columns.numpy()
        weights = {k[7:]: v.to(dtype) for k, v in parameters.items() if k.startswith("matrix.")}
        gains, gain_biases = (each.to(dtype) for each in self.gains(parameters))
        rows = self.output_rows(parameters, self._outputs[self._row_of[columns]])
        rows = torch.cat([rows, gains[:1]])
        biases = torch.cat([self.biases(parameters, columns).to(dtype), gain_biases[:1]])
        tokens = linear(batch.embeddings, weights["from_token"])
        found, inputs = list[Tensor](), [linear(batch.hidden, weights["from_model"])]
        for depth, share in enumerate(shares):
            count = math.ceil(share * len(tokens))
            x = inputs[-1][:count] + tokens[:count]
            gate, up = linear(_normed(x), weights["gate_up"]).chunk(2, 1)
            state = _normed(x + linear(functional.silu(gate) * up, weights["down"]))
            own = linear(state, gains, gain_biases)
            found.append(_with_cues(linear(state, rows, biases), own, batch, depth))
            if depth + 1 < len(shares):
                inputs.append(linear(state, weights["from_self"]).roll(1, 0))
        return found, inputs

    def loss(self, parameters: Parameters, batch: Batch, likeness: float = 1) -> Tensor:
        """Returns the cross-entropy against the model's distribution, and how unlike the model's
        state its stand-in is. That keeps a long chain of drafts from drifting."""
        found, (real, stand_in) = self.scores(parameters, batch, (1, _SECOND_SHARE))
        unlike = 1 - functional.cosine_similarity(stand_in.float(), real.detach().float())
        total = likeness * (unlike * (batch.steps > 0)).sum()
        for depth, (weight, scores) in enumerate(zip((1, _SECOND_WEIGHT), found, strict=True)):
            rows = slice(len(scores))
            picked = scores.log_softmax(1).gather(1, batch.targets[rows]).float()
            losses = (picked * batch.chances[rows]).sum(1) * (batch.steps[rows] >= depth)
            total = total - weight * losses.sum()
        return total / len(batch.steps) / (1 + _SECOND_WEIGHT)


def _model_cues(replies: Sequence[Reply], column_of: NDArray[np.int32], columns: int) -> Tensor:
    cues = np.empty((2, sum(len(reply.hidden) - 1 for reply in replies), columns + 1), np.float32)
    rows = zip(*cues, strict=True)
    for reply in replies:
        lately = np.zeros(columns + 1, np.float32)
        for places, values in zip(column_of[reply.likeliest[:-1]], reply.logits[:-1], strict=True):
            now, root = next(rows)
            native.note_candidates(places, values, now, lately)
            np.sqrt(lately, root)
    cues[..., columns] = 0
    return torch.from_numpy(cues)


def _with_cues(scores: Tensor, gains: Tensor, batch: Batch, depth: int) -> Tensor:
    """As `draft_token` in draft.c. The model's cues are `depth` rows old."""
    rows, sizes = len(scores), (1, native.COPY_CLASSES - 1, native.CUES, native.CUES)
    absent, by_class, first, later = gains.split(sizes, 1)
    by_class = torch.cat([absent * 0, by_class, torch.full_like(absent, _IMPOSSIBLE)], 1)
    now, lately, of_text = (later if depth else first).split((1, 1, native.TEXT_CUES), 1)
    copies = by_class.gather(1, batch.classes[:rows])
    copies = copies + (of_text[:, None] @ batch.text_cues[:rows])[:, 0]
    scores[:, : copies.shape[1]] += copies
    cues = batch.model_cues[:, :rows].roll(depth, 1) if depth else batch.model_cues
    return scores.addcmul_(cues[0], now).addcmul_(cues[1], lately)


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)
