"""Backward induction over an episode of H steps: Q_{H-1} = r, and Q_t = T Q_{t+1}."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fqi.checks import NON_NEGATIVE
from fqi.dp.arguments import table_shape
from fqi.dp.bounds import OVERFLOW
from fqi.dp.operators import soft_value
from fqi.mdp import MDP

_MAX_ENTRIES = 10**8


@dataclass(frozen=True, eq=False, kw_only=True)
class Schedule:
    """The best values and policy at each step t, when H - t steps are left."""

    q: NDArray[np.float64]  # (H, S, A)
    v: NDArray[np.float64]  # (H, S)
    policy: NDArray[np.float64]  # (H, S, A)


def solve_horizon(mdp: MDP, ent_wt: float = 0.0) -> Schedule:
    """Solve the problem that stops after the MDP's horizon, at the MDP's discount."""
    pairs, ent_wt = table_shape(mdp), NON_NEGATIVE.number("ent_wt", ent_wt)
    if (entries := mdp.horizon * mdp.rewards.size) > _MAX_ENTRIES:
        raise ValueError(
            f"a table for each of {mdp.horizon:,} steps would hold {entries:,} values, and the "
            f"limit is {_MAX_ENTRIES:,}; for the first step alone, use "
            f"fqi.backup(mdp, mdp.rewards, steps=mdp.horizon - 1)"
        )
    q, policy = np.empty((mdp.horizon, *pairs)), np.empty((mdp.horizon, *pairs))
    current = mdp.rewards.copy()
    for t in reversed(range(mdp.horizon)):
        q[t] = current
        mdp._dynamics.policy(current, policy[t], ent_wt=ent_wt)
        mdp._dynamics.iterate(mdp.rewards, current, ent_wt=ent_wt, max_backups=1, stop_below=0)
    if not (np.isfinite(q) == mdp.allowed).all():
        raise ValueError(OVERFLOW)
    return Schedule(q=q, v=soft_value(q, policy, ent_wt), policy=policy)
