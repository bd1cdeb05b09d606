"""Speed and quality. Only `lm_eval` is public; the rest is behind `atomic bench` and `eval`."""

__all__: list[str] = []
