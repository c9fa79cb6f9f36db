"""When a solve is done: its tolerance, its budget of iterations, and the bound on its error.

The bound says how far Q = r + γPV can be from the solution Q*, whichever way V was found.
T contracts by c = γ·(the largest sum of a row of P). If the computed TV is within ε of the true
one, and within δ of V, then

    max|V - V*| ≤ (δ + ε) / (1 - c)    and    max|Q - Q*| ≤ c·max|V - V*| + the rounding of Q.

Every allowance for rounding is the worst case, in which each operation errs by the unit roundoff
in the same direction.
"""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fqi import _core
from fqi.mdp import MDP, Table
from fqi.system import progress_bar

OVERFLOW = "the values overflow float64; scale the rewards and ent_wt down"
DEFAULT_TOL = 1e-8
TIE = 1e-12  # the relative gap within which the kernels let actions share

_ROUNDOFF = 2.0**-53
UNDERFLOW = 1e-290  # covers flushed denormals, and an α too small to divide by

PATIENCE_SECONDS = 2.0


class Estimate(NamedTuple):
    """What one method arrived at."""

    q: Table
    v: NDArray[np.float64]
    policy: Table
    value_error: float  # bounds the error in V
    error_bound: float  # bounds it in Q, where a huge penalty's own rounding counts too


class Tolerance:
    """When a solve is done. A user's `tol` bounds the error in Q, and is taken at its word.

    The default follows the size of the values. It aims at 1e-8, or at 1e-8 of that size if it is
    below 1. Where rounding stands in the way, it settles for 1e-8 of that size.
    """

    def __init__(self, mdp: MDP, ent_wt: float, tol: float | None) -> None:
        self._mdp, self._ent_wt, self._tol = mdp, ent_wt, tol

    def aim(self, size: float) -> float:
        """The error to aim at, for values of this size."""
        if self._tol is not None:
            return self._tol
        if size >= 1:
            return DEFAULT_TOL
        return DEFAULT_TOL * min(1, max(size, self._least_reward))

    def is_met(self, size: float, value_error: float, error_bound: float) -> bool:
        error = value_error if self._tol is None else error_bound
        return error <= self.aim(size)

    def accepts(self, estimate: Estimate, *, cut_short: bool) -> bool:
        """Whether a result will do. One that was `cut_short` cannot blame rounding."""
        size = float(np.abs(estimate.v).max())
        if self.is_met(size, estimate.value_error, estimate.error_bound):
            return True
        return self._tol is None and not cut_short and estimate.value_error <= DEFAULT_TOL * size

    def suits_every_state(self, estimate: Estimate) -> bool:
        """Whether the error is small beside the least values too, and not only the largest."""
        if self._tol is not None or estimate.value_error <= DEFAULT_TOL:
            return True
        least = max(float(np.abs(estimate.v).min()), self._least_reward)
        return estimate.value_error <= DEFAULT_TOL * least

    @cached_property
    def _least_reward(self) -> float:
        """A scale for values that are 0."""
        sizes = np.abs(np.append(self._mdp.rewards, self._ent_wt))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return max(float(sizes.min()), 1e20 * UNDERFLOW) if sizes.size else 1


class Progress:
    """The count of a solve's iterations, and a line on standard error if it takes long.

    It is silent at first, so that a quick solve prints nothing and does not import tqdm.
    """

    def __init__(self, most: int, *, shown: bool) -> None:
        self.iterations = 0
        self._most = most
        self._shown = shown
        self._start = time.monotonic()
        self._line: Any = None

    @property
    def left(self) -> int:
        return self._most - self.iterations

    def count(self, iterations: int, measure: str, value: float) -> None:
        self.iterations += iterations
        waited = time.monotonic() - self._start
        if not self._shown or waited < PATIENCE_SECONDS:
            return
        text = f"{self.iterations:,} iterations, {measure} {value:.1e}, {waited:.0f} s"
        if self._line is None:
            self._line = progress_bar(text, "solving: {desc}")
        self._line.set_description_str(text, refresh=False)
        self._line.update()

    def close(self) -> None:
        if self._line is not None:
            self._line.close()


@dataclass(frozen=True)
class Backup:
    """What one backup showed."""

    low: float  # the least of TV - V
    high: float
    size: float  # the largest |V| or |TV|

    @property
    def residual(self) -> float:
        return max(self.high, -self.low)

    @property
    def span(self) -> float:
        return self.high - self.low


class Bounds:
    """The error bounds of one problem."""

    def __init__(self, mdp: MDP, ent_wt: float, policy: Table | None) -> None:
        self._terms = mdp._dynamics.longest_row
        excess = max(0, mdp._dynamics.heaviest_row - 1) + (self._terms + 1) * _ROUNDOFF
        gap = (1 - mdp.discount) - mdp.discount * excess
        self.contracts = gap > (1 - mdp.discount) / 2 > 0
        # c / (1 - c). The last factor covers the rounding in this class's own formulas.
        self.gain = math.inf
        if self.contracts:
            self.gain = mdp.discount * (1 + excess) / gap * (1 + 1e-14)
        # A policy's mean rounds in its sum, and in the shares, which were scaled to sum to 1.
        self._mean_terms, self._mean_reward = 0, 0.0
        if policy is not None:
            self._mean_terms = 2 * mdp.num_actions + 4
            sizes = np.abs(np.where(mdp.allowed, mdp.rewards, 0))
            self._mean_reward = float(np.einsum("sa,sa->s", policy, sizes).max())
        self._softening = _ROUNDOFF * ent_wt * (8 * mdp.num_actions + 32)
        self._base = 0.0

    def recentre(self, size: float) -> None:
        """Allow for `Values.recentre` having taken values of this size out of the problem."""
        self._base = size

    def noise(self, backup: Backup, reward_size: float) -> float:
        """ε. Only actions near the best bear on a max, so a huge penalty does not add to it."""
        rewards = min(reward_size, self._mean_reward + 2 * self._base)
        in_sums = (self._terms + 8) * backup.size + self._mean_terms * (rewards + backup.size)
        in_rewards = (self._terms + 4) * _core.dp.RECENTRING_ROUNDOFF * self._base
        return _ROUNDOFF * in_sums + self._softening + in_rewards + UNDERFLOW

    def of_values(self, backup: Backup, reward_size: float) -> float:
        """A bound on max|TV - V*|."""
        rounding = (self.gain + 1) * self.noise(backup, reward_size)
        return self.gain * backup.residual + rounding + _ROUNDOFF * (4 * backup.size + self._base)

    def of_q(self, backup: Backup, reward_size: float) -> float:
        """A bound on max|Q - Q*|."""
        return self.of_values(backup, reward_size) + 4 * _ROUNDOFF * reward_size
