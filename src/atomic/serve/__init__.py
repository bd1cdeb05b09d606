"""The HTTP server. `protocol` holds all that an adapter in `protocols/` uses."""

# Modules, so that a command imports only those that it needs.
__all__ = [
    "access",
    "body",
    "confidence",
    "details",
    "disk_cache",
    "failures",
    "models",
    "protocol",
    "protocols",
    "remote",
    "sampling",
    "server",
]
