"""The probes: measurements of what the agent in a checkpoint has learned."""
