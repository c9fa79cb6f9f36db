"""What the suite's environments share: successor tables and random features."""

import numpy as np
from numpy.typing import NDArray

from fqi.checks import Interval
from fqi.mdp import MDP, Table


def environment_rng(seed: int) -> np.random.Generator:
    """An environment's own randomness, which no run's seed affects."""
    return np.random.default_rng(Interval(0).integer("seed", seed))


def random_features(num_states: int, size: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """(S, `size`) features, uniform on [-1, 1]."""
    return rng.uniform(-1, 1, (num_states, size))


def deterministic_mdp(
    successor: NDArray[np.integer],
    reward: Table,
    *,
    start: int,
    features: NDArray[np.float64],
    horizon: int,
) -> MDP:
    """The MDP in which action a leads from s to `successor[s, a]`."""
    state, action = np.indices(successor.shape).reshape(2, -1)
    return MDP(
        state,
        action,
        successor.ravel(),
        np.ones(successor.size),
        reward,
        initial=np.arange(len(successor)) == start,
        features=features,
        horizon=horizon,
    )
