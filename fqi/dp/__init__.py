"""Exact dynamic programming, in float64. With γ the discount, α `ent_wt` and H the horizon:

    V(s)    = α log Σ_a exp(Q(s,a) / α), or max_a Q(s,a) at α = 0
    TQ(s,a) = r(s,a) + γ Σ_s' P(s'|s,a) V(s')
    π(a|s)  = softmax(Q(s,·) / α)
    d(s,a)  = (1/H) Σ_{t<H} Pr(s_t = s, a_t = a)

Only allowed actions count. What a given Q holds at a forbidden pair is ignored, and a returned
Q holds -inf there.

operators.py has what takes a fixed number of steps, and solver.py has `solve`. The other files
serve that: bounds.py says when it is done, and direct.py takes over where sweeps are too slow, with
the MDP in the form of choices.py and the linear solves of chains.py.
"""

from fqi.dp.operators import (
    Adversary,
    Schedule,
    backup,
    expected_return,
    soft_policy,
    solve_adversary,
    solve_horizon,
    uniform_policy,
    visitation,
)
from fqi.dp.solver import NotConvergedError, Solution, evaluate_policy, solve

__all__ = [
    "Adversary",
    "NotConvergedError",
    "Schedule",
    "Solution",
    "backup",
    "evaluate_policy",
    "expected_return",
    "soft_policy",
    "solve",
    "solve_adversary",
    "solve_horizon",
    "uniform_policy",
    "visitation",
]
