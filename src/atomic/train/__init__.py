"""Training on a CPU. Needs the `train` extra; nothing that runs a model imports it."""

# Modules, so that a command imports only those that it needs.
__all__ = [
    "drafter",
    "machine",
    "mqar",
    "parameters",
    "records",
    "run",
    "settings",
    "sources",
    "tasks",
    "trainer",
    "transformer",
]
