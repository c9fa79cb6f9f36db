"""Fitted Q-iteration. Each iteration makes a target, and projects it onto the network:

Y ← τ TⁿQ + (1 - τ) Q
θ ← argmin Σ w(s,a) (Q_θ(s,a) - Y(s,a))²
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fqi import dp
from fqi.fitted.context import Context, read_only
from fqi.fitted.projectors import Projector
from fqi.fitted.stopping import Monitor
from fqi.fitted.weigher import Weigher
from fqi.mdp import Table

_DIVERGENCE_FACTOR = 10


@dataclass(frozen=True)
class Record:
    """What one iteration did. If Q stopped being finite, `q` is nan throughout."""

    q: Table
    target: Table
    first_weights: Table
    weights: Table  # the projection's last
    fit_steps: int
    diverged: bool


def iterate(ctx: Context, projector: Projector, weigher: Weigher) -> Iterator[Record]:
    """Run the iterations. Only a Q that is not finite ends them early."""
    limit = _DIVERGENCE_FACTOR * max(np.abs(ctx.q_star).max(), ctx._size)
    diverged = False
    for iteration in range(ctx.settings.iterations):
        ctx.iteration, ctx.fit_step = iteration, 0
        ctx.logger.record_tabular("step", iteration)
        with ctx.logger.timer("compute_backup"):
            ctx.target = _target(ctx)
        with ctx.logger.timer("pre_project"):
            first_weights = weigher.weights(ctx)
        with ctx.logger.timer("project"):
            weights = _project(ctx, projector, weigher, first_weights)
        if not math.isfinite(ctx._size):
            q = np.full_like(weights, np.nan)
            yield Record(q, ctx.target, first_weights, weights, ctx.fit_step, diverged=True)
            return
        diverged = diverged or ctx._size > limit
        weigher.after_projection(ctx)
        yield Record(ctx.q, ctx.target, first_weights, weights, ctx.fit_step, diverged)
        ctx.previous_weights = weights


def _target(ctx: Context) -> Table:
    backed_up = dp.backup(ctx.mdp, ctx.q, ctx.ent_wt, ctx.settings.n_steps)
    tau = ctx.settings.smooth_target_tau
    return read_only(tau * np.where(ctx.mdp.allowed, backed_up, 0) + (1 - tau) * ctx.q)


def _project(ctx: Context, projector: Projector, weigher: Weigher, weights: Table) -> Table:
    """Fit the target, refreshing the weights as often as the scheme asks. Return the last ones."""
    settings = ctx.settings
    monitor = Monitor(min_steps=settings.min_project_steps)
    if settings.stop == "tolerance":
        monitor.atol, monitor.rtol = settings.atol, settings.rtol
    while True:
        left = settings.max_project_steps - monitor.steps
        projector.fit(ctx.target, weights, min(left, weigher.every or left), monitor)
        ctx._network_changed()
        ctx.fit_step = monitor.steps
        finished = monitor.stopped or monitor.steps == settings.max_project_steps
        if finished or not math.isfinite(ctx._size):
            return weights
        weights = weigher.weights(ctx)
