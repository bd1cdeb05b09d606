"""Files: GGUF, text, safe writing, and the names of models on the hub and in Ollama's store."""
