"""The probes: measurements of what a deep agent has learned, and of how it learns."""
