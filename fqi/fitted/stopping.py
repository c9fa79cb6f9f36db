"""Stopping rules: when a projection ends, and at which step's parameters.

A rule takes the Context, and returns True to stop. It is built afresh for each projection. With
the option `until_settled`, the projector also stops by itself on atol and rtol: see Monitor.
"""

import math

from fqi import dp
from fqi.fitted.context import Context
from fqi.mdp import Table


def never(ctx: Context) -> bool:
    """Leave it to `max_project_steps`."""
    return False


class Validation:
    """Keep the step with the lowest Σ w (Q - Y)², against the exact target (Fu et al., 2019).

    The weights are those at the first look, as losses under moving weights do not compare.
    """

    def __init__(self) -> None:
        self._weights: Table | None = None
        self._lowest = math.inf

    def __call__(self, ctx: Context) -> bool:
        if self._weights is None:
            self._weights = ctx.validation_weights
        if (loss := (self._weights * (ctx.q - ctx.target) ** 2).sum()) < self._lowest:
            self._lowest = loss
            ctx.keep_parameters()
        return False


class OracleReturn:
    """Keep the step whose policy has the highest exact return (Fu et al., 2019).

    A tie goes to the later step, or Q would stop learning wherever its policy stands still.
    """

    def __init__(self) -> None:
        self._highest = -math.inf

    def __call__(self, ctx: Context) -> bool:
        if (value := dp.expected_return(ctx.mdp, ctx.policy(ctx.q))) >= self._highest:
            self._highest = value
            ctx.keep_parameters()
        return False
