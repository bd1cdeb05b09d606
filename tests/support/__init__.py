"""What the tests build: tiny models, checkpoints, and rigs around single kernels."""
