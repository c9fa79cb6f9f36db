"""Random MDPs, on which no layout helps: every successor is a jump to anywhere."""

import numpy as np

import fqi

ACTIONS, SUCCESSORS = 5, 5


def random_mdp(num_states: int) -> fqi.MDP:
    """Uniform rewards and successors, flat Dirichlet probabilities, and a discount of 0.95."""
    rng = np.random.default_rng(0)
    state, action, _ = np.indices((num_states, ACTIONS, SUCCESSORS), np.int32).reshape(3, -1)
    return fqi.MDP(
        state,
        action,
        rng.integers(num_states, size=state.size, dtype=np.int32),
        rng.dirichlet(np.ones(SUCCESSORS), num_states * ACTIONS).ravel(),
        rng.random((num_states, ACTIONS)),
        discount=0.95,
    )
