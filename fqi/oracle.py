"""A Q table, scored against the true Q*.

    returns_normalized = (returns - returns_random) / (returns_expert - returns_random)

The expert is the policy of Q* at the learner's α, and the optimal policy is that of Q* at α = 0.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fqi import dp
from fqi.mdp import MDP, Table

_TOLERANCE = 1e-10
_USABLE_ERROR = 1e-8  # of Q*, relative to its size


class Oracle:
    """The exact answers for one MDP and entropy weight.

    `q_star` is 0 at forbidden pairs. `caveats` lists what the user should be warned of.
    """

    def __init__(self, mdp: MDP, ent_wt: float) -> None:
        self._mdp, self._ent_wt = mdp, ent_wt
        self._scored = np.flatnonzero(mdp.allowed & mdp.reachable[:, None])
        expert = solve_for_q_star(mdp, ent_wt)
        optimal = solve_for_q_star(mdp, 0) if ent_wt else expert
        self.q_star: Table = np.where(mdp.allowed, expert.q, 0)
        self.q_star.flags.writeable = False
        self._expert = dp.expected_return(mdp, expert.policy)
        self._optimal = dp.expected_return(mdp, optimal.policy)
        self._random = dp.expected_return(mdp, dp.uniform_policy(mdp))
        self.caveats: list[str] = []
        self._gain = self._checked_gain()

    def scored(self, table: Table) -> NDArray[np.float64]:
        """The entries that error statistics cover: the allowed pairs of reachable states."""
        return table.ravel()[self._scored]

    def rms(self, table: Table) -> float:
        """The root mean square of the scored entries."""
        return math.sqrt(np.square(self.scored(table)).mean())

    def returns(self, q: Table) -> dict[str, float]:
        """The exact return of Q's policy, beside its yardsticks. It is nan if Q is not finite."""
        value = math.nan
        if np.isfinite(q).all():
            value = dp.expected_return(self._mdp, dp.soft_policy(self._mdp, q, self._ent_wt))
        return {
            "returns": value,
            "returns_normalized": (value - self._random) / self._gain,
            "returns_expert": self._expert,
            "returns_random": self._random,
            "returns_optimal": self._optimal,
        }

    def errors(self, q: Table, reference: Table | None = None) -> dict[str, float]:
        """Statistics of Q - Q*. An algorithm that aims elsewhere gives its own `reference`."""
        error = q - (self.q_star if reference is None else reference)
        return {
            "q_error_max": float(np.abs(self.scored(error)).max()),
            "q_error_rms": self.rms(error),
            "q_bias": float(self.scored(error).mean()),
        }

    def _checked_gain(self) -> float:
        """The expert's gain over the random policy; nan, with a caveat, if there is none."""
        gain, best_gain = self._expert - self._random, self._optimal - self._random
        noise = 1e-12 * max(abs(self._expert), abs(self._random), abs(self._optimal))
        if best_gain > noise and gain < best_gain / 2:
            self.caveats.append(
                f"at ent_wt {self._ent_wt} the expert returns {self._expert:.3g}, the optimal "
                f"policy {self._optimal:.3g} and a random one {self._random:.3g}, so "
                "normalised returns mislead; try --ent-wt 0"
            )
        if abs(gain) > noise:
            return gain
        self.caveats.append(
            f"the expert and the random policy both return {self._random:.3g}, "
            "so returns_normalized is nan"
        )
        return math.nan


def solve_for_q_star(mdp: MDP, ent_wt: float) -> dp.Solution:
    """Solve closely enough to measure errors against, at any scale of rewards."""
    solution = dp.solve(mdp, ent_wt, _TOLERANCE, allow_unconverged=True, threads=1, progress=False)
    if solution.error_bound <= _USABLE_ERROR * np.abs(solution.v).max():
        return solution
    try:
        return dp.solve(mdp, ent_wt, threads=1, progress=False)  # its tolerance follows the scale
    except dp.NotConvergedError as error:
        raise ValueError(f"no error can be measured without Q*, which has {error}") from None
