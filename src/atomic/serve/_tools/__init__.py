"""Tool calls, in the formats of the supported families."""
