"""Modified policy iteration, with span bounds and action elimination.

Each round is one backup of every pair, which bounds the error, and then cheaper sweeps over the
Markov chain of that backup's policy. The first round shifts V to a lower bound with TV ≥ V, and
later ones keep it one. The error bound rests on the last backup alone, so the constants below bear
only on speed.
"""

import math

import numpy as np

from fqi import _core
from fqi.dp.bounds import OVERFLOW, TIE, Backup, Bounds, Found, Tolerance
from fqi.dp.progress import Progress
from fqi.mdp import MDP, Table

_FAST = 0.8  # what a backup may leave of the residual's span
_FIRST_SWEEPS, _MOST_SWEEPS = 8, 512  # of a round
_FIRST_REDUCTION = 0.25  # of that span, which a round's sweeps aim for
_CANDIDATE_MARGIN = 0.7  # as a share of that span
_CANDIDATE_SHARE = 0.25  # of the actions that the policy leaves out; more would cost too much
_CANDIDATE_SWEEPS = 8  # times as many, since they improve the policy too
_STALLED_ROUNDS = 8


class Search:
    """Sweeps towards the values of `policy`, or of the best policy if it is None."""

    def __init__(
        self,
        mdp: MDP,
        policy: Table | None,
        ent_wt: float,
        *,
        tolerance: Tolerance,
        progress: Progress,
        threads: int,
    ) -> None:
        self._mdp, self._tolerance, self._progress = mdp, tolerance, progress
        self._bounds = Bounds(mdp, ent_wt, policy)
        self._improves = policy is None
        self._shares_ties = self._improves and not ent_wt
        # On diagonals a whole backup costs less than picking single actions out.
        self._has_candidates = self._shares_ties and mdp._dynamics.layout == "csr"
        self._sweeps, self._reduction = _FIRST_SWEEPS, _FIRST_REDUCTION
        self._value_error = self._error_bound = math.inf
        self._base = self._size = 0.0  # of the values that were taken out, and of all of them
        self._is_met = False
        self.left = 0
        self.values = _core.dp.Values(
            mdp._dynamics, mdp.rewards, policy, ent_wt=ent_wt, threads=threads
        )

    def run(self, iterations: int) -> Found:
        """Go as far as rounding and the iterations allow. The last step is always a backup."""
        self.left = iterations
        last = self._climb()
        if not self._over():
            self.values.recentre()
            self._bounds.recentre(last.size)
            self._base = last.size
            self._climb()
        shape = self._mdp.rewards.shape
        q, v, policy = np.empty(shape), np.empty(shape[0]), np.empty(shape)
        self.values.finish(q, v, policy)
        # What a tie gives up in one step, a policy may give up in every step.
        affordable = self._tolerance.aim(self._size) * (1 - self._mdp.discount)
        if self._shares_ties and TIE * self._size > affordable:
            gap = np.maximum(affordable, 8 * np.spacing(np.abs(v)))
            tied = (policy > 0) & (q >= (v - gap)[:, None])
            policy = tied / np.einsum("sa->s", tied, dtype=np.float64)[:, None]
        return Found(q, v, policy, self._value_error, self._error_bound)

    def close(self) -> None:
        self.values.close()

    def _over(self) -> bool:
        return self._is_met or self.left <= 0

    def _count(self, iterations: int) -> None:
        self.left -= iterations
        self._progress.count(iterations, "error bound", self._error_bound)

    def _back_up(self) -> Backup:
        backup, reward_size = Backup(*self.values.back_up()), self.values.reward_size
        if not math.isfinite(backup.size + reward_size):
            raise ValueError(OVERFLOW)
        self._size = self._base or backup.size
        self._value_error = self._bounds.of_values(backup, reward_size)
        self._error_bound = self._bounds.of_q(backup, reward_size)
        self._is_met = self._tolerance.is_met(self._size, self._value_error, self._error_bound)
        self._count(1)
        return backup

    def _enough(self) -> float:
        """A residual that meets the tolerance, and leaves a part of it for rounding."""
        return 0.8 * self._tolerance.aim(self._size) / self._bounds.gain

    def _climb(self) -> Backup:
        """Go on until the search is over, or rounding hides what is left of the residual."""
        gain = self._bounds.gain
        if not gain:
            return self._back_up()
        backup = self._open()
        # V* ≥ V + floor / (1 - γ), if an episode's end counts as a state whose change is 0.
        floor = min(backup.low, 0) if self._mdp._transitions.end_prob.any() else backup.low
        least, stalled = math.inf, 0
        while not self._over():
            noise = self._bounds.noise(backup, self.values.reward_size)
            stalled = stalled + 1 if least <= backup.residual <= (gain + 2) * noise else 0
            least = min(least, backup.residual)
            if backup.residual <= noise or stalled == _STALLED_ROUNDS:
                break
            change = self._evaluate(backup, floor, enough=max(self._enough(), noise / 2))
            floor, backup = 0, self._back_up()
            self._adapt(settled=backup.residual <= 2 * change)
        return backup

    def _open(self) -> Backup:
        """Plain backups, while the policy is in flux and they shrink the span fast."""
        backup, before = self._back_up(), math.inf
        while self._improves and not self._over() and self._enough() < backup.span < _FAST * before:
            if self._candidates_are_few(backup):
                break
            self.values.accept()
            backup, before = self._back_up(), backup.span
        return backup

    def _evaluate(self, backup: Backup, floor: float, *, enough: float) -> float:
        """Take a round's sweeps, and return the last one's change."""
        left = self.left - 1
        if not left:
            self.values.accept()
            return backup.residual
        if self._candidates_are_few(backup):
            margin, sweeps = _CANDIDATE_MARGIN * backup.span, _CANDIDATE_SWEEPS * self._sweeps
        else:
            margin, sweeps, enough = 0, self._sweeps, max(enough, self._reduction * backup.span)
        taken, change = self.values.evaluate(
            floor=floor,
            margin=margin,
            max_sweeps=min(sweeps, _MOST_SWEEPS, left),
            stop_below=enough,
        )
        self._count(taken)
        return change

    def _candidates_are_few(self, backup: Backup) -> bool:
        most = _CANDIDATE_SHARE * self._mdp.num_states * (self._mdp.num_actions - 1)
        return (
            self._has_candidates
            and self.values.count_candidates(_CANDIDATE_MARGIN * backup.span) <= most
        )

    def _adapt(self, *, settled: bool) -> None:
        """Evaluate further while the backups find little that the sweeps had not."""
        if settled:
            self._sweeps = min(2 * self._sweeps, _MOST_SWEEPS)
            self._reduction *= self._reduction
        else:
            self._sweeps = max(self._sweeps // 2, _FIRST_SWEEPS)
            self._reduction = _FIRST_REDUCTION
