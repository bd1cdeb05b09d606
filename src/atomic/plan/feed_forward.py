"""Gated feed-forward layers, dense or a mixture of experts."""

from atomic._kernels import native
from atomic.plan import steps
from atomic.plan.plan import Linear, Normed, Plan
from atomic.plan.steps import Buffer

_SOFTMAX, _SIGMOID = 1, 2  # values of `expert_gating_func`


def _add_experts(plan: Plan, x: Buffer, n: Buffer, block: str, hidden: int, scale: float) -> None:
    experts, used = plan.count("expert_count", least=2), plan.count("expert_used_count")
    gating = plan.count("expert_gating_func", _SOFTMAX, least=0) or _SOFTMAX
    if (
        experts > native.MAX_EXPERTS
        or used > min(experts, native.MAX_USED_EXPERTS)
        or gating > _SIGMOID
    ):
        raise plan.file.error(
            f"its routing to {used} of {experts} experts is not supported; use a model with "
            f"softmax or sigmoid, and at most {native.MAX_USED_EXPERTS} of {native.MAX_EXPERTS}"
        )
    plan.shape |= {"experts": experts, "experts_used": used, "expert_width": hidden}
    activation = "sigmoid" if gating == _SIGMOID else "identity"
    (scores,) = plan.project(Linear(n, f"{block}.ffn_gate_inp", experts, activation))
    bias = f"{block}.exp_probs_b.bias"
    has_bias = gating == _SIGMOID and bias in plan.file.tensors

    plan.experts, plan.used_experts = experts, used
    slots = plan.buffer("slots", x.width)
    plan.add(
        steps.Route(
            scores=scores,
            source=n,
            slots=slots,
            bias=plan.vector(bias, experts).offset if has_bias else 0,
            routing=plan.arena.workspace("routing", native.ROUTING_BYTES),
            used=used,
            softmax=gating == _SOFTMAX,
            scale=scale * plan.positive("expert_weights_scale", 1.0),
        )
    )
    if f"{(both := f'{block}.ffn_gate_up_exps')}.weight" in plan.file.tensors:
        gated = plan.gated(
            Linear(slots, both, hidden, "silu", half=0), Linear(slots, both, hidden, half=1)
        )
    else:
        gated = plan.swiglu(slots, f"{block}.ffn_gate_exps", f"{block}.ffn_up_exps", hidden)
    (results,) = plan.project(Linear(gated, f"{block}.ffn_down_exps", x.width))
    plan.add(steps.Combine(slots=results, out=x))
    plan.experts = plan.used_experts = 1


def _add_shared_expert(plan: Plan, x: Buffer, n: Buffer, block: str, scale: float) -> None:
    hidden = plan.count("expert_shared_feed_forward_length")
    gated = plan.swiglu(n, f"{block}.ffn_gate_shexp", f"{block}.ffn_up_shexp", hidden)
    if f"{block}.ffn_gate_inp_shexp.weight" not in plan.file.tensors:
        plan.add_projection(x, gated, f"{block}.ffn_down_shexp", scale)
        return
    result, share = plan.project(
        Linear(gated, f"{block}.ffn_down_shexp", x.width),
        Linear(n, f"{block}.ffn_gate_inp_shexp", 1, "sigmoid"),
    )
    plan.add_weighted(x, result, share, plan.constant([scale]))


def add_feed_forward(plan: Plan, x: Buffer, n: Normed, layer: int, scale: float = 1) -> None:
    """x += scale * SwiGLU(n), through experts if the layer has a router."""
    block = f"blk.{layer}"
    if f"{block}.ffn_gate_inp.weight" not in plan.file.tensors:
        plan.shape["feed_forward"] = hidden = plan.per_layer("feed_forward_length", layer)
        gated = plan.swiglu(n, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down", scale)
        return
    normed = plan.computed(n)
    own_width = plan.key("expert_feed_forward_length") in plan.file.keys
    hidden = plan.per_layer("expert_" * own_width + "feed_forward_length", layer)
    _add_experts(plan, x, normed, block, hidden, scale)
    if f"{block}.ffn_up_shexp.weight" in plan.file.tensors:
        _add_shared_expert(plan, x, normed, block, scale)
