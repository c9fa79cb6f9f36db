"""The built-in agents. They go through the same door as a plugin."""
