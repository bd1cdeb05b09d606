"""The registry of protocols. Each is a module here, with a `Protocol` named `protocol`."""

PROTOCOLS = [
    "openai",
    "llama_cpp",
    "generate",
    "monitoring",
]
