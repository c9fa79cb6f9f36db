"""Backups, policies, visitations and the adversary: a call to one kernel each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE
from fqi.dp.arguments import checked_policy, finite_table, table_shape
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
