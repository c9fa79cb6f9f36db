"""Deterministic graphs with one payment of 10, after which the agent rests in the last state."""

import numpy as np

from fqi.envs.building import deterministic_mdp, environment_rng, random_features
from fqi.mdp import MDP


def cliffwalk(*, seed: int = 0) -> MDP:
    """A chain of 25 states. Action 1 advances, and action 0 falls back to the start."""
    sink = 25
    successor = np.stack([np.zeros(sink + 1, dtype=int), np.arange(1, sink + 2)], axis=1)
    successor[sink] = sink
    reward = np.zeros(successor.shape)
    reward[sink - 1, 1] = 10
    features = random_features(sink + 1, 16, environment_rng(seed))
    return deterministic_mdp(successor, reward, start=0, features=features, horizon=50)


def sparse_graph(*, seed: int = 0) -> MDP:
    """500 states. Action 0 stays, and two others each lead to one random state.

    The goal is drawn from the states in which a payment can be collected within the horizon.
    """
    sink, horizon = 500, 10
    rng = environment_rng(seed)
    successor = rng.integers(sink, size=(sink + 1, 3))
    successor[:, 0] = np.arange(sink + 1)
    successor[0, 1:] = rng.integers(1, sink, size=2)  # the start must lead somewhere
    within_reach = np.array([0])
    for _ in range(horizon - 1):
        within_reach = np.unique(successor[within_reach])
    goal = rng.choice(within_reach[1:])
    successor[[goal, sink]] = sink
    reward = np.zeros(successor.shape)
    reward[goal] = 10
    features = random_features(sink + 1, 4, rng)
    return deterministic_mdp(successor, reward, start=0, features=features, horizon=horizon)
