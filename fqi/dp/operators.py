"""Backups, policies, visitations, the adversary and backward induction, in fqi.dp's notation.

Each checks its arguments, since the kernels trust what they are given, and then calls a kernel.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, first_true, real_array
from fqi.dp.bounds import OVERFLOW
from fqi.mdp import MDP, Table

ADVERSARY_TOLERANCE = 1e-5

_MAX_ENTRIES = 10**8  # of a Schedule's table


def backup(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0, steps: int = 1) -> Table:
    """Apply the Bellman operator: TQ(s,a) = r(s,a) + γ Σ_s' P(s'|s,a) V(s').

    Args:
        mdp: The MDP.
        q: An (S, A) table. Its entries at forbidden pairs are ignored.
        ent_wt: α in V(s) = α log Σ_a exp(Q(s,a) / α). At 0, V(s) is max_a Q(s,a).
        steps: How many times to apply T.

    Returns:
        A new (S, A) table, with -inf at forbidden pairs.

    Example:
        >>> loop = fqi.MDP([0], [0], [0], [1], reward=[[1]], discount=0.5)
        >>> fqi.backup(loop, [[0]], steps=3)
        array([[1.75]])
    """
    result = finite_table(mdp, "q", q).copy()
    ent_wt = NON_NEGATIVE.number("ent_wt", ent_wt)
    steps = COUNT.integer("steps", steps)
    mdp._dynamics.iterate(mdp.rewards, result, ent_wt=ent_wt, max_backups=steps, stop_below=0)
    return result


def soft_policy(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0) -> Table:
    """Find the policy of a Q-table: π(a|s) = softmax(Q(s,·) / α), over the allowed actions.

    Args:
        mdp: The MDP.
        q: An (S, A) table.
        ent_wt: α. At 0 the policy is greedy, and the actions within 1e-12·|max| of a state's max
            share equally.

    Returns:
        Each action's probability in each state, (S, A).
    """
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
    """Find the share of an episode's H steps that a policy spends on each pair.

    Args:
        mdp: The MDP, whose horizon is H.
        policy: Each action's probability in each state, (S, A).
        discount: Step t counts `discount`^t, with these weights scaled to sum to 1.

    Returns:
        d(s,a), (S, A). It sums to 1 unless episodes end early.
    """
    policy = checked_policy(mdp, policy)
    result = np.empty_like(policy)
    mdp._dynamics.visitation(policy, result, discount=FRACTION.number("discount", discount))
    return result


def expected_return(mdp: MDP, policy: ArrayLike) -> float:
    """Find a policy's exact expected return, H·⟨d, r⟩, where d is its visitation.

    Args:
        mdp: The MDP, whose horizon is H.
        policy: Each action's probability in each state, (S, A).

    Returns:
        The expected sum of an episode's rewards, undiscounted and without entropy bonus.
    """
    earned = visitation(mdp, policy) * np.where(mdp.allowed, mdp.rewards, 0)
    return mdp.horizon * float(earned.sum())


@dataclass(frozen=True, eq=False, kw_only=True)
class Adversary:
    """What `solve_adversary` found.

    Attributes:
        weights: The visitation of the adversary's policy, (S, A).
        q: Its Q-values, with the learner's error as the reward, (S, A).
    """

    weights: Table
    q: Table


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

    This is Q-iteration with the error as the reward, for at most the MDP's horizon of backups.

    Args:
        mdp: The MDP. Its rewards are not used.
        error: The reward of the adversary, (S, A).
        ent_wt: The entropy weight α of its backups and its policy.
        q_init: The Q-values to start from, such as those of the last call. The default is zeros.
        visitation_discount: The `discount` of `fqi.visitation`.
        tol: The backups stop early once Q changes by less than this.

    Returns:
        The adversary's visitation, as `weights`, and its `q`.

    Example:
        >>> two_loops = fqi.MDP([0, 0], [0, 1], [0, 0], [1, 1], reward=[[0, 0]])
        >>> fqi.solve_adversary(two_loops, error=[[0.1, 0.9]]).weights.round(3)
        array([[0., 1.]])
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Schedule:
    """What `solve_horizon` found: the best values and policy at step t, with H - t steps left.

    Attributes:
        q: The Q-values, (H, S, A).
        v: The state values, (H, S).
        policy: Each action's probability, (H, S, A).
    """

    q: NDArray[np.float64]
    v: NDArray[np.float64]
    policy: NDArray[np.float64]


def solve_horizon(mdp: MDP, ent_wt: float = 0.0) -> Schedule:
    """Solve the problem that stops after H steps, by backward induction.

    Q_{H-1} = r, and Q_t = T Q_{t+1}.

    Args:
        mdp: The MDP, whose horizon and discount are used.
        ent_wt: The entropy weight α.

    Returns:
        The best values and policy for each step.
    """
    shape = table_shape(mdp)
    ent_wt = NON_NEGATIVE.number("ent_wt", ent_wt)
    if (entries := mdp.horizon * mdp.rewards.size) > _MAX_ENTRIES:
        raise ValueError(
            f"a table for each of {mdp.horizon:,} steps would hold {entries:,} values, and the "
            f"limit is {_MAX_ENTRIES:,}; for the first step alone, use "
            f"fqi.backup(mdp, mdp.rewards, steps=mdp.horizon - 1)"
        )
    q = np.empty((mdp.horizon, *shape))
    policy = np.empty_like(q)
    current = mdp.rewards.copy()
    for t in reversed(range(mdp.horizon)):
        q[t] = current
        mdp._dynamics.policy(current, policy[t], ent_wt=ent_wt)
        mdp._dynamics.iterate(mdp.rewards, current, ent_wt=ent_wt, max_backups=1, stop_below=0)
    if not (np.isfinite(q) == mdp.allowed).all():
        raise ValueError(OVERFLOW)
    return Schedule(q=q, v=soft_value(q, policy, ent_wt), policy=policy)


def table_shape(mdp: MDP) -> tuple[int, int]:
    """(S, A), having checked that `mdp` is an MDP."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; see fqi.load_mdp")
    return mdp.num_states, mdp.num_actions


def finite_table(mdp: MDP, name: str, values: ArrayLike) -> Table:
    """`values` as a table that is finite at every allowed pair."""
    table = real_array(name, values, table_shape(mdp))
    finite = np.isfinite(table)
    if not finite.all() and (bad := first_true(mdp.allowed & ~finite)) is not None:
        raise ValueError(f"{name} is {table.flat[bad]} at {mdp._place(bad)}")
    return table


def checked_policy(mdp: MDP, values: ArrayLike) -> Table:
    """`values` as a distribution over each state's allowed actions."""
    policy = finite_table(mdp, "policy", values)
    if (bad := first_true((policy < 0) | ((policy != 0) & ~mdp.allowed))) is not None:
        why = "a negative probability" if mdp.allowed.flat[bad] else "the action is forbidden"
        raise ValueError(f"policy is {policy.flat[bad]} at {mdp._place(bad)}: {why}")
    sums = np.einsum("sa->s", policy)
    if (bad := first_true(np.abs(sums - 1) > 1e-6)) is not None:
        raise ValueError(f"policy sums to {sums[bad]:.8g} in state {bad}, not to 1")
    return policy
