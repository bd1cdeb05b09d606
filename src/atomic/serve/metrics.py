"""What /metrics tells Prometheus."""

from collections.abc import Callable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from atomic.generation import End, Scheduler
from atomic.serve.models import Models

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, models: Models) -> None:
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
        loads = counter("model_loads", "Times that a request made a model load")
        models.on_end, models.on_load = self._count, loads.inc

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"atomic_{name}", meaning, registry=registry).set_function(read)

        def replies(count: Callable[[Scheduler], int]) -> Callable[[], float]:
            return lambda: sum(count(model.scheduler) for model in models.generating)

        gauge("replies_running", "Replies in slots", replies(Scheduler.running_count))
        gauge("replies_waiting", "Replies in the queue", replies(Scheduler.waiting_count))
        gauge("models_loaded", "Models in memory", lambda: len(models.loaded))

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
