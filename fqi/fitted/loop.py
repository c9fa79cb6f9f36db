"""Fitted Q-iteration. Each iteration makes a target, and projects it onto the network:

Y ← the operator's backup of Q
θ ← argmin Σ w loss(Q_θ(s,a), y), over the data and until the stopping rule ends it
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fqi.fitted.context import Context
from fqi.fitted.feed import Data
from fqi.fitted.learner import mean_table
from fqi.fitted.parts import Parts
from fqi.fitted.projection import Projection
from fqi.fitted.targets import make_targets
from fqi.mdp import Table

_DIVERGENCE_FACTOR = 10


@dataclass(frozen=True)
class Record:
    """What one iteration did. If Q stopped being finite, `q` is nan throughout."""

    q: Table
    reference: Table  # Q*, unless the operator aims elsewhere
    target: Table
    data: Data  # the projection's last, like its weights
    first_weights: Table
    weights: Table
    squared_error: float  # on the data
    diverged: bool

    @property
    def sampled_target(self) -> Table:
        return self.data.sampled_target(self.target)


def iterate(ctx: Context, parts: Parts) -> Iterator[Record]:
    """Run the iterations. Only a Q that is not finite ends them early."""
    projection, learner = Projection(ctx, parts), ctx._learner
    limit = _DIVERGENCE_FACTOR * max(np.abs(ctx.q_star).max(), learner.size)
    diverged = False
    for iteration in range(ctx.settings.iterations):
        ctx.iteration, ctx.fit_step = iteration, 0
        ctx.previous_q, ctx.previous_weights = ctx.q, ctx.weights
        ctx.logger.record_tabular("step", iteration)
        with ctx.logger.timer("compute_backup"):
            targets = make_targets(ctx, parts.operator)
            ctx.target = mean_table([target.table for target in targets])
        with ctx.logger.timer("pre_project"):
            projection.prepare(targets)
            first_weights = ctx.weights
        with ctx.logger.timer("project"):
            projection.run()
        fitted = ctx.target, projection.data, first_weights, ctx.weights
        if not math.isfinite(learner.size):
            yield Record(np.full_like(ctx.q, np.nan), ctx.q_star, *fitted, math.nan, diverged=True)
            return
        reference = ctx._reference()
        # An operator that aims elsewhere may do so at a far larger Q, which is no divergence.
        size = (
            learner.size
            if reference is ctx.q_star
            else np.abs(ctx.q - reference + ctx.q_star).max()
        )
        diverged = diverged or bool(size > limit)
        for slot in parts.all():
            slot.hook("after_projection", ctx)
        yield Record(ctx.q, reference, *fitted, projection.squared_error(), diverged)
