"""A run's independent generators: what one part draws never moves another."""

import numpy as np

# A stream's place here seeds it, so new ones go at the end.
_STREAMS = (
    "network",
    "data",
    "wscheme",
    "best_fit",
    "minibatches",
    "operator",
    "loss",
    "stop",
    "diagnostic",
)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """The generator for one purpose, from the run's seed."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_STREAMS.index(purpose),)))
