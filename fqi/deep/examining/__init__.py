"""Probes and offline tools for saved actors."""
