"""Backups, policies, visitations and the adversary: a call to one kernel each.

Backward induction over an episode of H steps: Q_{H-1} = r, and Q_t = T Q_{t+1}.

Checks of the tables that users pass in, since the kernels trust what they are given.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, real_array
from fqi.dp.bounds import OVERFLOW
from fqi.mdp import MDP, Table

ADVERSARY_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False, kw_only=True)
class Adversary:
    """The Q-values of an adversary that is paid the learner's error, and its visitation."""

    weights: Table
    q: Table


def backup(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0, steps: int = 1) -> Table:
    """Apply the Bellman operator T to an (S, A) table `steps` times."""
    result = finite_table(mdp, "q", q).copy()
    ent_wt, steps = NON_NEGATIVE.number("ent_wt", ent_wt), COUNT.integer("steps", steps)
    mdp._dynamics.iterate(mdp.rewards, result, ent_wt=ent_wt, max_backups=steps, stop_below=0)
    return result


def soft_policy(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0) -> Table:
    """softmax(Q / α), (S, A). At α = 0, actions within 1e-12·|max| of the max share equally."""
    q = finite_table(mdp, "q", q)
    policy = np.empty_like(q)
    mdp._dynamics.policy(q, policy, ent_wt=NON_NEGATIVE.number("ent_wt", ent_wt))
    return policy


def soft_value(q: Table, policy: Table, ent_wt: float) -> Table:
    """V over the last axis, from a Q with -inf at forbidden pairs and its soft policy."""
    # V = max Q - α log max π, by taking logs of the softmax at the best action.
    v: Table = q.max(axis=-1) - ent_wt * np.log(policy.max(axis=-1))
    return v


def uniform_policy(mdp: MDP) -> Table:
    """Equal shares for each state's allowed actions."""
    return soft_policy(mdp, np.zeros(table_shape(mdp)))


def visitation(mdp: MDP, policy: ArrayLike, discount: float = 1.0) -> Table:
    """The share of an episode's H steps spent on each pair, (S, A).

    It sums to 1 unless episodes end early. Step t counts `discount`^t, scaled to sum to 1.
    """
    policy = checked_policy(mdp, policy)
    result = np.empty_like(policy)
    mdp._dynamics.visitation(policy, result, discount=FRACTION.number("discount", discount))
    return result


def expected_return(mdp: MDP, policy: ArrayLike) -> float:
    """H·⟨d, r⟩: the exact expected sum of H rewards, undiscounted and without entropy bonus."""
    earned = visitation(mdp, policy) * np.where(mdp.allowed, mdp.rewards, 0)
    return mdp.horizon * float(earned.sum())


def solve_adversary(
    mdp: MDP,
    error: ArrayLike,
    ent_wt: float = 0.0,
    q_init: ArrayLike | None = None,
    *,
    visitation_discount: float = 1.0,
    tol: float = ADVERSARY_TOLERANCE,
) -> Adversary:
    """Find the policy that meets the most error, and its visitation (Fu et al., 2019).

    With `error`, (S, A), as the reward, this takes up to H backups from `q_init` (zeros), and
    stops early once Q changes by less than `tol`.
    """
    error = finite_table(mdp, "error", error)
    q = np.zeros_like(error) if q_init is None else finite_table(mdp, "q_init", q_init).copy()
    weights = np.empty_like(q)
    mdp._dynamics.adversary(
        error,
        q,
        weights,
        ent_wt=NON_NEGATIVE.number("ent_wt", ent_wt),
        stop_below=NON_NEGATIVE.number("tol", tol),
        visitation_discount=FRACTION.number("visitation_discount", visitation_discount),
    )
    return Adversary(weights=weights, q=q)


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
