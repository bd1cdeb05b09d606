"""What /metrics tells Prometheus."""

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from atomic.generation import End
from atomic.model import Model

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, models: list[Model]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"atomic_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"atomic_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests; 499 if the client left", "route", "status")
        self.escalations = counter("escalations", "Requests for the larger model", "reason")
        self._read = counter("prompt_tokens", "Prompt tokens read, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens taken from the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of replies")
        self._prompt_time = histogram("prompt_seconds", "From getting a slot to the first token")
        self._reply_time = histogram("reply_seconds", "From the first token to the last")
        schedulers = [model.scheduler for model in models]
        running = Gauge("atomic_replies_running", "Replies in slots", registry=registry)
        running.set_function(lambda: sum(each.running_count() for each in schedulers))
        waiting = Gauge("atomic_replies_waiting", "Replies in the queue", registry=registry)
        waiting.set_function(lambda: sum(each.waiting_count() for each in schedulers))
        for scheduler in schedulers:
            scheduler.on_end = self._count

    def _count(self, end: End) -> None:
        usage = end.usage
        self._read.inc(usage.cached_tokens + usage.prefilled_tokens)
        self._cached.inc(usage.cached_tokens)
        self._generated.inc(usage.completion_tokens)
        if usage.completion_tokens:
            self._prompt_time.observe(usage.first_token_seconds)
            self._reply_time.observe(usage.decode_seconds)

    def exposition(self) -> tuple[bytes, str]:
        """Returns Prometheus's text, and its media type."""
        text = prometheus_client.generate_latest(self._registry)
        return text, prometheus_client.CONTENT_TYPE_LATEST
