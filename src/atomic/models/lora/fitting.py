"""Fits an adapter's terms to the tensors of one model, or refuses it as another model's."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from atomic.errors import Notice
from atomic.models.lora import modules
from atomic.models.lora.adapter import Adapter, added
from atomic.models.ollama import UNPAIRED
from atomic.plan import round_up
from atomic.plan.lora import LowRank

# Tensors that hold the rows of several matrices, in some files.
_JOINED = [
    ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
    ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ("ffn_up", ("ffn_gate", "ffn_up")),
]
_PACKAGING = re.compile(r"\b(unsloth|bnb|[48]bit|hf|gguf|meta|bf16|fp?16|fp?32)\b|[^a-z\d]")


class Base(NamedTuple):
    """A model, as a GGUF file has it or is to have it."""

    name: str  # for messages
    architecture: str
    keys: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Returns [experts, rows, columns] of `name.weight`; nothing if there is none."""
        if name == "output" and "output.weight" not in self.shapes:
            name = "token_embd"
        shape = self.shapes.get(f"{name}.weight", ())
        return shape and (1, 1, *shape)[-3:]


def _home(base: Base, name: str) -> tuple[str, tuple[str, ...]] | None:
    """Returns the tensor that holds a matrix, and the roles of all that it holds."""
    block, _, role = name.rpartition(".")
    is_gate_up = base.architecture == "phi3"  # where its `ffn_up` is both
    if base.shape_of(name) and not (is_gate_up and role == "ffn_up"):
        return name, (role,)
    for joined, parts in _JOINED if is_gate_up else _JOINED[:-1]:
        if role in parts and base.shape_of(f"{block}.{joined}"):
            return f"{block}.{joined}", parts
    return None


def _gate_and_up(name: str, term: LowRank) -> Iterator[tuple[str, LowRank]]:
    if ".ffn_gate_up" not in name:
        yield name, term
        return
    for part, rows in zip(("gate", "up"), np.array_split(term.b, 2, 1), strict=True):
        yield name.replace("gate_up", part), term._replace(b=rows)


def _stacked(terms: Mapping[int, LowRank], experts: int) -> LowRank:
    """The experts that are missing, and the ranks that some lack, are zeros."""
    _, rows, cols = next(iter(terms.values())).shape
    rank = max(term.a.shape[1] for term in terms.values())
    a, b = (np.zeros((experts, *shape), np.float32) for shape in ((rank, cols), (rows, rank)))
    for expert, term in terms.items():
        a[expert, : term.a.shape[1]], b[expert, :, : term.a.shape[1]] = term.a[0], term.b[0]
    return LowRank(a, b)


def _peft_matrices(adapter: Adapter, base: Base) -> dict[str, LowRank]:
    """Returns the terms by the GGUF's names for unjoined matrices, in its order of rows."""
    if not (reorder := modules.REORDER.get(base.architecture)):
        raise adapter.error(
            f"a PEFT folder cannot be applied to a {base.architecture} model as it runs; "
            "merge it with `atomic convert BASE --lora ADAPTER`, or use a GGUF adapter"
        )
    keys = {key.removeprefix(f"{base.architecture}."): value for key, value in base.keys.items()}
    terms, by_expert = {}, dict[str, dict[int, LowRank]]()
    for module, whole in adapter.terms.items():
        names = modules.tensors_of(module)
        name = next((name for name in names if _home(base, name.replace("gate_up", "up"))), None)
        if name is None:
            if (
                names or module.endswith("pooler.dense")
            ) and not whole.b.any():  # never trained, as its module is never used
                continue
            raise adapter.misfit(base.name, f"that has no matrix for {module!r:.200}")
        try:
            whole = reorder(keys, name.rpartition(".")[2], whole)
        except (ValueError, ZeroDivisionError):
            raise adapter.misfit(base.name, f"{module!r:.200} has other heads") from None
        for part, term in _gate_and_up(name, whole):
            if (expert := modules.expert_of(module)) is None:
                terms[part] = term
            else:
                by_expert.setdefault(part, {})[expert] = term
    experts = keys.get("expert_count", 0)
    for name, each in by_expert.items():
        if max(each) >= experts or len({term.shape for term in each.values()}) > 1:
            raise adapter.misfit(base.name, f"{name!r} has other experts")
        terms[name] = _stacked(each, experts)
    return terms


def _in_place(term: LowRank, index: int, parts: int, rows: int) -> LowRank:
    """Adds zeros for the other parts of a joined tensor. Of three, the last two are alike."""
    own = term.shape[1]
    after = rows - own if index == 0 else own * (parts - 1 - index)
    if after < 0 or own + after > rows:
        return term
    return term._replace(b=np.pad(term.b, ((0, 0), (rows - own - after, after), (0, 0))))


def terms_for(adapter: Adapter, base: Base) -> dict[str, LowRank]:
    """Returns the adapter's terms by the name of their tensor, each in that tensor's shape."""
    if adapter.architecture not in ("", base.architecture):
        reason = f"its architecture is {adapter.architecture!r:.80}, not {base.architecture!r}"
        raise adapter.misfit(base.name, reason)
    if adapter.architecture:
        matrices: dict[str, LowRank] = {}
        for name, term in adapter.terms.items():
            name = name.removesuffix(".weight")
            if UNPAIRED in base.keys and name.endswith((".attn_q", ".attn_k")):
                raise adapter.error(
                    f"Ollama wrote {base.name} with {name!r} in another order than llama.cpp; "
                    "use the adapter's PEFT folder, or a GGUF file of the base from the hub"
                )
            is_both = base.architecture == "phi3" and name.endswith(".ffn_up")
            matrices |= dict(
                _gate_and_up(name.replace("_up", "_gate_up") if is_both else name, term)
            )
    else:
        matrices = _peft_matrices(adapter, base)
    found: dict[str, list[LowRank]] = {}
    for name, term in matrices.items():
        if not (home := _home(base, name)):
            raise adapter.misfit(base.name, f"that has no tensor {name!r:.200}")
        tensor, parts = home
        shape = base.shape_of(tensor)
        if len(parts) > 1:
            term = _in_place(term, parts.index(name.rpartition(".")[2]), len(parts), shape[1])
        experts, rows, cols = term.shape
        padded = round_up(cols) if base.architecture == "atomic" else cols
        if shape not in (term.shape, (experts, rows, padded)):
            ours, theirs = (list(each[each[0] == 1 :]) for each in (term.shape, shape))
            raise adapter.misfit(base.name, f"{tensor!r} is {ours} where {theirs} is expected")
        found.setdefault(f"{tensor}.weight", []).append(term)
    drafting = base.keys.get(f"{base.architecture}.nextn_predict_layers", 0)
    count = base.keys[f"{base.architecture}.block_count"]
    unused = tuple(f"blk.{layer}." for layer in range(count - drafting, count))
    adapter.check_depth(base.name, (n for n in base.shapes if not n.startswith(unused)), found)
    return {name: added(terms) for name, terms in found.items()}


def warn_of_other_base(adapter: Adapter, name: str) -> None:
    """Models of one shape differ only in their names, which copies change, so this is no error."""

    def plain(text: str) -> str:
        return _PACKAGING.sub("", re.split(r"[/\\]", text.lower().rstrip("/\\"))[-1])

    if plain(adapter.base) and plain(name) and plain(adapter.base) != plain(name):
        warning = (
            f"{adapter.path} was trained on {adapter.base!r:.100}, and this model calls itself "
            f"{name!r:.100}; if they are different models, replies will suffer"
        )
        warnings.warn(warning, Notice, stacklevel=2)
