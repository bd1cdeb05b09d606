"""The HTTP server and the batch runner."""
