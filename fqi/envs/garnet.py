"""Garnets: random MDPs of a chosen size and branching (Archibald, McKinnon and Thomas, 1995)."""

import numpy as np
from numpy.typing import NDArray

from fqi.checks import COUNT, Interval
from fqi.envs.building import environment_rng
from fqi.mdp import MDP

_MAX_BRANCHING, _MAX_TRANSITIONS = 100, 5 * 10**7


def garnet(*, states: int = 100, actions: int = 5, branching: int = 5, seed: int = 0) -> MDP:
    """Each pair leads to `branching` distinct states, with probabilities uniform on the simplex.

    Rewards are uniform on [0, 1], episodes start anywhere, and states are one-hot.
    """
    states, actions = COUNT.integer("states", states), COUNT.integer("actions", actions)
    branching = Interval(1, min(states, _MAX_BRANCHING)).integer("branching", branching)
    pairs = states * actions
    if (count := pairs * branching) > _MAX_TRANSITIONS:
        raise ValueError(f"that makes {count:,} transitions, and the limit is {_MAX_TRANSITIONS:,}")
    rng = environment_rng(seed)
    state, action = (
        np.indices((states, actions), dtype=np.int32).reshape(2, -1).repeat(branching, 1)
    )
    successors = _distinct(rng, states, pairs, branching)
    prob = rng.dirichlet(np.ones(branching), pairs)
    return MDP(state, action, successors.ravel(), prob.ravel(), rng.random((states, actions)))


def _distinct(rng: np.random.Generator, limit: int, rows: int, size: int) -> NDArray[np.int32]:
    """For each row, a uniform subset of `size` numbers below `limit`, by Floyd's algorithm."""
    chosen = np.empty((rows, size), dtype=np.int32)
    for i, top in enumerate(range(limit - size, limit)):
        drawn = rng.integers(top + 1, size=rows, dtype=np.int32)
        chosen[:, i] = np.where((chosen[:, :i] == drawn[:, None]).any(axis=1), top, drawn)
    return chosen
