"""DisCor (Kumar, Gupta and Levine, 2020): trust a target less, the more error lies behind it.

    w_k ∝ exp(-γ P^π Δ_{k-1} / τ)
    Δ_k = |Q_k - Y_k| + γ P^π Δ_{k-1}

π is the policy that made the target, and τ is a moving average of the mean of Δ over the data. It
moves by `rate` for each gradient step, and starts at the first such mean unless it is given.
"""

import numpy as np

from fqi.checks import FRACTION, POSITIVE
from fqi.fitted.context import Context
from fqi.fitted.projectors import Monitor, Projector
from fqi.fitted.projectors.scaled import scaled
from fqi.fitted.side_network import WIDTH, side_network
from fqi.mdp import Table
from fqi.mdp.samples import Numbers


class DisCor:
    """Δ is an exact table."""

    relative = True

    def __init__(self, temperature: float | None = None, rate: float = 0.005) -> None:
        self._temperature = 0.0  # until there is a Δ
        if temperature is not None:
            self._temperature = POSITIVE.number("temperature", temperature)
        self._rate = FRACTION.number("rate", rate)
        self._delta: Table | float = 0.0

    def __call__(self, ctx: Context) -> Numbers:
        inherited = self._inherited(ctx)
        least = inherited[ctx.mdp.allowed].min() if inherited.ndim == 2 else inherited.min()
        temperature = self._temperature or self._mean_delta(ctx)
        if not temperature:
            return np.ones_like(inherited)
        weights: Numbers = np.exp(-np.maximum(inherited - least, 0) / temperature)
        return weights

    def after_projection(self, ctx: Context) -> None:
        self._delta = self._next_delta(ctx)
        mean = self._mean_delta(ctx)
        # A projection that settles early, or is solved in closed form, stands for all its steps.
        steps = ctx.settings.max_project_steps
        kept = (1 - self._rate) ** steps if self._temperature else 0
        self._temperature = kept * self._temperature + (1 - kept) * mean
        ctx.logger.record_tabular("discor_delta_mean", mean)
        ctx.logger.record_tabular("discor_temperature", self._temperature)

    def _mean_delta(self, ctx: Context) -> float:
        return float((ctx.data_distribution * self._delta).sum())

    def _onward(self, ctx: Context) -> Numbers:
        """γ ⟨π, Δ⟩ in each state."""
        return ctx.mdp.discount * (ctx.policy(ctx.previous_q) * self._delta).sum(axis=1)  # type: ignore[no-any-return]

    def _inherited(self, ctx: Context) -> Numbers:
        return ctx.expect(self._onward(ctx))

    def _next_delta(self, ctx: Context) -> Table:
        return np.abs(ctx.q - ctx.target) + self._inherited(ctx)


class OracleDisCor(DisCor):
    """Δ is the true error |Q - Q*|, which the exact table only bounds."""

    def __call__(self, ctx: Context) -> Numbers:
        if ctx.iteration == ctx.fit_step == 0:
            self._delta = self._next_delta(ctx)
        return super().__call__(ctx)

    def _next_delta(self, ctx: Context) -> Table:
        return np.abs(ctx.error)


class LearnedDisCor(DisCor):
    """Δ is a network one layer deeper than Q's, fitted to the same data after each projection.

    With samples it sees only their errors and successors, as an agent without a model would.
    """

    _network: Projector | None = None

    def _inherited(self, ctx: Context) -> Numbers:
        if ctx.samples is None:
            return super()._inherited(ctx)[ctx.batch.state, ctx.batch.action]
        return np.append(self._onward(ctx), 0)[ctx.samples.next_state]

    def _next_delta(self, ctx: Context) -> Table:
        if self._network is None:
            arch = ctx._plan.arch
            hidden = (WIDTH, WIDTH) if arch.module else arch.hidden
            network = side_network(ctx, hidden + (hidden[-1:] or (WIDTH,)))
            self._network = scaled(network, ctx.value_scale)
        batch = ctx.batch._replace(target=np.abs(ctx.batch_error) + self._inherited(ctx))
        self._network.fit(batch, ctx.settings.max_project_steps, Monitor())
        return self._network.q().clip(0, None)
