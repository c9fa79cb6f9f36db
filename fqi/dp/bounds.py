"""How far Q = r + γPV can be from the solution Q*, whichever way V was found.

T contracts by c = γ·(the largest sum of a row of P). If the computed TV is within ε of the true
one, and within δ of V, then

    max|V - V*| ≤ (δ + ε) / (1 - c)    and    max|Q - Q*| ≤ c·max|V - V*| + the rounding of Q.

Every allowance for rounding is the worst case, in which each operation errs by the unit roundoff
in the same direction.
"""

import math
from dataclasses import dataclass

from fqi import _core
from fqi.mdp import MDP

_ROUNDOFF = 2.0**-53
_UNDERFLOW = 1e-290  # covers flushed denormals, and an α too small to divide by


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

    def __init__(self, mdp: MDP, ent_wt: float, *, averages: bool) -> None:
        self._terms = mdp._dynamics.longest_row
        excess = max(0, mdp._dynamics.heaviest_row - 1) + (self._terms + 1) * _ROUNDOFF
        gap = (1 - mdp.discount) - mdp.discount * excess
        self.exist = gap > (1 - mdp.discount) / 2 > 0
        # c / (1 - c). The last factor covers the rounding in this class's own formulas.
        self.gain = mdp.discount * (1 + excess) / gap * (1 + 1e-14) if self.exist else math.inf
        # A policy's mean rounds in its sum, and in the shares, which were scaled to sum to 1.
        self._mean_terms = 2 * mdp.num_actions + 4 if averages else 0
        self._softening = _ROUNDOFF * ent_wt * (8 * mdp.num_actions + 32)
        self._base = 0.0

    def recentre(self, size: float) -> None:
        """Allow for `Values.recentre` having taken values of this size out of the problem."""
        self._base = size

    def noise(self, backup: Backup, reward_size: float) -> float:
        """ε. Only actions near the best bear on a max, so a huge penalty does not add to it."""
        in_sums = (self._terms + 8) * backup.size + self._mean_terms * (reward_size + backup.size)
        in_rewards = (self._terms + 4) * _core.dp.RECENTRING_ROUNDOFF * self._base
        return _ROUNDOFF * in_sums + self._softening + in_rewards + _UNDERFLOW

    def of_rounding(self, backup: Backup, reward_size: float) -> float:
        """The part of the bound that no more iterations would remove."""
        in_q = _ROUNDOFF * (4 * (reward_size + backup.size) + self._base)
        return (self.gain + 1) * self.noise(backup, reward_size) + in_q

    def of_error(self, backup: Backup, reward_size: float) -> float:
        """A bound on max|Q - Q*|."""
        if not self.exist:
            return math.inf
        return self.gain * backup.residual + self.of_rounding(backup, reward_size)
