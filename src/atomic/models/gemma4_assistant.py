"""Gemma 4's draft head: a few narrow layers that attend to the model's own keys and values."""

import numpy as np

from atomic.models import gemma4
from atomic.models.family import Family
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import (
    Attention,
    KVHeads,
    Linear,
    Plan,
    Rope,
    embedding_of,
    given,
    plan_beside,
    reveal,
    split,
    steps,
)
from atomic.plan.steps import Buffer
from atomic.store.gguf import GGUF

ARCHITECTURE = "gemma4-assistant"


def _stored_by(model: Plan) -> dict[bool, KVHeads]:
    """The last layers that store keys and values, by whether they slide."""
    if model.file.architecture != "gemma4":
        return {}
    layers, attention = enumerate(model.kv_layout.layers), Attention(model)
    return {attention.slides(layer, gemma4.PERIOD): kv for layer, kv in layers}


def _turned_once(plan: Plan, q: Buffer, rope: Rope, heads: int) -> Buffer:
    """Rotates the queries by one position.

    They belong to a token that the model has not stored yet, so they run in the place before it.
    """
    turns = next(s for s in plan.steps if isinstance(s, steps.Turns) and s.out == rope.turns)
    angles = dict(plan.arena.constants)[turns.frequencies]
    half, rest = len(angles), q.width - len(angles)
    plan.require(2 * half * heads == q.width, "head sizes and rotary dimensions")
    out = plan.map("turned", q, scale=plan.constant(np.tile(np.cos(angles), 2 * heads)))
    sines = np.tile(np.concatenate([np.sin(angles), np.zeros(half)]), heads)[:rest]
    (early, _), (_, late) = split(out, rest, half), split(out, half, rest)
    plan.map(early, split(q, half, rest)[1], scale=plan.constant(-sines), plus=early)
    plan.map(late, split(q, rest, half)[0], scale=plan.constant(sines), plus=late)
    return out


def plan_for(file: GGUF, model: Plan) -> Plan:
    """A row is a token, with the state before it: the model's, or else the head's own.

    It runs on the model's pages, in the place of their last token, and reveals its state.
    """
    plan, stored = plan_beside(model, file, model.kv), _stored_by(model)
    far, near, outer = Attention(plan), Attention(plan, "_swa"), plan.count("embedding_length_out")
    sliding = [far.slides(layer, gemma4.PERIOD) for layer in range(plan.block_count)]
    needed = {
        (s, far.kv_heads(layer), (near if s else far).head_dim) for layer, s in enumerate(sliding)
    }
    fits = needed <= {(slides, kv.heads, kv.head_dim) for slides, kv in stored.items()}
    if not fits or (outer, plan.vocabulary) != (model.shape["width"], model.vocabulary):
        raise file.error(
            f"this is the draft head of another model (Gemma 4, {outer:,} wide) than "
            f"{model.file.path}; use the assistant that was published with that one"
        )

    joined = plan.buffer("joined", 2 * outer)
    token, state = split(joined, outer, outer)
    plan.map(token, embedding_of(model, plan), scale=plan.constant([outer**0.5] * outer))
    plan.map(state, given(plan, outer))
    (x,) = plan.project(Linear(joined, "nextn.pre_projection", plan.count("embedding_length")))
    ropes = far.rope(halves=True), near.sliding_rope(halves=True)
    for layer, slides in enumerate(sliding):
        attention, n = near if slides else far, plan.rmsnorm(x, f"blk.{layer}.attn_norm")
        (q,) = gemma4.queries(plan, attention, n, layer)
        q = _turned_once(plan, q, ropes[slides], attention.heads)
        gemma4.finish_layer(plan, x, attention([q], ropes[slides], 1, shared=stored[slides]), layer)
    n = plan.rmsnorm(x, "output_norm")
    reveal(plan, *plan.project(Linear(n, "nextn.post_projection", outer)))
    plan.logits(n)
    plan.optional("final_logit_softcapping")  # which its references do not apply
    plan.arena.leave_out("masked_embd_")
    plan.refuse_unused()
    return plan


def _refuse(plan: Plan) -> None:
    raise plan.file.error(
        "this is a draft head, not a model; give it to -md, with its Gemma 4 model as MODEL"
    )


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    model = gemma4.map_weights(checkpoint, stores=False)
    outer = model.config.count("backbone_hidden_size")
    model.linear("nextn.pre_projection", "pre_projection", (model.width, 2 * outer))
    model.linear("nextn.post_projection", "post_projection", (outer, model.width))
    model.model_keys({"embedding_length_out": outer, "nextn_predict_layers": model.layer_count})
    # These choose which tokens to score. As in llama.cpp, all are scored.
    model.ignored += ("masked_embedding.centroids.weight", "masked_embedding.token_ordering")
    model.rename(ARCHITECTURE)
    return model


FAMILY = Family(
    _refuse,
    map_weights,
    model_types=("gemma4_assistant", "gemma4_unified_assistant"),
    is_draft_head=True,
)
