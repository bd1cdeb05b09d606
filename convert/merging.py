"""Merges adapters into a checkpoint's weights as they are read.

What the checkpoint has under the adapter's own names is merged there, so that the family's weight
map reorders it and `--verify` sees it. The rest is merged into the tensors of the GGUF file.
"""

import re
from functools import partial

import numpy as np

from atomic.convert.checkpoint import Checkpoint
from atomic.errors import ModelError
from atomic.models import Floats, Stored, WeightMap
from atomic.models.lora import Adapter, Base, is_table, terms_for, text_name, warn_of_other_base
from atomic.plan.lora import LowRank

_HEAD = "lm_head.weight"
_MAGNITUDE, _BIAS = ".lora_magnitude_vector", ".lora_B.bias"


def _summed(stored: Stored, term: LowRank) -> Floats:
    return stored.read() + (term.b @ term.a).reshape(stored.shape)


def _with_magnitudes(stored: Stored, magnitudes: Stored) -> Floats:
    """DoRA trains the length of each row apart from its direction."""
    rows = stored.read()
    with np.errstate(all="ignore"):  # NaN is reported by name later
        factors: Floats = magnitudes.read().ravel() / np.linalg.norm(rows, axis=1)
    return rows * factors[:, None]


def _transposed(stored: Stored) -> Stored:
    return Stored(stored.shape[::-1], lambda: stored.read().T)


class _Merger:
    def __init__(self, checkpoint: Checkpoint, adapter: Adapter) -> None:
        self._checkpoint, self._adapter = checkpoint, adapter
        self._tensors = checkpoint.tensors
        self._names = {text_name(name): name for name in self._tensors}

    def _find(self, name: str) -> str | None:
        """Checkpoints and adapters of a bare model lack the first part of each name."""
        spellings = name, name.partition(".")[2], f"model.{name}"
        return next((self._names[each] for each in spellings if each in self._names), None)

    def _misfit(self, name: str) -> ModelError:
        return self._adapter.misfit(self._checkpoint.name, f"{name!r:.200} does not fit it")

    def _untie(self) -> None:
        """PEFT changes the table and the output matrix apart, even where they were one."""
        table = next(filter(is_table, self._names), None)
        if table and _HEAD not in self._names and "head.weight" not in self._names:
            self._names[_HEAD], self._tensors[_HEAD] = _HEAD, self._tensors[self._names[table]]

    def _replace(self, name: str, tensor: Stored) -> None:
        if not (own := self._find(name)):
            raise self._misfit(name)
        if (is_table(name) or name == _HEAD) and tensor.shape[1:] == self._tensors[own].shape[1:]:
            config = self._checkpoint.config
            (config.section("text_config").values or config.values)["vocab_size"] = tensor.shape[0]
        elif tensor.shape != self._tensors[own].shape:
            raise self._misfit(name)
        self._tensors[own] = tensor

    def _add(self, module: str, own: str, term: LowRank, magnitudes: Stored | None) -> None:
        is_conv_1d = bool(re.search(r"(^|\.)h\.\d+\.\w+\.c_\w+$", module))  # GPT-2's
        stored = _transposed(self._tensors[own]) if is_conv_1d else self._tensors[own]
        if (1, *stored.shape) != term.shape:
            raise self._misfit(module)
        stored = Stored(stored.shape, partial(_summed, stored, term))
        if magnitudes:
            if is_table(own) or np.prod(magnitudes.shape) != stored.shape[0]:
                raise self._adapter.error(f"DoRA on {module!r:.200} is not supported; leave it out")
            stored = Stored(stored.shape, partial(_with_magnitudes, stored, magnitudes))
        self._tensors[own] = _transposed(stored) if is_conv_1d else stored

    def merge(self, has_head: bool) -> Adapter:
        """Returns what is left of the adapter."""
        adapter, whole = self._adapter, dict(self._adapter.whole)
        for name, copy in adapter.frozen.items():
            if name != _HEAD or self._find(name):  # or it is the table again
                self._replace(name, copy)
        changed = [*whole, *(f"{module}.weight" for module in adapter.terms)]
        if has_head and any(is_table(name) or name == _HEAD for name in changed):
            self._untie()
        magnitudes = {n.partition(_MAGNITUDE)[0]: whole.pop(n) for n in changed if _MAGNITUDE in n}
        if biased := next((name for name in whole if name.endswith(_BIAS)), None):
            raise adapter.error(f"{biased!r:.200} is not supported; train without lora_bias")
        for name, tensor in whole.items():
            self._replace(name, tensor)
        left = {}
        for module, term in adapter.terms.items():
            if own := self._find(f"{module}.weight"):
                self._add(module, own, term, magnitudes.pop(module, None))
            else:
                left[module] = term
        if magnitudes:
            raise self._misfit(min(magnitudes))
        return adapter._replace(terms=left, whole={}, in_every_layer=False)


def merge_into_checkpoint(
    checkpoint: Checkpoint, adapters: list[Adapter], has_head: bool
) -> list[Adapter]:
    """Returns what is left of each adapter, for `merge_into_weights`. An encoder has no head."""
    left = []
    for adapter in adapters:
        if not adapter.architecture:
            checkpoint.tokenizer_folders = (adapter.path, *checkpoint.tokenizer_folders)
            adapter.check_depth(checkpoint.name, map(text_name, checkpoint.tensors))
        left.append(
            adapter if adapter.architecture else _Merger(checkpoint, adapter).merge(has_head)
        )
        warn_of_other_base(adapter, checkpoint.name)
    return left


def merge_into_weights(weights: WeightMap, adapter: Adapter, has_head: bool) -> None:
    if not (adapter.terms or adapter.whole):
        return
    entries = {entry.name: entry for entry in weights.entries}
    shapes = {name: entry.shape for name, entry in entries.items()}
    base = Base(weights.checkpoint.name, weights.architecture, weights.keys, shapes)
    terms = terms_for(adapter, base)
    if has_head and terms.keys() & {"token_embd.weight", "output.weight"}:
        untied = entries["token_embd.weight"]._replace(name="output.weight")
        entries.setdefault(untied.name, untied)
    for name, tensor in adapter.whole.items():
        if shapes.get(name) != tensor.shape:
            raise adapter.misfit(base.name, f"{name!r:.200} does not fit it")
        entries[name] = entries[name]._replace(read=tensor.read)
    for name, term in terms.items():
        entry = entries[name]
        before = Stored(entry.shape, entry.read)
        entries[name] = entry._replace(read=partial(_summed, before, term), mxfp4=None)
    weights.entries = list(entries.values())
