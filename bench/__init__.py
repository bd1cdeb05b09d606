"""Speed and quality. Internal: the public interface is `atomic bench` and `atomic eval`."""

__all__: list[str] = []
