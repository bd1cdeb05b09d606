"""One-off benchmarks. They are not installed."""
