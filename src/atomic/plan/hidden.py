"""Hidden states that leave or enter a plan, for draft heads. See `Feed.hidden` and `Feed.given`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from atomic._kernels import native
from atomic.plan import steps
from atomic.plan.arena import round_up
from atomic.plan.kv import KVOptions
from atomic.plan.plan import Normed, Plan
from atomic.plan.steps import NO_BUFFER, Buffer
from atomic.store.gguf import GGUF


def plan_beside(model: Plan, file: GGUF, kv: KVOptions, must_pack: bool = False) -> Plan:
    """Starts a plan in the model's arena, where it can use the model's packed matrices."""
    plan = Plan(file, must_pack or bool(model.arena.packed), kv)
    plan.arena.host = model.arena
    return plan


def embedding_of(model: Plan, plan: Plan) -> Buffer:
    """Looks tokens up in the table of the model that `plan` is beside."""
    plan.add(step := next(step for step in model.steps if isinstance(step, steps.Embed)))
    return step.out


def given(plan: Plan, width: int) -> Buffer:
    """The floats that the caller gives with each token."""
    plan.add(steps.Given(out=(out := plan.buffer("given", width))))
    return out


def _reveals(plan: Plan, sources: Sequence[Buffer]) -> list[steps.Reveal]:
    *columns, plan.hidden_width = accumulate((source.width for source in sources), initial=0)
    return [
        steps.Reveal(source=source, column=column, pitch=plan.hidden_width)
        for source, column in zip(sources, columns, strict=True)
    ]


def reveal(plan: Plan, *sources: Buffer) -> None:
    """Gives the caller these buffers, side by side."""
    plan.steps += _reveals(plan, sources)


def reveal_with_scores(model: Plan, plan: Plan, state: Buffer, shortlist: int) -> None:
    """Ends a plan of which one row is left, with the output matrix of the model that it is beside.

    It reveals `state` and the logits of the first `shortlist` tokens. The rest cost only if wanted.
    """
    output = model.steps[-1]
    assert isinstance(output, steps.Matmul)
    (operand,), (product,) = output.operands, output.products
    floats = state if operand.floats.offset else NO_BUFFER
    output = replace(output, operands=(replace(operand, source=state, floats=floats, norm=0),))
    scores = Buffer(plan.arena.workspace("scores", 4 * round_up(shortlist)), shortlist, 0)
    weights = replace(product.weights, rows=shortlist)
    short = replace(product, weights=weights, out=scores, result=native.STORE)
    plan.add(replace(output, products=(short,)))
    reveal(plan, state, scores)
    plan.steps += steps.Narrow(buffers=(state,), last=True), output


def reveal_layers(plan: Plan, depths: Sequence[int]) -> None:
    """Has a finished plan reveal its residual stream after so many layers, side by side.

    Each goes through the steps between the last layer and the output matrix. So the last is what
    that matrix reads, and all are in one basis, whether or not the file is rotated.
    """
    (end, x), count = plan.before_logits, len(plan.steps)
    source = x.source if isinstance(x, Normed) else x
    state = plan.computed(x) if isinstance(x, Normed) else x
    norm, plan.steps = plan.steps[count:], plan.steps[:count]
    lens = plan.steps[plan.layer_starts[-1] : end]
    added: dict[int, list[steps.Step]] = {end: []}
    for depth, step in zip(depths, _reveals(plan, [state] * len(depths)), strict=True):
        if depth == len(plan.layer_starts) - 1:
            added[end] += [*norm, step]
        else:
            added.setdefault(plan.layer_starts[depth], []).extend([*lens, *norm, step])
    added[end].append(steps.Narrow(buffers=(source,), last=True))
    for index in sorted(added, reverse=True):
        plan.steps[index:index] = added[index]
