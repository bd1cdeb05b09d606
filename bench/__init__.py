"""Speed and quality. Only `lm_eval` is public; the rest is behind `atomic bench` and `eval`."""

# Modules, so that a command imports only those that it needs.
__all__ = [
    "answers",
    "comparison",
    "lm_eval",
    "peers",
    "perplexity",
    "plot",
    "reasoning",
    "recall",
    "workload",
]
