"""From an operator's answers to one iteration's targets. With τ `smooth_target_tau`:

exact:     Y(s,a) = τ (r + bonus + γ Σ P(s'|s,a) V(s')) + (1 - τ) Q(s,a)
a sample:  y      = τ (r + bonus + γ V(s'))             + (1 - τ) Q(s,a)
"""

from dataclasses import dataclass

import numpy as np

from fqi.checks import read_only, real_array
from fqi.fitted.context import Context
from fqi.fitted.slot import Slot
from fqi.mdp import Table
from fqi.mdp.samples import Numbers, Samples


@dataclass(frozen=True)
class Target:
    """One estimator's target. It stays as it is while the network is fitted."""

    table: Table
    _tau: float
    _onward: Numbers  # γV, (S + 1,): the 0 at its end is for a next_state of -1
    _offset: Table  # τ bonus + (1 - τ) Q

    def of(self, samples: Samples) -> Numbers:
        """y for each sample."""
        backed_up = samples.reward + self._onward[samples.next_state]
        return self._tau * backed_up + self._offset[samples.state, samples.action]


def make_targets(ctx: Context, operator: Slot) -> list[Target]:
    """Apply the operator `n_steps` times, for each estimator."""
    mdp, tau = ctx.mdp, ctx.settings.smooth_target_tau
    rewards = np.where(mdp.allowed, mdp.rewards, 0)
    start = tables = ctx._learner.tables
    for _ in range(ctx.settings.n_steps):
        answers = [_ask(operator, ctx, tables[i:] + tables[:i]) for i in range(len(tables))]
        tables = [read_only(rewards + bonus + mdp.discount * ctx.expect(v)) for v, bonus in answers]
    return [
        Target(
            tau * backed_up + (1 - tau) * q,
            tau,
            np.append(mdp.discount * v, 0),
            tau * bonus + (1 - tau) * q,
        )
        for q, backed_up, (v, bonus) in zip(start, tables, answers, strict=True)
    ]


def _ask(operator: Slot, ctx: Context, tables: list[Table]) -> tuple[Numbers, Table]:
    answer, allowed = operator(ctx, *tables), ctx.mdp.allowed
    with operator.blamed():
        if answer is None:
            raise ValueError("it returned nothing, instead of a value for each state")
        v, bonus = answer if isinstance(answer, tuple) else (answer, np.zeros(allowed.shape))
        v = real_array("its values", v, allowed.shape[:1])
        bonus = np.where(allowed, real_array("its bonus", bonus, allowed.shape), 0)
        if (bad := np.flatnonzero(~np.isfinite(v))).size:
            raise ValueError(f"its value of state {bad[0]} is {v[bad[0]]}")
        if (bad := np.flatnonzero(~np.isfinite(bonus))).size:
            raise ValueError(f"its bonus is {bonus.flat[bad[0]]} at {ctx.mdp._place(bad[0])}")
    return v, bonus
