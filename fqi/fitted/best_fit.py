"""ΠQ*: about the closest that a run's architecture can come to Q*."""

import dataclasses

import numpy as np

from fqi.fitted.plan import Plan
from fqi.fitted.projectors import Monitor, batch_of_tables, make_projector
from fqi.fitted.projectors.least_squares import LeastSquaresProjector
from fqi.fitted.projectors.scaled import scaled
from fqi.mdp import Table

_STEPS, _LEARNING_RATE = 10_000, 5e-3


def project_q_star(plan: Plan, rng: np.random.Generator) -> Table:
    """Fit a separate network to Q*, weighing each state by its current summed absolute error.

    That approximates an L3 fit, so its max error only bounds the best possible from above. It takes
    Adam steps on the squared error whatever the run does, but solves for a table or a linear map.
    """
    allowed, q_star = plan.mdp.allowed, plan.oracle.q_star
    if plan.arch.is_linear:
        return _reweighted_least_squares(plan, rng)
    settings = dataclasses.replace(plan.settings, optimizer="adam", lr=_LEARNING_RATE)
    best, least = np.zeros_like(q_star), np.inf
    with make_projector(dataclasses.replace(plan, settings=settings), rng) as projector:
        for step in range(_STEPS + 1):
            q = np.where(allowed, projector.q(), 0)
            error = np.abs(q - q_star)
            if (cost := (error**3).sum()) < least:  # Adam's last iterate may be on a spike
                best, least = q, cost
            if step == _STEPS or not cost > 0:
                break
            weights = error.sum(axis=1, keepdims=True) * allowed
            projector.fit(batch_of_tables(q_star, weights / weights.sum()), 1, Monitor())
    return best


def _reweighted_least_squares(plan: Plan, rng: np.random.Generator) -> Table:
    """The fixed point of the same weighting. Half steps keep the iteration from oscillating."""
    allowed, q_star = plan.mdp.allowed, plan.oracle.q_star
    projector = scaled(LeastSquaresProjector(plan.mdp, plan.arch, rng), plan.value_scale)
    projector.fit(batch_of_tables(q_star, allowed.astype(np.float64)), 1, Monitor())
    q = projector.q() * allowed
    for _ in range(30):
        weights = np.abs(q - q_star).sum(axis=1, keepdims=True) * allowed
        projector.fit(batch_of_tables(q_star, weights), 1, Monitor())
        q = (q + projector.q() * allowed) / 2
    return q
