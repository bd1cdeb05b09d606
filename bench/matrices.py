"""Which tensors a plan's matrix products read."""

from typing import Any, cast

from atomic.plan.plan import Plan


def products_of(fields: dict[str, object]) -> list[dict[str, Any]]:
    """Those of a step; most kinds have none."""
    step = cast(dict[str, Any], fields)
    return list(step.get("products", ())[: step.get("product_count")])


def tensors_by_step(plan: Plan) -> list[list[str]]:
    arena = plan.arena
    names = {
        arena.packed.get(name) or plan.file.tensors[name].stored().ctypes.data: name
        for name in arena.columns
    }
    return [
        [
            names[offset]
            for product in products_of(fields)
            for offset in (product["gate"]["offset"], product["weights"]["offset"])
            if offset in names  # not a missing gate, nor a tensor's second half
        ]
        for _, fields in plan.steps
    ]


def multiplied_tensors(plan: Plan) -> set[str]:
    """This leaves out the tables that are only looked up."""
    return {name for names in tensors_by_step(plan) for name in names}
