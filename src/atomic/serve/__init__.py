"""The HTTP server. `protocol` holds all that an adapter in `protocols/` uses."""
