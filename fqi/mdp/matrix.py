"""An MDP's transitions as a SciPy matrix."""

from typing import Any

from fqi.mdp.record import MDP


def transition_matrix(mdp: MDP) -> Any:
    """Sparse (S * A, S). Row s * A + a lacks of 1 the probability that (s, a) ends the episode."""
    from scipy import sparse

    rows, shape = mdp._transitions, (mdp.rewards.size, mdp.num_states)
    return sparse.csr_array((rows.prob, rows.successor, rows.row_start), shape=shape)
