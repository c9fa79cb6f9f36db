"""Exact dynamic programming, in float64. With γ the discount, α `ent_wt` and H the horizon:

    V(s)    = α log Σ_a exp(Q(s,a) / α), or max_a Q(s,a) at α = 0
    TQ(s,a) = r(s,a) + γ Σ_s' P(s'|s,a) V(s')
    π(a|s)  = softmax(Q(s,·) / α)
    d(s,a)  = (1/H) Σ_{t<H} Pr(s_t = s, a_t = a)

Only allowed actions count. What a given Q holds at a forbidden pair is ignored, and a returned
Q holds -inf there.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, real_array
from fqi.mdp import MDP, Table

_ADVERSARY_TOLERANCE = 1e-5
_BACKUPS_PER_CHECK = 100


@dataclass(frozen=True)
class Solution:
    """What `solve` found. `error_bound` bounds max|q - Q*|."""

    q: Table
    v: NDArray[np.float64]
    policy: Table
    iterations: int
    converged: bool
    error_bound: float


@dataclass(frozen=True)
class Adversary:
    """The Q-values of an adversary that is paid the learner's error, and its visitation."""

    weights: Table
    q: Table


def backup(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0, steps: int = 1) -> Table:
    """Apply the Bellman operator T to an (S, A) table `steps` times."""
    result = _finite_table(mdp, "q", q).copy()
    ent_wt, steps = NON_NEGATIVE.number("ent_wt", ent_wt), COUNT.integer("steps", steps)
    mdp._dynamics.iterate(mdp.rewards, result, ent_wt=ent_wt, max_backups=steps, stop_below=0)
    return result


def solve(
    mdp: MDP, ent_wt: float = 0.0, tol: float = 1e-8, max_iterations: int = 100_000
) -> Solution:
    """Find Q* by value iteration.

    If the last backup changed Q by δ and rounded it by ε, then max|Q - Q*| ≤ (γδ + ε) / (1 - γ),
    and `converged` says that this is at most `tol`. At γ = 1 there is no such bound:
    `error_bound` is inf, and `converged` says that δ ≤ `tol`.
    """
    ent_wt, tol = NON_NEGATIVE.number("ent_wt", ent_wt), POSITIVE.number("tol", tol)
    max_iterations = COUNT.integer("max_iterations", max_iterations)
    q = np.zeros(_shape(mdp))
    discounted = mdp.discount < 1
    allowance = tol * (1 - mdp.discount) if discounted else tol
    longest_sum = int(np.diff(mdp._transitions.row_start).max())
    iterations, done = 0, False
    while not done:
        backups, change = mdp._dynamics.iterate(
            mdp.rewards,
            q,
            ent_wt=ent_wt,
            max_backups=min(_BACKUPS_PER_CHECK, max_iterations - iterations),
            stop_below=allowance / 2 / mdp.discount if mdp.discount else math.inf,
        )
        iterations += backups
        scale = float(np.abs(q[mdp.allowed]).max()) + ent_wt * math.log(mdp.num_actions)
        if not math.isfinite(scale):
            raise ValueError("the values overflow float64; scale the rewards and ent_wt down")
        rounding = (1 + math.sqrt(longest_sum) / 2) * math.ulp(1) * scale
        bound = (mdp.discount * change + rounding) / (1 - mdp.discount) if discounted else math.inf
        converged = (bound if discounted else change) <= tol
        tol_out_of_reach = rounding >= max(change, allowance)
        done = converged or tol_out_of_reach or iterations == max_iterations
    policy = soft_policy(mdp, q, ent_wt)
    # V = max Q - α log max π, by taking logs of the softmax at the best action.
    v = q.max(axis=1) - ent_wt * np.log(policy.max(axis=1))
    return Solution(q, v, policy, iterations, converged, bound)


def soft_policy(mdp: MDP, q: ArrayLike, ent_wt: float = 0.0) -> Table:
    """softmax(Q / α), (S, A). At α = 0, actions within 1e-12·|max| of the max share equally."""
    q = _finite_table(mdp, "q", q)
    policy = np.empty_like(q)
    mdp._dynamics.policy(q, policy, ent_wt=NON_NEGATIVE.number("ent_wt", ent_wt))
    return policy


def uniform_policy(mdp: MDP) -> Table:
    """Equal shares for each state's allowed actions."""
    return soft_policy(mdp, np.zeros(_shape(mdp)))


def visitation(mdp: MDP, policy: ArrayLike, discount: float = 1.0) -> Table:
    """The share of an episode's H steps spent on each pair, (S, A).

    It sums to 1 unless episodes end early. Step t counts `discount`^t, scaled to sum to 1.
    """
    policy = _checked_policy(mdp, policy)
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
) -> Adversary:
    """Find the policy that meets the most error, and its visitation (Fu et al., 2019).

    With `error`, (S, A), as the reward, this takes up to H backups from `q_init` (zeros), and
    stops early once Q changes by less than 1e-5.
    """
    error = _finite_table(mdp, "error", error)
    q = np.zeros_like(error) if q_init is None else _finite_table(mdp, "q_init", q_init).copy()
    weights = np.empty_like(q)
    mdp._dynamics.adversary(
        error,
        q,
        weights,
        ent_wt=NON_NEGATIVE.number("ent_wt", ent_wt),
        stop_below=_ADVERSARY_TOLERANCE,
        visitation_discount=FRACTION.number("visitation_discount", visitation_discount),
    )
    return Adversary(weights, q)


def _shape(mdp: MDP) -> tuple[int, int]:
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, not {type(mdp).__name__}; see fqi.load_mdp")
    return mdp.num_states, mdp.num_actions


def _finite_table(mdp: MDP, name: str, values: ArrayLike) -> Table:
    table = real_array(name, values, _shape(mdp))
    finite = np.isfinite(table)
    if not finite.all() and (bad := np.flatnonzero(mdp.allowed & ~finite)).size:
        raise ValueError(f"{name} is {table.flat[bad[0]]} at {mdp._place(bad[0])}")
    return table


def _checked_policy(mdp: MDP, values: ArrayLike) -> Table:
    policy = _finite_table(mdp, "policy", values)
    if (bad := np.flatnonzero((policy < 0) | ((policy != 0) & ~mdp.allowed))).size:
        why = "a negative probability" if mdp.allowed.flat[bad[0]] else "the action is forbidden"
        raise ValueError(f"policy is {policy.flat[bad[0]]} at {mdp._place(bad[0])}: {why}")
    sums = np.einsum("sa->s", policy)
    if (bad := np.flatnonzero(np.abs(sums - 1) > 1e-6)).size:
        raise ValueError(f"policy sums to {sums[bad[0]]:.8g} in state {bad[0]}, not to 1")
    return policy
