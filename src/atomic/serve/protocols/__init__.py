"""The registry of protocols. Each is a module here, with a `Protocol` named `protocol`."""

PROTOCOLS = [
    "openai",
    "responses",
    "anthropic",
    "ollama",
    "embeddings",
    "llama_cpp",
    "generate",
    "monitoring",
]
