"""Files: GGUF, text, safe writing, and the names of models on the hub and in Ollama's store."""

# Modules, so that a command imports only those that it needs.
__all__ = [
    "catalog",
    "disk",
    "downloads",
    "drafters",
    "files",
    "gguf",
    "hub",
    "jsonl",
    "limits",
    "names",
    "ollama",
]
