"""Batch jobs, local and on Ray."""
