"""The architectures, a file each. Internal: nothing here is part of the public interface."""

__all__: list[str] = []
