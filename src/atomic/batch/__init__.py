"""Batch jobs, local and on Ray."""

# Modules, so that a command imports only those that it needs.
__all__ = ["job", "output", "ray_cluster", "ray_job", "rows", "vectors"]
