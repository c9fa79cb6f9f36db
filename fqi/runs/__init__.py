"""The harness for runs of every kind."""
