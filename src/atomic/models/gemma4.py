"""Gemma 4, text only. Its global layers have larger heads than its sliding ones.

The small models embed each token anew for every layer, and their last layers store no keys or
values. The large ones take values from the keys' matrix in global layers, and may have experts.
"""

from functools import partial
from typing import Any

import numpy as np

from atomic.models.family import Family
from atomic.models.weights.config import Config
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.rope import add_rope, add_sliding_rope
from atomic.models.weights.weight_map import Checkpoint
from atomic.plan import (
    Attention,
    FeedForward,
    KVHeads,
    Linear,
    Normed,
    Plan,
    add_experts,
    hidden_units,
    split,
    steps,
)
from atomic.plan.steps import Buffer

_GEGLU = FeedForward("gelu")
PERIOD = 6  # of the global layers, unless they are listed
_TABLE = "per_layer_token_embd.weight"
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}
_UNIFIED = {"max_position_embeddings": 262_144, "sliding_window": 1024}
_NOT_UNIFIED = {
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}


def _scaled_norm(plan: Plan, x: Buffer, tensor: str, scale: float) -> Normed:
    weight = plan.constant(plan.arena.values(tensor, x.width) * scale)
    return Normed(x, weight.offset, plan.epsilon)


def _normed(plan: Plan, x: Buffer, name: str) -> Buffer:
    return plan.norm(x, x, plan.vector(f"{name}.weight", x.width), plan.epsilon)


def _per_layer_inputs(plan: Plan, x: Buffer, size: int) -> Buffer:
    """Returns [layers][size]: (norm(P x / √width) + √size * the token's embedding) / √2."""
    layers = plan.block_count
    table = plan.arena.matrix(_TABLE, plan.vocabulary, layers * size, looked_up=True)
    inputs = plan.buffer("per-layer inputs", layers * size)
    plan.add(steps.Embed(table=table, out=inputs, by_position=False))
    (mixed,) = plan.project(Linear(x, "per_layer_model_proj", inputs.width))
    weight = np.tile(plan.arena.values("per_layer_proj_norm.weight", size), layers)
    plan.norm(mixed, mixed, plan.constant(weight * 0.5**0.5), plan.epsilon * x.width, layers)
    scale = plan.constant(np.full(inputs.width, (size / 2) ** 0.5))
    return plan.map(inputs, inputs, scale=scale, plus=mixed)


def queries(plan: Plan, attention: Attention, n: Normed, layer: int) -> list[Buffer]:
    plan.arena.leave_out(*(f"blk.{layer}.attn_{name}." for name in ("k", "v", "k_norm")))
    (q,) = attention.project(n, layer, count=1)
    return [plan.norm_heads(q, f"blk.{layer}.attn_q_norm", attention.heads)]


def _queries_keys_and_values(
    plan: Plan, attention: Attention, n: Normed, layer: int, role: str
) -> list[Buffer]:
    """Keys and values stay in the buffers of `role`, where the quantizer finds the shared ones."""
    block, kv_heads = f"blk.{layer}", attention.kv_heads(layer)
    has_values = any(f"{block}.attn_{name}.weight" in plan.file.tensors for name in ("v", "qkv"))
    q, k, *v = attention.project(n, layer, count=2 + has_values)
    key_weight = np.tile(
        plan.arena.values(f"{block}.attn_k_norm.weight", attention.head_dim), kv_heads
    )

    def normed(x: Buffer, name: str, weight: Buffer) -> Buffer:
        return plan.norm(plan.buffer(f"{role} {name}", x.width), x, weight, plan.epsilon, kv_heads)

    return [
        plan.norm_heads(q, f"{block}.attn_q_norm", attention.heads),
        normed(k, "keys", plan.constant(key_weight)),
        normed(v[0] if v else k, "values", plan.constant(np.ones(k.width))),
    ]


def _feed_forward(plan: Plan, x: Buffer, layer: int) -> Buffer:
    block = f"blk.{layer}"
    plan.shape["feed_forward"] = hidden = plan.per_layer("feed_forward_length", layer)
    n = plan.rmsnorm(x, f"{block}.ffn_norm")
    units = hidden_units(plan, n, f"{block}.ffn_{{}}", hidden, _GEGLU)
    (dense,) = plan.project(Linear(units, f"{block}.ffn_down", x.width))
    if f"{block}.ffn_gate_inp.weight" not in plan.file.tensors:
        return dense
    routed_by = _scaled_norm(plan, x, f"{block}.ffn_gate_inp.scale", x.width**-0.5)
    sparse = plan.map("experts", plan.constant(np.zeros(x.width)))
    for_experts = plan.computed(plan.rmsnorm(x, f"{block}.pre_ffw_norm_2"))
    add_experts(plan, sparse, for_experts, layer, kind=_GEGLU, routed_by=routed_by)
    _normed(plan, dense, f"{block}.post_ffw_norm_1")
    return plan.map(dense, dense, plus=_normed(plan, sparse, f"{block}.post_ffw_norm_2"))


def finish_layer(
    plan: Plan, x: Buffer, attended: Buffer, layer: int, inputs: Buffer | None = None
) -> None:
    """Adds all that follows attention. `inputs` are the layer's own embeddings."""
    block, width = f"blk.{layer}", x.width
    (update,) = plan.project(Linear(attended, f"{block}.attn_output", width))
    plan.map(x, _normed(plan, update, f"{block}.post_attention_norm"), plus=x)

    update = _normed(plan, _feed_forward(plan, x, layer), f"{block}.post_ffw_norm")
    if inputs:
        plan.map(x, update, plus=x)
        (gate,) = plan.project(Linear(x, f"{block}.inp_gate", inputs.width, "gelu"))
        plan.map(gate, gate, times=inputs)
        (update,) = plan.project(Linear(gate, f"{block}.proj", width))
        _normed(plan, update, f"{block}.post_norm")
    name = f"{block}.layer_output_scale.weight"
    scale = plan.arena.values(name, 1) if name in plan.file.tensors else 1
    plan.map(x, update, bias=x, times=plan.constant(np.full(width, scale)))


def write_plan(plan: Plan) -> None:
    far, near, width = Attention(plan), Attention(plan, "_swa"), plan.count("embedding_length")
    window, layers = plan.count("attention.sliding_window"), plan.block_count
    storing = layers - plan.count("attention.shared_kv_layers", 0, least=0)
    input_size = plan.count("embedding_length_per_layer_input", 0, least=0)

    x = plan.embed(width, scale=width**0.5)
    inputs = [_per_layer_inputs(plan, x, input_size)] if input_size else []
    ropes = far.rope(halves=True), near.sliding_rope(halves=True)
    stored: dict[bool, KVHeads] = {}  # the latest, by whether the layer slides
    for layer, block in plan.layers():
        slides, n = far.slides(layer, PERIOD), plan.rmsnorm(x, f"{block}.attn_norm")
        attention = near if slides else far
        if layer < storing:
            qkv = _queries_keys_and_values(plan, attention, n, layer, "near" if slides else "far")
            attended = attention(qkv, ropes[slides], 1, window * slides)
            stored[slides] = plan.kv_layout.layers[-1]
        else:
            plan.require(slides in stored, "layers that store and that share keys")
            q = queries(plan, attention, n, layer)
            attended = attention(q, ropes[slides], 1, shared=stored[slides])
        plan.narrow(x, attended, *inputs)
        if layer + 1 == storing < layers:  # From here on, no row leaves anything for later ones.
            plan.add(steps.Narrow(buffers=(x, attended, *inputs)))
            ropes = far.rope(halves=True), near.sliding_rope(halves=True)
        own = split(inputs[0], *[input_size] * layers)[layer] if inputs else None
        finish_layer(plan, x, attended, layer, own)

    if cap := plan.optional("final_logit_softcapping"):
        plan.logits(_scaled_norm(plan, x, "output_norm.weight", 1 / cap), cap, "tanh")
    else:
        plan.logits(plan.rmsnorm(x, "output_norm"))


def _global_heads(config: Config, slides: list[bool]) -> tuple[int, int]:
    """Returns the count and the size of the global layers' KV heads."""
    count = config.count("num_key_value_heads")
    if "per_layer_config" not in config.values:
        if config.get("attention_k_eq_v", bool, False):
            count = config.count("num_global_key_value_heads", count)
        return count, config.count("global_head_dim")
    listed = config.section("per_layer_config")
    changes = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    last = changes.get(str(len(slides) - 1), Config({}, config.path))
    usual = {str(i): last.values for i, each in enumerate(slides) if last.values and not each}
    found = {layer: each.values for layer, each in changes.items() if each.values}
    if found != usual or last.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.error(
            "'per_layer_config' changes more than the heads of all global layers, "
            "which is not supported; use a published model"
        )
    return last.count("num_key_value_heads", count), last.count(
        "head_dim", config.count("head_dim")
    )


def _map_attention(
    model: Decoder, ours: str, theirs: str, letters: str, kv_heads: int, size: int
) -> None:
    theirs = f"{theirs}.self_attn"
    for letter in letters:
        shape = (model.heads if letter == "q" else kv_heads) * size, model.width
        model.linear(f"{ours}.attn_{letter}", f"{theirs}.{letter}_proj", shape)
        if letter != "v":
            model.norm(f"{ours}.attn_{letter}_norm", f"{theirs}.{letter}_norm", size)
    model.linear(f"{ours}.attn_output", f"{theirs}.o_proj", (model.width, model.heads * size))
    if letters == "q":  # the published files hold these too
        unused = "k_proj", "v_proj", "k_norm"
        model.ignored += tuple(f"{theirs}.{name}.weight" for name in unused)


def _map_experts(model: Decoder, ours: str, theirs: str) -> None:
    config, width = model.config, model.width
    count, hidden = config.count("num_experts"), config.count("moe_intermediate_size")
    used = config.count("top_k_experts")
    model.model_keys(
        {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}
    )
    router, experts = f"{theirs}.router", f"{theirs}.experts"
    model.linear(f"{ours}.ffn_gate_inp", f"{router}.proj", (count, width), least="F32")
    model.tensor(f"{ours}.ffn_gate_inp.scale", f"{router}.scale", (width,))
    model.tensor(f"{ours}.ffn_down_exps.scale", f"{router}.per_expert_scale", (count,))
    model.joined_experts(ours, f"{experts}.gate_up_proj", f"{experts}.down_proj", count, hidden)
    model.norm(f"{ours}.pre_ffw_norm_2", f"{theirs}.pre_feedforward_layernorm_2")
    for branch in "12":
        model.norm(
            f"{ours}.post_ffw_norm_{branch}", f"{theirs}.post_feedforward_layernorm_{branch}"
        )


def map_weights(checkpoint: Checkpoint, stores: bool = True) -> Decoder:
    """Unless it `stores` keys and values, it is a draft head."""
    is_unified = "unified" in checkpoint.config.get("model_type", str)
    model = Decoder(checkpoint, "gemma4", **_DEFAULTS, **_UNIFIED if is_unified else _NOT_UNIFIED)
    config, layers, width = model.config, model.layer_count, model.width
    config.refuse_unless(
        hidden_activation="gelu_pytorch_tanh",
        attention_bias=False,
        use_bidirectional_attention=(None, "vision"),
    )
    slides = model.layers_of_type("sliding_attention")
    slides = slides or [(layer + 1) % PERIOD > 0 for layer in range(layers)]
    slides[-1] = False  # as transformers has it
    model.heads = config.count("num_attention_heads")
    near, far = (
        (config.count("num_key_value_heads"), config.count("head_dim")),
        _global_heads(config, slides),
    )
    storing = layers - config.get("num_kv_shared_layers", int, 0) if stores else 0
    if stores and (not 0 < storing <= layers or set(slides[:storing]) != set(slides)):
        raise config.error("'num_kv_shared_layers' leaves no layer to share keys with; repair it")
    hidden, doubles = (
        config.count("intermediate_size"),
        config.get("use_double_wide_mlp", bool, False),
    )
    widths = [hidden * (1 + (doubles and layer >= storing)) for layer in range(layers)]
    has_inputs = config.values.get("hidden_size_per_layer_input") and not is_unified
    input_size = config.count("hidden_size_per_layer_input") if has_inputs else 0

    add_rope(model, config, far[1], may_be_partial=False, may_be_long=False)
    add_sliding_rope(model, config)
    for layer, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        model.norm(f"{ours}.ffn_norm", f"{theirs}.pre_feedforward_layernorm")
        model.norm(f"{ours}.post_ffw_norm", f"{theirs}.post_feedforward_layernorm")
        model.tensor(f"{ours}.layer_output_scale.weight", f"{theirs}.layer_scalar", (1,))
        keys_are_values = config.get("attention_k_eq_v", bool, False) and not slides[layer]
        letters = "q" if layer >= storing else "qk" if keys_are_values else "qkv"
        _map_attention(model, ours, theirs, letters, *near if slides[layer] else far)
        model.feed_forward(ours, f"{theirs}.mlp", widths[layer])
        if config.get("enable_moe_block", bool, False):
            _map_experts(model, ours, theirs)
        if input_size:
            model.linear(f"{ours}.inp_gate", f"{theirs}.per_layer_input_gate", (input_size, width))
            model.linear(f"{ours}.proj", f"{theirs}.per_layer_projection", (width, input_size))
            model.norm(f"{ours}.post_norm", f"{theirs}.post_per_layer_input_norm")
    if input_size:
        inputs = layers * input_size
        model.table(_TABLE, "model.embed_tokens_per_layer.weight", (model.vocabulary, inputs))
        source = "model.per_layer_model_projection"
        model.linear("per_layer_model_proj", source, (inputs, width), least="F16")
        model.norm("per_layer_proj_norm", "model.per_layer_projection_norm", input_size)
    model.norm("output_norm", "model.norm")

    model.model_keys(
        {
            "feed_forward_length": widths,
            "embedding_length_per_layer_input": input_size,
            "attention.head_count": model.heads,
            "attention.head_count_kv": [(near if each else far)[0] for each in slides],
            "attention.key_length": far[1],
            "attention.value_length": far[1],
            "attention.key_length_swa": near[1],
            "attention.value_length_swa": near[1],
            "rope.dimension_count_swa": near[1],
            "attention.sliding_window": config.count("sliding_window"),
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": layers - storing,
        }
    )
    if "final_logit_softcapping" in config.values:
        model.model_keys({"final_logit_softcapping": config.positive("final_logit_softcapping")})
    return model


_shape = partial(decoder_shape, "gemma4_text", final_logit_softcapping=30.0)
_SHAPES = {
    "gemma-4-e2b": _shape(
        35, 1536, 6144, 262_144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True,
        layer_types=(4 * ["sliding_attention"] + ["full_attention"]) * 7,
    ),
    "gemma-4-e4b": _shape(42, 2560, 10240, 262_144, 8, 2, num_kv_shared_layers=18),
    "gemma-4-26b-a4b": _shape(
        30, 2816, 2112, 262_144, 16, 8, hidden_size_per_layer_input=0, sliding_window=1024,
        attention_k_eq_v=True, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
}  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    shapes=_SHAPES,
    unquantized=("per_layer_model_proj.weight",),
)
