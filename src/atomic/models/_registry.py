"""Finds the architecture that a file names."""

from collections.abc import Callable

from atomic._gguf import GGUF
from atomic.models import _atomic, _llama
from atomic.models._plan import Plan

ARCHITECTURES: dict[str, Callable[[GGUF, Plan], None]] = {
    "atomic": _atomic.write_plan,
    "llama": _llama.write_plan,
}


def plan_for(file: GGUF, pack: bool) -> Plan:
    if file.architecture not in ARCHITECTURES:
        raise file.error(
            f"architecture {file.architecture!r} is not supported; "
            f"use a model of one of these: {', '.join(ARCHITECTURES)}"
        )
    if file.count("split.count", 0, least=0) > 1:
        raise file.error("split files are not supported; join them with `llama-gguf-split --merge`")
    plan = Plan(file, pack)
    ARCHITECTURES[file.architecture](file, plan)
    plan.arena.refuse_unused_tensors()
    return plan
