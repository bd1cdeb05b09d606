"""Feed-forward layers, dense or a mixture of experts."""

from typing import NamedTuple

from atomic._kernels import native
from atomic.plan import steps
from atomic.plan.plan import Linear, Normed, Plan
from atomic.plan.steps import Buffer

SOFTMAX, SIGMOID = 1, 2  # values of `expert_gating_func`


class FeedForward(NamedTuple):
    """What a family's files do not say of its feed-forward layers. By default, SwiGLU."""

    activation: str = "silu"
    is_gated: bool = True
    gating: int = SOFTMAX  # of the router


_SWIGLU = FeedForward()


def hidden_units(
    plan: Plan, n: Buffer | Normed, name: str, width: int, kind: FeedForward = _SWIGLU
) -> Buffer:
    """Returns what the down projection reads. `name` has {} in the place of "gate" or "up"."""
    gate, up, both = map(name.format, ("gate", "up", "gate_up"))
    if not kind.is_gated:
        return plan.project(Linear(n, up, width, kind.activation))[0]
    if f"{both}.weight" in plan.file.tensors:
        return plan.gated(
            Linear(n, both, width, kind.activation, half=0), Linear(n, both, width, half=1)
        )
    return plan.gated(Linear(n, gate, width, kind.activation), Linear(n, up, width))


def add_experts(
    plan: Plan,
    x: Buffer,
    n: Buffer,
    layer: int,
    scale: float = 1,
    kind: FeedForward = _SWIGLU,
    routed_by: Buffer | Normed | None = None,
) -> None:
    """x += scale * the weighted sum of n's experts. The router reads `routed_by`, or else n."""
    block, experts = f"blk.{layer}", plan.count("expert_count", least=2)
    used = plan.per_layer("expert_used_count", layer)
    gating = plan.count("expert_gating_func", kind.gating, least=0) or kind.gating
    if (
        experts > native.MAX_EXPERTS
        or not 0 < used <= min(experts, native.MAX_USED_EXPERTS)
        or gating > SIGMOID
    ):
        raise plan.file.error(
            f"its routing to {used} of {experts} experts is not supported; use a model with "
            f"softmax or sigmoid, and at most {native.MAX_USED_EXPERTS} of {native.MAX_EXPERTS}"
        )
    own_width = plan.key("expert_feed_forward_length") in plan.file.keys
    hidden = plan.per_layer("expert_" * own_width + "feed_forward_length", layer)
    plan.shape |= {"experts": experts, "experts_used": used, "expert_width": hidden}
    activation = "sigmoid" if gating == SIGMOID else "identity"
    (scores,) = plan.project(Linear(routed_by or n, f"{block}.ffn_gate_inp", experts, activation))
    bias = f"{block}.exp_probs_b.bias"
    has_bias = gating == SIGMOID and bias in plan.file.tensors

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
            softmax=gating == SOFTMAX,
            scale=scale * plan.positive("expert_weights_scale", 1.0),
        )
    )
    units = hidden_units(plan, slots, f"{block}.ffn_{{}}_exps", hidden, kind)
    (results,) = plan.project(Linear(units, f"{block}.ffn_down_exps", x.width))
    plan.add(steps.Combine(slots=results, out=x))
    plan.experts = plan.used_experts = 1


def _add_shared_expert(
    plan: Plan, x: Buffer, n: Buffer, block: str, scale: float, kind: FeedForward
) -> None:
    hidden = plan.count("expert_shared_feed_forward_length")
    units = hidden_units(plan, n, f"{block}.ffn_{{}}_shexp", hidden, kind)
    if f"{block}.ffn_gate_inp_shexp.weight" not in plan.file.tensors:
        plan.add_projection(x, units, f"{block}.ffn_down_shexp", scale)
        return
    result, share = plan.project(
        Linear(units, f"{block}.ffn_down_shexp", x.width),
        Linear(n, f"{block}.ffn_gate_inp_shexp", 1, "sigmoid"),
    )
    plan.add_weighted(x, result, share, plan.constant([scale]))


def add_feed_forward(
    plan: Plan, x: Buffer, n: Normed, layer: int, scale: float = 1, kind: FeedForward = _SWIGLU
) -> None:
    """x += scale * the feed-forward layer of n, through experts if the layer has a router."""
    block = f"blk.{layer}"
    if f"{block}.ffn_gate_inp.weight" not in plan.file.tensors:
        plan.shape["feed_forward"] = hidden = plan.per_layer("feed_forward_length", layer)
        units = hidden_units(plan, n, f"{block}.ffn_{{}}", hidden, kind)
        plan.add_projection(x, units, f"{block}.ffn_down", scale)
        return
    normed = plan.computed(n)
    add_experts(plan, x, normed, layer, scale, kind)
    if f"{block}.ffn_up_shexp.weight" in plan.file.tensors:
        _add_shared_expert(plan, x, normed, block, scale, kind)
