"""Weighting schemes: how much each pair counts in the projection.

A scheme takes the Context and returns non-negative weights at any scale: (S, A), or one for each
row of `ctx.batch`. These follow Fu, Kumar, Soh and Levine (2019), except AveragedAdversary.
"""

from collections import deque

import numpy as np

from fqi import dp
from fqi.checks import COUNT, POSITIVE
from fqi.dp.operators import ADVERSARY_TOLERANCE
from fqi.fitted.context import Context
from fqi.mdp import Table
from fqi.mdp.samples import Numbers


def uniform(ctx: Context) -> Table:
    """Equal weight on all pairs."""
    return np.ones_like(ctx.q_star)


def random(ctx: Context) -> Table:
    """The visitation of the uniform policy."""
    return ctx.visitation(np.zeros_like(ctx.q_star))


def pi(ctx: Context) -> Table:
    """The visitation of the current policy."""
    return ctx.visitation(ctx.q)


def pi_star(ctx: Context) -> Table:
    """The visitation of the policy of Q*."""
    return ctx.visitation(ctx.q_star)


def pi_star_proj(ctx: Context) -> Table:
    """The visitation of the policy of ΠQ*."""
    return ctx.visitation(ctx.q_star_proj)


def robust_prioritized(ctx: Context) -> Numbers:
    """Weigh each sample by its own current Bellman error |Q - y|."""
    return np.abs(ctx.batch_error)


class Buffer:
    """The mean of the last `size` policies' visitations; of all of them if `size` is None."""

    def __init__(self, size: int | None = 10) -> None:
        self._size = size if size is None else COUNT.integer("size", size)
        self._recent: deque[Table] = deque(maxlen=self._size or 1)

    def __call__(self, ctx: Context) -> Table:
        # An endless buffer needs only its running sum.
        earlier = self._recent.pop() if self._size is None and self._recent else 0
        self._recent.append(earlier + pi(ctx))
        return np.asarray(sum(self._recent))


class Adversary:
    """The visitation of the policy that meets the most error |Q - Y|^exponent.

    The adversary starts each time from its previous Q-values, across iterations too.
    """

    answer: Table  # the latest

    def __init__(self, exponent: float = 1) -> None:
        self.exponent = POSITIVE.number("exponent", exponent)
        self.q: Table | None = None

    def __call__(self, ctx: Context) -> Table:
        adversary = dp.solve_adversary(
            ctx.mdp,
            np.abs(ctx.q - ctx.target) ** self.exponent,
            ctx.ent_wt,
            q_init=self.q,
            visitation_discount=ctx.settings.visitation_discount,
            tol=self.tolerance(ctx),
        )
        self.q = adversary.q
        if not ctx.fit_step:
            self.answer = np.zeros_like(self.q)
        return self.respond(adversary.weights)

    def tolerance(self, ctx: Context) -> float:
        """The change in its Q at which the adversary stops, in the units of what it is paid."""
        return float(ADVERSARY_TOLERANCE * ctx.value_scale**self.exponent)

    def respond(self, visitation: Table) -> Table:
        self.answer = visitation
        return self.answer


class AveragedAdversary(Adversary):
    """The mean of the adversary's weights over this projection: fictitious play."""

    def respond(self, visitation: Table) -> Table:
        return super().respond(visitation + self.answer)
