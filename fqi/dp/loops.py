"""At γ = 1, Bellman's equation has many solutions, and value iteration may settle on a false one.

Suppose that a gain must be paid back later, and that a free loop can put it off. Then every finite
horizon takes the gain at its last step, and the loop keeps that value for ever.
"""

import numpy as np

from fqi.mdp import MDP, Table
from fqi.mdp.matrix import transition_matrix


def promises_too_much(mdp: MDP, q: Table, margin: float) -> bool:
    """Whether the actions within `margin` of the best circle for ever among positive values."""
    from scipy.sparse import csgraph, csr_array

    rewards = mdp.rewards[mdp.allowed]
    if rewards.min() >= 0 or rewards.max() <= 0:  # then the iteration is monotone, and right
        return False
    v = q.max(axis=1)
    pairs = np.flatnonzero(q >= v[:, None] - margin)
    moves = transition_matrix(mdp)[pairs].tocoo()
    state, successor = pairs[moves.row] // mdp.num_actions, moves.col
    graph = csr_array((moves.data, (state, successor)), shape=(len(v), len(v)))
    count, component = csgraph.connected_components(graph, connection="strong")
    honest = np.zeros(count, dtype=bool)
    honest[component[state[component[state] != component[successor]]]] = True  # it can be left
    honest[component[pairs[mdp._transitions.end_prob[pairs] > 0] // mdp.num_actions]] = True
    honest[component[v <= margin]] = True
    return not honest.all()
