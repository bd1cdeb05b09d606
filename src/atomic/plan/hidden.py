"""Hidden states that leave or enter a plan, for draft heads. See `Feed.hidden` and `Feed.given`."""

from collections.abc import Sequence
from itertools import accumulate

from atomic.plan import steps
from atomic.plan.plan import Normed, Plan
from atomic.plan.steps import Buffer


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
    """Ends a plan that has no logits with these buffers, side by side."""
    plan.steps += _reveals(plan, sources)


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
