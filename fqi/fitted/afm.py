"""Adversarial feature matching (Fu, Kumar, Soh and Levine, 2019).

    max_p  E_p[(Q - y)²]   subject to   ‖E_p[Φ] - E_data[Φ]‖ ≤ ε

Φ is Q's last hidden layer, and p ∝ data × exp(logits), with the logits from a small network. Each
call takes one ascent step on that network, and one on the constraint's multiplier.

So that one ε and one step size suit any MDP, the error is divided by its mean over the data, and Φ
by its standard deviation. The logits are bounded, or p would collapse and lose its gradient.
"""

import math

import numpy as np

from fqi.checks import NON_NEGATIVE
from fqi.fitted.context import Context
from fqi.fitted.projectors import Monitor
from fqi.fitted.projectors.fused import FusedProjector
from fqi.fitted.side_network import WIDTH, side_network
from fqi.mdp.samples import Numbers

_MAX_LOGIT, _DUAL_RATE = 2.0, 0.5


class FeatureMatching:
    """Weigh each sample by p over its share of the data."""

    relative = True

    def __init__(self, epsilon: float = 0.1) -> None:
        self._epsilon = NON_NEGATIVE.number("epsilon", epsilon)
        self._multiplier, self._gap = 1.0, 0.0
        self._network: FusedProjector | None = None

    def __call__(self, ctx: Context) -> Numbers:
        self._network = self._network or side_network(ctx, (WIDTH,))
        batch = ctx.batch
        output = self._network.q()[batch.state, batch.action]
        squashed = np.tanh(output / _MAX_LOGIT)
        weights: Numbers = np.exp(_MAX_LOGIT * squashed)
        p = batch.weight * weights / (batch.weight @ weights)

        self._gap, gap_slope = _feature_gap(ctx, p)
        error = ctx.batch_error**2
        gain = error / (batch.weight @ error or 1) - self._multiplier * gap_slope
        # The Lagrangian's gradient at a row's output is p times this. So is the descent direction
        # of the squared error with weights p, towards a target that is half of this away.
        slope = (gain - p @ gain) * (1 - squashed**2)
        self._network.fit(batch._replace(target=output + slope / 2, weight=p), 1, Monitor())
        self._multiplier = max(0, self._multiplier + _DUAL_RATE * (self._gap - self._epsilon))
        return weights

    def after_projection(self, ctx: Context) -> None:
        ctx.logger.record_tabular("afm_feature_gap", self._gap)
        ctx.logger.record_tabular("afm_multiplier", float(self._multiplier))


def _feature_gap(ctx: Context, p: Numbers) -> tuple[float, Numbers]:
    """‖E_p[Φ] - E_data[Φ]‖ in standard deviations of Φ, and its gradient with respect to p."""
    phi, state = ctx.hidden, ctx.batch.state
    data, proposed = (np.bincount(state, x, ctx.mdp.num_states) for x in (ctx.batch.weight, p))
    mean, difference = data @ phi, (proposed - data) @ phi
    second_moment = data @ (phi * phi).sum(axis=1)
    variance, distance = second_moment - mean @ mean, math.sqrt(difference @ difference)
    if not (distance > 0 and variance > 1e-12 * second_moment):  # Φ is the same on all the data
        return 0.0, np.zeros_like(p)
    deviation = math.sqrt(variance)
    return distance / deviation, (phi @ difference)[state] / (distance * deviation)
