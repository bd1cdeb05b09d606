"""Checkpoints to GGUF. Internal: the public interface is `atomic convert`."""

__all__: list[str] = []
