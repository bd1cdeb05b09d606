"""Checkpoints to GGUF. Internal: the public interface is `atomic convert`."""

# Modules, so that a command imports only those that it needs.
__all__ = ["conversion", "divergence", "quantize"]
