"""Modified policy iteration (Puterman, Markov Decision Processes, 1994, §6.5 and §6.6).

Each round is one backup of every pair, which bounds the error, and then some cheaper sweeps over
the Markov chain of that backup's policy. The first round moves V down until TV ≥ V; from there
the rounds climb to V* no slower than value iteration. The bound rests on the last backup alone.

At γ = 1 a policy need not have a value, so the rounds are plain value iteration from 0.
"""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi import _core
from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE
from fqi.cores import usable_cores
from fqi.dp.arguments import checked_policy, table_shape
from fqi.dp.bounds import Backup, Bounds
from fqi.dp.progress import Progress
from fqi.mdp import MDP, Table

OVERFLOW = "the values overflow float64; scale the rewards and ent_wt down"

_FIRST_SWEEPS, _MOST_SWEEPS = 8, 512  # of a round
_FIRST_REDUCTION = 0.1  # of the residual, that a round's sweeps aim for
_STALLED_ROUNDS = 8


@dataclass(frozen=True)
class Solution:
    """What `solve` or `evaluate_policy` found. `error_bound` bounds the largest error in `q`."""

    q: Table
    v: NDArray[np.float64]
    policy: Table
    iterations: int
    converged: bool
    error_bound: float


def solve(
    mdp: MDP,
    ent_wt: float = 0.0,
    tol: float = 1e-8,
    max_iterations: int = 100_000,
    *,
    threads: int | None = None,
    progress: bool = True,
) -> Solution:
    """Find Q*, its values and its policy.

    `converged` says that `error_bound`, which bounds max|q - Q*|, is at most `tol`. At γ = 1 there
    is no such bound: it is inf, and `converged` says that a backup would change q by at most
    `tol`. An iteration is one sweep over the states. A large MDP uses up to `threads` threads
    (one per core), whose number changes no bit. A long solve shows `progress` on standard error.
    """
    ent_wt = NON_NEGATIVE.number("ent_wt", ent_wt)
    return _solution(mdp, None, ent_wt, _Limits.of(tol, max_iterations, threads), progress)


def evaluate_policy(
    mdp: MDP,
    policy: ArrayLike,
    *,
    tol: float = 1e-8,
    max_iterations: int = 100_000,
    threads: int | None = None,
    progress: bool = True,
) -> Solution:
    """Find the discounted values of an (S, A) policy, without entropy bonus. See `solve`."""
    policy = checked_policy(mdp, policy)
    policy = policy / policy.sum(axis=1, keepdims=True)
    return _solution(mdp, policy, 0.0, _Limits.of(tol, max_iterations, threads), progress)


@dataclass(frozen=True)
class _Limits:
    tol: float
    iterations: int
    threads: int

    @classmethod
    def of(cls, tol: float, max_iterations: int, threads: int | None) -> "_Limits":
        return cls(
            POSITIVE.number("tol", tol),
            COUNT.integer("max_iterations", max_iterations),
            usable_cores() if threads is None else COUNT.integer("threads", threads),
        )


def _solution(
    mdp: MDP, given: Table | None, ent_wt: float, limits: _Limits, progress: bool
) -> Solution:
    shape = table_shape(mdp)
    bounds = Bounds(mdp, ent_wt, averages=given is not None)
    values = _core.dp.Values(
        mdp._dynamics, mdp.rewards, given, ent_wt=ent_wt, threads=limits.threads
    )
    with closing(values), closing(Progress(wanted=progress)) as line:
        search = _Search(values, bounds, limits, line, discounted=mdp.discount < 1)
        search.run()
        q, v, policy = np.empty(shape), np.empty(shape[0]), np.empty(shape)
        values.finish(q, v, policy)
    return Solution(q, v, policy, search.iterations, search.converged, search.error_bound)


class _Search:
    """Takes `values` through the rounds. Their last step is always a backup."""

    def __init__(
        self,
        values: _core.dp.Values,
        bounds: Bounds,
        limits: _Limits,
        progress: Progress,
        *,
        discounted: bool,
    ) -> None:
        self._values, self._bounds, self._limits = values, bounds, limits
        self._progress, self._discounted = progress, discounted
        self.iterations, self.converged, self.error_bound = 0, False, math.inf

    def run(self) -> None:
        if not self._bounds.exist:
            self._back_up()
            while not self._over():
                self._values.accept()
                self._back_up()
            return
        last = self._climb()
        if not self._over():
            self._values.recentre()
            self._bounds.recentre(last.size)
            self._climb()

    def _over(self) -> bool:
        return self.converged or self.iterations >= self._limits.iterations

    def _back_up(self) -> Backup:
        backup, tol = Backup(*self._values.back_up()), self._limits.tol
        if not math.isfinite(backup.size + self._values.reward_size):
            raise ValueError(OVERFLOW)
        self.iterations += 1
        self.error_bound = self._bounds.of_error(backup, self._values.reward_size)
        error = self.error_bound if self._discounted else backup.residual
        self.converged = error <= tol
        measure = "error bound" if self._discounted else "residual"
        self._progress.show(self.iterations, measure, error, tol)
        return backup

    def _climb(self) -> Backup:
        """Go on until the search is over, or rounding hides what is left of the residual."""
        backup = self._back_up()
        floor, pace = min(backup.low, 0), _Pace()
        least, stalled = math.inf, 0
        while not self._over():
            noise = self._bounds.noise(backup, self._values.reward_size)
            stalled = stalled + 1 if least <= backup.residual <= self._bounds.gain * noise else 0
            least = min(least, backup.residual)
            if backup.residual <= noise or stalled == _STALLED_ROUNDS or not self._bounds.gain:
                break
            left = self._limits.iterations - self.iterations - 1
            if left:
                enough = max(self._limits.tol / self._bounds.gain, noise) / 2
                sweeps, change = self._values.evaluate(
                    floor=floor,
                    max_sweeps=min(pace.sweeps, left),
                    stop_below=max(pace.reduction * (backup.high - backup.low), enough),
                )
                self.iterations += sweeps
            else:
                self._values.accept()
                change = 0
            floor, backup = 0, self._back_up()
            pace.adapt(settled=backup.residual <= 2 * change)
        return backup


class _Pace:
    """How far a round evaluates its policy: further each time that the policy has settled.

    It has, if the next backup finds little more to change than the last sweep did.
    """

    def __init__(self) -> None:
        self.sweeps, self.reduction = _FIRST_SWEEPS, _FIRST_REDUCTION

    def adapt(self, *, settled: bool) -> None:
        if settled:
            self.sweeps, self.reduction = min(2 * self.sweeps, _MOST_SWEEPS), self.reduction**2
        else:
            self.sweeps, self.reduction = max(self.sweeps // 2, _FIRST_SWEEPS), _FIRST_REDUCTION
