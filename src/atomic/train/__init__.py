"""Training on a CPU. Needs the `train` extra; nothing that runs a model imports it."""
