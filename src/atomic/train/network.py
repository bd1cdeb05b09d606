"""ATOMIC's forward and backward pass, as a list of the layers in `_kernels/training.h`."""

import threading
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from atomic import _kernels
from atomic._kernels import native
from atomic.models.atomic import AtomicConfig
from atomic.train.parameters import Parameters, padded
from atomic.train.qat import rounded
from atomic.train.sources import Sample


class SoftTargets(NamedTuple):
    """A teacher's predictions at each scored position, for distillation."""

    probabilities: Tensor
    weight: float  # its share of the loss


class _Dual(NamedTuple):
    value: Tensor
    gradient: Tensor

    def at(self, *index: int) -> "_Dual":
        return _Dual(self.value[index], self.gradient[index])


def split_like(flat: Tensor, like: Parameters) -> Parameters:
    parts = flat.split([tensor.numel() for tensor in like.values()])
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}


class _Pass:
    """One thread's buffers and layers, for up to `capacity` rows."""

    def __init__(self, network: "Network", capacity: int) -> None:
        c, dtype = network.config, network.dtype
        width, inner, hidden = c.d_model, c.n_heads * c.d_head, padded(c.d_ffn)
        self.capacity = capacity
        self.gradient = torch.zeros(network.size)
        gradients = split_like(self.gradient, network.arranged)
        w = {name: _Dual(value, gradients[name]) for name, value in network.arranged.items()}
        shared: dict[str, Tensor] = {}
        self._layers: list[tuple[str, dict[str, object]]] = []
        self._alive: list[_Dual] = []  # C holds their addresses

        def rows(role: str, columns: int, planes: int = 1, kind: torch.dtype = dtype) -> _Dual:
            """A new buffer. Those with one role share a gradient, which is used up at once."""
            value = torch.empty(planes, capacity, columns, dtype=kind)
            return _Dual(value, shared.setdefault(role, torch.empty_like(value)))

        def layer(
            kind: str, width: int, count: int = 0, scored: bool = False, **arrays: _Dual
        ) -> None:
            self._alive += arrays.values()
            fields: dict[str, object] = {
                name: (value.data_ptr(), gradient.data_ptr())
                for name, (value, gradient) in arrays.items()
            }
            fields.update(width=width, count=count, scored_only=scored, epsilon=c.rms_norm_eps)
            self._layers.append((kind, fields))

        def linear(source: _Dual, weight: _Dual, out: _Dual, scored: bool = False) -> _Dual:
            sizes = source.value.shape[-1], out.value.shape[-1]
            layer("linear", *sizes, scored, source=source, weight=weight, out=out)
            return out

        x = rows("residual", width, kind=torch.float32)

        def mix(weight: _Dual, update: _Dual | None) -> _Dual:
            nonlocal x
            branches = weight.value.shape[1]
            previous, x = x, rows("residual", width, kind=torch.float32)
            out = rows(f"shifted {branches}", width, branches)
            arrays = {"previous": previous, "kept": x, "weight": weight, "out": out}
            layer("mix", width, branches, False, **arrays, **({"source": update} if update else {}))
            return out

        layer("lookup", width, weight=w["table"], kept=x)
        update, updates = None, rows("update", width)
        for i in range(c.n_layers):
            shifted, projected = mix(w["mix.glra"].at(i), update), rows("projected", inner, 5)
            for branch in range(5):
                linear(shifted.at(branch), w["matrix.project"].at(i, branch), projected.at(branch))
            recalled = rows("recalled", inner)
            layer(
                "recall", c.d_head, c.n_heads, source=projected, out=recalled,
                weight=w["scale.head"].at(i), bias=w["logit.bias"].at(i),
                kept=rows("read", inner, kind=torch.float32),
            )  # fmt: skip
            update = linear(recalled, w["matrix.output"].at(i), updates)

            shifted, gated = mix(w["mix.ffn"].at(i), update), rows("gated", hidden)
            expanded = linear(shifted, w["matrix.expand"].at(i), rows("expanded", 2 * hidden))
            layer("gate", hidden, source=expanded, out=gated)
            update = linear(gated, w["matrix.down"].at(i), updates)

        selected, vocabulary = rows("selected", width), padded(c.vocab_size)
        layer("select", width, source=mix(w["mix.final"], update), out=selected)
        logits = linear(selected, w["head"], rows("logits", vocabulary), scored=True)
        layer("loss", vocabulary, c.vocab_size, source=logits)
        self.logits = logits.value[0, :, : c.vocab_size]

        widest = max(vocabulary, 2 * hidden, width, inner) + native.TRAINING_TILE
        floats = max(
            native.RECALL_PLANES * (capacity + 1) * c.d_head, native.TRAINING_DEPTH * widest
        )
        self._scratch = torch.empty(floats)
        half = dtype == torch.bfloat16
        self.kernels = native.Layers(
            _kernels.choose().table, self._layers, capacity, half, self._scratch.data_ptr()
        )


class Network:
    """After each change to `parameters` call `arrange`; `run` may then go on several threads."""

    def __init__(
        self,
        parameters: Parameters,
        config: AtomicConfig,
        dtype: torch.dtype,
        qat: str | None = None,
    ) -> None:
        assert config.d_head % 16 == 0
        assert not (config.d_model | config.n_heads * config.d_head) % native.TRAINING_TILE
        self.parameters, self.config, self.dtype = parameters, config, dtype
        self._qat, self._threads = qat, threading.local()
        self.arranged: Parameters = {}
        self.arrange()
        self.size = sum(tensor.numel() for tensor in self.arranged.values())

    def arrange(self, progress: float = 1) -> None:
        p = rounded(self.parameters, self._qat, progress)
        arranged = {name: p[name] for name in p if name.startswith("matrix.")}
        arranged |= {name: p[name] for name in ("table", "logit.bias", "scale.head")}
        arranged["head"] = p["table"]
        arranged["mix.final"] = torch.stack([p["scale.final"], 0 * p["scale.final"]])[:, None]
        for part in ("glra", "ffn"):
            share = torch.sigmoid(p[f"logit.{part}"])
            arranged[f"mix.{part}"] = (
                torch.stack([share, 1 - share], 1) * p[f"scale.{part}"][:, None]
            )
        for name, tensor in arranged.items():
            if name in self.arranged:
                self.arranged[name].copy_(tensor)
            else:
                multiplied = name == "head" or name.startswith("matrix.")
                self.arranged[name] = tensor.to(self.dtype if multiplied else tensor.dtype)

    def gradients(self, flat: Tensor) -> Parameters:
        """From a sum of what `run` gave, back through `arrange`."""
        p, found = self.parameters, split_like(flat, self.arranged)
        found["table"] += found.pop("head")
        found["scale.final"] = found.pop("mix.final")[0, 0]
        for part in ("glra", "ffn"):
            now, before = found.pop(f"mix.{part}").unbind(1)
            share = torch.sigmoid(p[f"logit.{part}"])
            found[f"logit.{part}"] = (now - before) * p[f"scale.{part}"] * share * (1 - share)
            found[f"scale.{part}"] = before.lerp(now, share).sum(1, keepdim=True)
        return found

    def _run(
        self, shard: list[Sample], soft_targets: SoftTargets | None, backward: bool
    ) -> tuple[float, _Pass]:
        ids, bounds, wanted, targets = array("i"), array("i", [0]), array("i"), array("i")
        for sample in shard:
            wanted.extend([len(ids) + position - 1 for position in sample.scored])
            targets.extend([sample.ids[position] for position in sample.scored])
            ids.extend(sample.ids[:-1])
            bounds.append(len(ids))
        assert max(ids + targets) < self.config.vocab_size
        if len(ids) < padded(len(ids)):  # the padding is a sequence of its own
            bounds.append(padded(len(ids)))
        for values, filler in ((ids, 0), (wanted, 0), (targets, -1)):
            values.extend([filler] * (padded(len(values)) - len(values)))

        if not hasattr(self._threads, "own") or self._threads.own.capacity < len(ids):
            # An odd number of tiles keeps a buffer's planes out of each other's cache sets.
            self._threads.own = _Pass(self, padded(len(ids) * 5 // 4) | native.TRAINING_TILE)
        own: _Pass = self._threads.own
        if backward:
            own.gradient.zero_()
        taught, weight = (
            (soft_targets.probabilities.contiguous().numpy(), soft_targets.weight)
            if soft_targets
            else (None, 0)
        )
        loss = own.kernels.run(ids, bounds, wanted, targets, taught, weight, backward)
        if soft_targets:
            loss -= weight * torch.special.entr(soft_targets.probabilities).sum().item()
        return loss, own

    def run(
        self, shard: list[Sample], soft_targets: SoftTargets | None = None
    ) -> tuple[float, Tensor]:
        """The loss, summed over the scored positions, and its gradient in one flat piece."""
        loss, own = self._run(shard, soft_targets, backward=True)
        return loss, own.gradient.clone()

    def logits(self, shard: list[Sample]) -> Tensor:
        """At each scored position."""
        scored = sum(len(sample.scored) for sample in shard)
        return (
            self._run(shard, None, backward=False)[1].logits[:scored].to(torch.float32, copy=True)
        )
