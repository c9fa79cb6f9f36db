"""Operators: what a successor is worth. The target is Y = r + bonus + γ V(s').

An operator takes the Context and Q, and returns V, (S,); or V and an (S, A) bonus. That serves
exact data and samples alike. One with several `estimators` is called for each, with its Q first.
"""

import numpy as np

from fqi.checks import FRACTION, POSITIVE
from fqi.fitted.context import Context
from fqi.learning.oracle import solve_for_q_star
from fqi.mdp import Table
from fqi.mdp.samples import Numbers


def bellman(ctx: Context, q: Table) -> Numbers:
    """V = α logsumexp(Q / α)."""
    return ctx.value(q)


class Double:
    """V = ⟨π, Q_other - α log π⟩, with π the policy of Q (van Hasselt, 2010)."""

    estimators = 2

    def __call__(self, ctx: Context, q: Table, other: Table) -> Numbers:
        # ⟨π, Q - α log π⟩ is Q's own value, which leaves no log of 0 to take.
        return ctx.value(q) + np.einsum("sa,sa->s", ctx.policy(q), other - q)  # type: ignore[no-any-return]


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
