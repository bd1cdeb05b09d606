"""The steps that carry a state of fixed size from token to token."""

from collections.abc import Sequence

import numpy as np

from atomic._kernels import native
from atomic.plan import steps
from atomic.plan.arena import round_up
from atomic.plan.plan import Plan
from atomic.plan.steps import NO_BUFFER, Buffer


def glra(plan: Plan, inputs: Sequence[Buffer], heads: int, norm: str, epsilon: float) -> Buffer:
    """The recurrence of loops/glra.h. `inputs` are q, k, v, decay and gate."""
    q, k, v, decay, gate = inputs
    head_dim = plan.head_dim(q, heads)
    head_floats = head_dim * round_up(head_dim, 16)
    plan.token_work += 3 * heads * head_floats
    out = plan.buffer("glra", q.width)
    plan.add(
        steps.GLRA(
            q=q,
            k=k,
            v=v,
            decay=decay,
            gate=gate,
            out=out,
            norm=plan.vector(f"{norm}.weight", head_dim).offset,
            state=plan.state(heads * head_floats),
            head_floats=head_floats,
            heads=heads,
            head_dim=head_dim,
            epsilon=epsilon,
        )
    )
    return out


def recur(
    plan: Plan,
    rule: str,
    qkv: Sequence[Buffer],
    heads: int,
    key_heads: int,
    decay: Buffer,
    strength: Buffer = NO_BUFFER,
    probe: Buffer = NO_BUFFER,
    erase: Buffer = NO_BUFFER,
) -> Buffer:
    """By one of the rules of `state_rule_t` in kernels.h."""
    q, k, v = qkv
    keys = plan.head_dim(k, key_heads)
    plan.require(not (heads % key_heads or v.width % heads or keys % 2), "recurrent heads")
    cells = heads * keys * round_up(v.width // heads)
    plan.token_work += 12 * cells  # a few float operations, each worth several integer ones
    plan.shape |= {"recurrent_heads": heads, "state_size": keys}
    out = plan.buffer("recurrence", v.width)
    plan.add(
        steps.Recurrence(
            q=q,
            k=k,
            v=v,
            decay=decay,
            strength=strength,
            probe=probe,
            erase=erase,
            out=out,
            state=plan.state(cells),
            rule=native.STATE_RULES[rule],
            heads=heads,
            key_heads=key_heads,
        )
    )
    return out


def convolve(plan: Plan, x: Buffer, name: str, taps: int, activation: str = "identity") -> Buffer:
    """Causal and depthwise, with a bias if the file has one."""
    width, bias = x.width, f"{name}.bias"
    stored = plan.arena.values(f"{name}.weight", width, taps)
    weights = np.zeros((taps, round_up(width)), np.float32)
    weights[:, :width] = stored.T
    out = plan.buffer(name, width)
    plan.add(
        steps.Convolution(
            source=x,
            out=out,
            weights=plan.constant(weights).offset,
            bias=plan.vector(bias, width).offset if bias in plan.file.tensors else 0,
            state=plan.state((taps - 1) * round_up(width)),
            taps=taps,
            activation=native.ACTIVATIONS[activation],
        )
    )
    return out
