"""Runs a plan: the engine, sequences with their KV cache, and saved sessions."""
