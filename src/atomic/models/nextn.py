"""Qwen3.5's draft head: one more attention layer, which its files count as their last block."""

import re
from copy import copy
from mmap import mmap

from atomic.models.qwen35 import gated_attention
from atomic.plan import (
    Attention,
    KVOptions,
    Linear,
    Plan,
    add_feed_forward,
    embedding_of,
    given,
    plan_beside,
    reveal_with_scores,
    split,
    steps,
)
from atomic.store.gguf import GGUF, TYPES, Tensor

SHORTLIST = 1 << 15  # token ids; the vocabulary starts with the commonest

_OLLAMA_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_OLLAMA_EXPERT = re.compile(r"mlp\.experts\.(\d{1,4})\.(gate|up|down)_proj\.weight")


def _is_ollamas(file: GGUF) -> bool:
    return "mtp.pre_fc_norm_hidden.weight" in file.tensors


def prefix_in(file: GGUF, model: Plan) -> str:
    """Returns how the names of the head's tensors start, or nothing if the file has no head."""
    block = f"blk.{model.shape['layers']}."
    return block if f"{block}nextn.eh_proj.weight" in file.tensors else "mtp." * _is_ollamas(file)


def _in_memory(like: Tensor, parts: list[bytes | memoryview]) -> Tensor:
    memory = mmap(-1, sum(map(len, parts)) or 1)
    for part in parts:
        memory.write(part)
    return like._replace(file=memory, offset=0)


def _from_ollama(file: GGUF, block: str) -> dict[str, Tensor]:
    """Its norms lack their 1, as in the checkpoint, and its experts are not stacked."""
    tensors, stacks = {}, dict[str, dict[int, Tensor]]()
    arena = Plan(file, pack=False).arena
    for name, tensor in file.tensors.items():
        part = name.removeprefix("mtp.layers.0.")
        if (stem := name.removeprefix("mtp.").removesuffix(".weight")) in _OLLAMA_NAMES:
            part = f"nextn.{_OLLAMA_NAMES[stem]}.weight"
        if part == name:
            continue
        if expert := _OLLAMA_EXPERT.fullmatch(part):
            stacks.setdefault(f"ffn_{expert[2]}_exps.weight", {})[int(expert[1])] = tensor
        elif part.endswith("norm.weight"):
            values = arena.values(name, tensor.shape[-1]) + 1
            tensors[block + part] = _in_memory(tensor._replace(type=TYPES[0]), [values.tobytes()])
        else:
            tensors[block + part] = tensor
    for part, stack in stacks.items():
        if max(stack) >= len(stack) or len({(t.type, t.shape) for t in stack.values()}) > 1:
            raise file.damaged("the experts of its draft head do not fit together")
        whole = stack[0]._replace(shape=(len(stack), *stack[0].shape))
        tensors[block + part] = _in_memory(whole, [stack[i].stored().data for i in sorted(stack)])
    return tensors


def plan_for(file: GGUF, model: Plan) -> Plan:
    """A row is a token, with the state before it: the model's, or else the head's own.

    The last row reveals its state and the scores of the shortlist. Its logits are of all tokens.
    """
    layer, width, own = model.shape["layers"], model.shape["width"], copy(file)
    block, is_ollamas = f"blk.{layer}", prefix_in(file, model) == "mtp."
    own.keys = file.keys | {f"{file.architecture}.attention.head_count_kv": model.shape["kv_heads"]}
    tensors = _from_ollama(file, f"{block}.") if is_ollamas else file.tensors
    own.tensors = {name: t for name, t in tensors.items() if name.startswith(f"{block}.")}
    own.tensors["token_embd.weight"] = model.file.tensor("token_embd.weight")
    plan = plan_beside(model, own, KVOptions(model.kv.type), must_pack=is_ollamas)
    plan.arena.leave_out("token_embd.")

    attention, joined = Attention(plan), plan.buffer("joined", 2 * width)
    inputs = {"enorm": embedding_of(model, plan), "hnorm": given(plan, width)}
    for out, (name, source) in zip(split(joined, width, width), inputs.items(), strict=True):
        plan.norm(out, source, plan.vector(f"{block}.nextn.{name}.weight", width), plan.epsilon)
    (x,) = plan.project(Linear(joined, f"{block}.nextn.eh_proj", width))
    n = plan.rmsnorm(x, f"{block}.attn_norm")
    attended = gated_attention(plan, attention, n, layer, attention.rope(halves=True))
    plan.add(steps.Narrow(buffers=(x, attended)))
    plan.add_projection(x, attended, f"{block}.attn_output")
    add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.post_attention_norm"), layer)
    state = plan.computed(plan.rmsnorm(x, f"{block}.nextn.shared_head_norm"))
    reveal_with_scores(model, plan, state, min(SHORTLIST, model.vocabulary))
    plan.refuse_unused()
    return plan
