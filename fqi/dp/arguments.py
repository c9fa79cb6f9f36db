"""Checks of the tables that users pass in, since the kernels trust what they are given."""

import numpy as np
from numpy.typing import ArrayLike

from fqi.checks import real_array
from fqi.mdp import MDP, Table


def table_shape(mdp: MDP) -> tuple[int, int]:
    """(S, A)."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; see fqi.load_mdp")
    return mdp.num_states, mdp.num_actions


def finite_table(mdp: MDP, name: str, values: ArrayLike) -> Table:
    """`values` as a table that is finite at every allowed pair."""
    table = real_array(name, values, table_shape(mdp))
    finite = np.isfinite(table)
    if not finite.all() and (bad := np.flatnonzero(mdp.allowed & ~finite)).size:
        raise ValueError(f"{name} is {table.flat[bad[0]]} at {mdp._place(bad[0])}")
    return table


def checked_policy(mdp: MDP, values: ArrayLike) -> Table:
    """`values` as a distribution over each state's allowed actions."""
    policy = finite_table(mdp, "policy", values)
    if (bad := np.flatnonzero((policy < 0) | ((policy != 0) & ~mdp.allowed))).size:
        why = "a negative probability" if mdp.allowed.flat[bad[0]] else "the action is forbidden"
        raise ValueError(f"policy is {policy.flat[bad[0]]} at {mdp._place(bad[0])}: {why}")
    sums = np.einsum("sa->s", policy)
    if (bad := np.flatnonzero(np.abs(sums - 1) > 1e-6)).size:
        raise ValueError(f"policy sums to {sums[bad[0]]:.8g} in state {bad[0]}, not to 1")
    return policy
