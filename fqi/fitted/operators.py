"""Operators: what a successor is worth, and from that, an iteration's targets.

An operator takes the Context and Q, and returns V, (S,); or V and an (S, A) bonus. That serves
exact data and samples alike. One with several `estimators` is called for each, with its Q first.
With τ `smooth_target_tau`:

    exact:     Y(s,a) = τ (r + bonus + γ Σ P(s'|s,a) V(s')) + (1 - τ) Q(s,a)
    a sample:  y      = τ (r + bonus + γ V(s'))             + (1 - τ) Q(s,a)
"""

from typing import NamedTuple

import numpy as np

from fqi.checks import FRACTION, POSITIVE, read_only, real_array
from fqi.fitted.parts import BuiltPart
from fqi.fitted.state import Context, State
from fqi.learning.oracle import solve_for_q_star
from fqi.mdp import Table
from fqi.mdp.samples import Numbers


class Target(NamedTuple):
    """One estimator's target. It stays as it is while the network is fitted."""

    table: Table  # Y, after `n_steps` backups
    q: Table  # the estimator's Q at the iteration's start
    v: Numbers  # the operator's values of that Q, (S,)
    bonus: Table


def back_up(state: State, operator: BuiltPart) -> list[Target]:
    """Apply the operator `n_steps` times, for each estimator."""
    mdp, tau = state.plan.mdp, state.settings.smooth_target_tau
    rewards = np.where(mdp.allowed, mdp.rewards, 0)
    tables = state.learner.tables
    for step in range(state.settings.n_steps):
        answers = [_ask(state, operator, tables[i:] + tables[:i]) for i in range(len(tables))]
        if step == 0:
            first_answers = answers
        tables = []
        for v, bonus in answers:
            expected = (state.transitions @ v).reshape(rewards.shape)
            tables.append(read_only(rewards + bonus + mdp.discount * expected))
    estimators = zip(state.learner.tables, tables, first_answers, strict=True)
    return [Target(tau * y + (1 - tau) * q, q, v, bonus) for q, y, (v, bonus) in estimators]


def _ask(state: State, operator: BuiltPart, tables: list[Table]) -> tuple[Numbers, Table]:
    """The operator's V and bonus, checked."""
    answer, mdp = operator(state, *tables), state.plan.mdp
    with operator.naming_errors():
        if answer is None:
            raise ValueError("it returned nothing, instead of a value for each state")
        v, bonus = answer if isinstance(answer, tuple) else (answer, np.zeros(mdp.allowed.shape))
        v = real_array("its values", v, (mdp.num_states,)).copy()
        bonus = np.where(mdp.allowed, real_array("its bonus", bonus, mdp.allowed.shape), 0)
        if (bad := np.flatnonzero(~np.isfinite(v))).size:
            raise ValueError(f"its value of state {bad[0]} is {v[bad[0]]}")
        if (bad := np.flatnonzero(~np.isfinite(bonus))).size:
            raise ValueError(f"its bonus is {bonus.flat[bad[0]]} at {mdp._place(bad[0])}")
    return v, bonus


# The built-in operators


def bellman(ctx: Context, q: Table) -> Numbers:
    """V = α logsumexp(Q / α)."""
    return ctx.value(q)


class Double:
    """V = ⟨π, Q_other - α log π⟩, with π the policy of Q (van Hasselt, 2010)."""

    estimators = 2

    def __call__(self, ctx: Context, q: Table, other: Table) -> Numbers:
        # ⟨π, Q - α log π⟩ is Q's own value, which leaves no log of 0 to take.
        correction: Numbers = np.einsum("sa,sa->s", ctx.policy(q), other - q)
        return ctx.value(q) + correction


class Munchausen:
    """A bonus of `scale` · max(α log π, -`clip`) (Vieillard, Pietquin and Geist, 2020).

    Unclipped, Q - scale · α log π tends to the Q* of temperature (1 - scale) α.
    """

    def __init__(self, scale: float = 0.9, clip: float | str | None = "auto") -> None:
        self._scale = FRACTION.number("scale", scale)
        self._clip: float | None = None  # stands for the run's value_scale
        if clip != "auto":
            self._clip = np.inf if clip is None else POSITIVE.number("clip", clip)
        self._q_star: Table | None = None

    def __call__(self, ctx: Context, q: Table) -> tuple[Numbers, Table]:
        v, clip = ctx.value(q), self._clip or ctx.value_scale
        return v, self._scale * np.clip(q - v[:, None], -clip, 0)  # α log π = Q - V

    def reference(self, ctx: Context) -> Table:
        """What Q would be without error, given its own policy."""
        if self._q_star is None:
            self._q_star = solve_for_q_star(ctx.mdp, (1 - self._scale) * ctx.ent_wt).q
        return self._q_star + self._scale * (ctx.q - ctx.value(ctx.q)[:, None])
