"""The compiled kernels, and the choice among their instruction sets."""

import os
from typing import NamedTuple

from atomic._kernels import native
from atomic.errors import InputError


class InstructionSet(NamedTuple):
    name: str
    table: int


def available() -> list[InstructionSet]:
    """The instruction sets that run on this CPU, best first."""
    found: dict[str, InstructionSet] = {}
    for table, (name, runs_here) in enumerate(native.tables()):
        if runs_here:
            found.setdefault(name, InstructionSet(name, table))
    return list(found.values())


def choose() -> InstructionSet:
    """The one that ATOMIC_ISA names, or else the best."""
    choices = available()
    wanted = os.environ.get("ATOMIC_ISA", "").strip()
    for choice in choices:
        if wanted.lower() in ("", choice.name):
            return choice
    names = ", ".join(choice.name for choice in choices)
    raise InputError(f"ATOMIC_ISA={wanted} does not run on this CPU; unset it, or use: {names}")
