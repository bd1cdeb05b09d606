"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from atomic.generation.generation import Generation

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"atomic_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"atomic_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests; 499 if the client left", "route", "status")
        self.escalations = counter("escalations", "Requests for the larger model", "reason")
        self.running = Gauge("atomic_replies_running", "Replies in slots", registry=registry)
        self.waiting = Gauge("atomic_replies_waiting", "Replies in the queue", registry=registry)
        self._read = counter("prompt_tokens", "Prompt tokens read, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens taken from the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of replies")
        self._prompt_time = histogram("prompt_seconds", "From getting a slot to the first token")
        self._reply_time = histogram("reply_seconds", "From the first token to the last")

    def count(self, generation: Generation) -> None:
        """Once it has ended, or been cancelled."""
        figures = generation.statistics
        self._read.inc(figures.read_tokens)
        self._cached.inc(figures.reused_tokens)
        self._generated.inc(figures.tokens)
        if figures.tokens:
            self._prompt_time.observe(figures.first_token_seconds)
            self._reply_time.observe(figures.seconds)
