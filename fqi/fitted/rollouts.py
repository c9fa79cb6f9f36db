"""Samples from episodes that follow the MDP's own probabilities, with a tally of them."""

import numpy as np
from numpy.typing import ArrayLike

from fqi import _core, dp
from fqi.checks import real_array
from fqi.fitted.settings import SAMPLE_COUNTS
from fqi.mdp import MDP
from fqi.mdp.samples import Samples


class Sampler:
    """`total` counts the samples drawn. `visits` adds up the counts that were expected, (S, A)."""

    def __init__(self, mdp: MDP, estimators: int) -> None:
        self._mdp, self._estimators = mdp, estimators
        cumulative = mdp.initial.cumsum()
        self._initial_cumulative = cumulative / cumulative[-1]
        self.total = 0
        self.visits = np.zeros(mdp.rewards.shape)

    def sample(self, policy: ArrayLike, count: int, rng: np.random.Generator) -> Samples:
        """Roll out whole episodes until there are `count` steps, and keep that many at random."""
        mdp, count = self._mdp, SAMPLE_COUNTS.integer("the number of samples", count)
        policy = real_array("policy", policy)
        visitation = dp.visitation(mdp, policy)  # which checks the policy, for the kernel too
        steps = np.empty((count + mdp.horizon - 1, 3), dtype=np.int64)
        taken = _core.rollouts.roll_out(
            mdp._transitions,
            self._initial_cumulative,
            policy,
            steps,
            horizon=mdp.horizon,
            seed=int(rng.integers(2**63)),
        )
        s, a, s_next = steps[rng.choice(taken, count, replace=False)].T
        # Each is dealt to one estimator for good, so that in a buffer too they share no sample.
        dealt = (self.total + np.arange(count)) % self._estimators
        self.total += count
        self.visits += count / visitation.sum() * visitation
        return Samples(s, a, mdp._draw_rewards(s, a, s_next, rng), s_next)._with(_estimator=dealt)
