"""Infinite-horizon values, each with a bound on its error.

Modified policy iteration comes first, since most discounted problems need only a few sweeps. A
problem that they leave unfinished goes on to the linear algebra of direct.py. So does any at γ = 1,
where sweeps can prove nothing.
"""

import math
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi import _core
from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE
from fqi.dp.bounds import OVERFLOW, TIE, Backup, Bounds, Estimate, Progress, Tolerance
from fqi.dp.chains import IllConditionedError
from fqi.dp.choices import EndlessError
from fqi.dp.direct import DirectSolver
from fqi.dp.operators import checked_policy, table_shape
from fqi.mdp import MDP, Table
from fqi.mdp.transitions import label
from fqi.system import thread_count

PATIENCE_SWEEPS = 4000  # enough for any MDP at γ = 0.99
_NEARLY_ONE = 1 - 1e-9

# These tune modified policy iteration, and bear only on its speed.
_FAST = 0.8  # what a backup may leave of the residual's span
_FIRST_SWEEPS, _MOST_SWEEPS = 8, 512  # of a round
_FIRST_REDUCTION = 0.25  # of that span, which a round's sweeps aim for
_CANDIDATE_MARGIN = 0.7  # as a share of that span
_CANDIDATE_SHARE = 0.25  # of the actions that the policy leaves out; more would cost too much
_CANDIDATE_SWEEPS = 8  # times as many, since they improve the policy too
_STALLED_ROUNDS = 8


class NotConvergedError(ValueError):
    """A solve could not prove that its values are within the tolerance."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """What `solve` or `evaluate_policy` found.

    Attributes:
        q: The Q-values, (S, A), with -inf at forbidden pairs.
        v: The state values, (S,).
        policy: A policy that earns them, as each action's probability, (S, A).
        iterations: How many sweeps and linear solves it took.
        converged: Whether the values are within the tolerance.
        error_bound: A bound on the largest error in `q`, rounding included.
    """

    q: Table
    v: NDArray[np.float64]
    policy: Table
    iterations: int
    converged: bool
    error_bound: float


def solve(
    mdp: MDP,
    ent_wt: float = 0.0,
    tol: float | None = None,
    max_iterations: int = 100_000,
    *,
    allow_unconverged: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Solution:
    """Find Q*, its values, and a policy that earns them.

    Args:
        mdp: The MDP. Its horizon is not used; for that, see `solve_horizon`.
        ent_wt: The entropy weight α. At 0, the backup takes a plain max.
        tol: The largest error to allow in `q`. By default the values are found to 1e-8, or to 1e-8
            of the largest if that is below 1 or too large for float64 to do better.
        max_iterations: The most iterations to take. One is a sweep over the states, or one policy's
            linear solve.
        allow_unconverged: Whether to return values that fall short of the tolerance. Their
            `converged` is then False.
        threads: The most threads that a large MDP may use. The default is one per core. The number
            changes no bit of the result.
        progress: Whether a long solve shows its progress on standard error.

    Returns:
        The solution, whose `error_bound` bounds max|q - Q*|.

    Raises:
        NotConvergedError: The values fall short of the tolerance.
        ValueError: At γ = 1, the value of the state that it names is not finite.

    Example:
        >>> loop = fqi.MDP([0], [0], [0], [1], reward=[[1]], discount=0.9)
        >>> fqi.solve(loop).v.round(6)
        array([10.])
    """
    ent_wt = NON_NEGATIVE.number("ent_wt", ent_wt)
    solver = _Solver(mdp, None, ent_wt, tol, max_iterations, threads=threads, shown=progress)
    return solver.solution(allow_unconverged=allow_unconverged)


def evaluate_policy(
    mdp: MDP,
    policy: ArrayLike,
    *,
    tol: float | None = None,
    max_iterations: int = 100_000,
    allow_unconverged: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Solution:
    """Find the discounted values of a policy, without entropy bonus.

    Args:
        mdp: The MDP.
        policy: Each action's probability in each state, (S, A).
        tol: The largest error to allow in `q`. The default is that of `solve`.
        max_iterations: The most sweeps and linear solves to take.
        allow_unconverged: Whether to return values that fall short of the tolerance.
        threads: The most threads to use. The default is one per core.
        progress: Whether a long solve shows its progress on standard error.

    Returns:
        The policy's Q and V, with a bound on their error.

    Raises:
        NotConvergedError: The values fall short of the tolerance.
        ValueError: At γ = 1, the value of the state that it names is not finite.
    """
    policy = checked_policy(mdp, policy)
    policy = policy / policy.sum(axis=1, keepdims=True)
    solver = _Solver(mdp, policy, 0.0, tol, max_iterations, threads=threads, shown=progress)
    return solver.solution(allow_unconverged=allow_unconverged)


class _Solver:
    """Chooses the methods for the values of `policy`, or of the best policy if it is None."""

    def __init__(
        self,
        mdp: MDP,
        policy: Table | None,
        ent_wt: float,
        tol: float | None,
        max_iterations: int,
        *,
        threads: int | None,
        shown: bool,
    ) -> None:
        table_shape(mdp)  # refuses what is no MDP
        self._mdp, self._policy, self._ent_wt = mdp, policy, ent_wt
        self._tol = None if tol is None else POSITIVE.number("tol", tol)
        self._tolerance = Tolerance(mdp, ent_wt, self._tol)
        self._progress = Progress(COUNT.integer("max_iterations", max_iterations), shown=shown)
        self._threads = thread_count(threads)
        self._contracts = Bounds(mdp, ent_wt, None).contracts

    def solution(self, *, allow_unconverged: bool) -> Solution:
        with closing(self._progress):
            estimate = self._find()
        cut_short = self._progress.left <= 1
        converged = self._tolerance.accepts(estimate, cut_short=cut_short)
        if not (converged or allow_unconverged):
            raise NotConvergedError(self._why_unconverged(estimate, cut_short=cut_short))
        return Solution(
            q=estimate.q,
            v=estimate.v,
            policy=estimate.policy,
            iterations=self._progress.iterations,
            converged=converged,
            error_bound=estimate.error_bound,
        )

    def _find(self) -> Estimate:
        if not self._contracts:
            return self._solve_directly(None)
        estimate = self._sweep(self._mdp, min(PATIENCE_SWEEPS, self._progress.left))
        is_slow = self._progress.iterations == PATIENCE_SWEEPS
        is_accepted = self._tolerance.accepts(estimate, cut_short=is_slow)
        if is_accepted and self._tolerance.suits_every_state(estimate):
            return estimate
        if not self._progress.left:
            return estimate
        if not is_slow and self._tol and self._tol < np.spacing(np.abs(estimate.v).max()):
            return estimate  # float64 cannot even hold the values that closely
        direct = self._solve_directly(estimate)
        is_closer = direct.error_bound < estimate.error_bound
        if is_closer or self._tolerance.accepts(direct, cut_short=False):
            return direct
        if is_slow and self._progress.left > PATIENCE_SWEEPS:
            return self._sweep(self._mdp, self._progress.left)
        return estimate

    def _sweep(self, mdp: MDP, iterations: int) -> Estimate:
        method = _ModifiedPolicyIteration(
            mdp,
            self._policy,
            self._ent_wt,
            tolerance=self._tolerance,
            progress=self._progress,
            threads=self._threads,
        )
        with closing(method):
            return method.run(iterations)

    def _guess(self) -> Estimate:
        """Sweeps at a slightly lower discount, which often find the best policy cheaply."""
        if self._policy is None and not self._ent_wt:
            iterations = max(1, min(PATIENCE_SWEEPS, self._progress.left // 10))
        else:
            iterations = 1  # only to have something to show, should the rest fail
        estimate = self._sweep(self._mdp.replace(discount=_NEARLY_ONE), iterations)
        return estimate._replace(value_error=math.inf, error_bound=math.inf)

    def _solve_directly(self, before: Estimate | None) -> Estimate:
        """Go on from what sweeps found `before`, which is the result if linear algebra fails."""
        direct = DirectSolver(
            self._mdp, self._tolerance, self._progress, by_row_sums=self._contracts
        )
        try:
            if self._mdp.discount == 1 and self._policy is None:
                direct.refuse_endless()
            before = before or self._guess()
            # Whatever overflows is caught by a check of the values or of their bound.
            with suppress(IllConditionedError), np.errstate(all="ignore"):
                if self._policy is not None:
                    return direct.evaluate(self._policy)
                if self._ent_wt:
                    return direct.soft(self._ent_wt, before.v)
                return direct.best(before.v)
        except EndlessError as loop:
            state = label(self._mdp.state_names, loop.state)
            fix = "ent_wt 0 or " if loop.cause == loop.PAYS_ENTROPY else ""
            raise ValueError(
                f"at discount 1, state {state} has no finite value: it is on a loop that "
                f"{loop.cause}; use {fix}a discount below 1"
            ) from None
        return before

    def _why_unconverged(self, estimate: Estimate, *, cut_short: bool) -> str:
        if math.isfinite(estimate.error_bound):
            cause = f"the values may be off by {estimate.error_bound:.2g}"
        else:
            cause = "the error of the values has no bound"
        if cut_short:
            fix = "raise max_iterations"
        elif self._tol and math.isfinite(estimate.error_bound):
            fix = "float64 cannot do better for values of this size, so raise tol"
        else:
            fix = "episodes can last too long for float64, so lower the discount"
        return f"not converged after {self._progress.iterations:,} iterations: {cause}; {fix}"


class _ModifiedPolicyIteration:
    """Sweeps towards the values of `policy`, or of the best policy if it is None.

    Each round is one backup of every pair, which bounds the error, and then cheaper sweeps over the
    Markov chain of that backup's policy. Action elimination leaves a few candidates, which are
    tried in the sweeps too. The first round shifts V to a lower bound with TV ≥ V, and later ones
    keep it one. The error bound rests on the last backup alone.
    """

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
        self._left = 0
        self._values = _core.dp.Values(
            mdp._dynamics, mdp.rewards, policy, ent_wt=ent_wt, threads=threads
        )

    def run(self, iterations: int) -> Estimate:
        """Go as far as rounding and the iterations allow. The last step is always a backup."""
        self._left = iterations
        last = self._iterate()
        if not self._is_over():
            self._values.recentre()
            self._bounds.recentre(last.size)
            self._base = last.size
            self._iterate()
        q = np.empty(table_shape(self._mdp))
        v = np.empty(self._mdp.num_states)
        policy = np.empty_like(q)
        self._values.finish(q, v, policy)
        # What a tie gives up in one step, a policy may give up in every step.
        affordable = self._tolerance.aim(self._size) * (1 - self._mdp.discount)
        if self._shares_ties and TIE * self._size > affordable:
            gap = np.maximum(affordable, 8 * np.spacing(np.abs(v)))
            tied = (policy > 0) & (q >= (v - gap)[:, None])
            policy = tied / np.einsum("sa->s", tied, dtype=np.float64)[:, None]
        return Estimate(q, v, policy, self._value_error, self._error_bound)

    def close(self) -> None:
        self._values.close()

    def _is_over(self) -> bool:
        return self._is_met or self._left <= 0

    def _count(self, iterations: int) -> None:
        self._left -= iterations
        self._progress.count(iterations, "error bound", self._error_bound)

    def _back_up(self) -> Backup:
        backup = Backup(*self._values.back_up())
        reward_size = self._values.reward_size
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

    def _iterate(self) -> Backup:
        """Go on until the solve is over, or rounding hides what is left of the residual."""
        gain = self._bounds.gain
        if not gain:
            return self._back_up()
        backup = self._value_iteration()
        # V* ≥ V + floor / (1 - γ), if an episode's end counts as a state whose change is 0.
        floor = min(backup.low, 0) if self._mdp._transitions.end_prob.any() else backup.low
        least, stalled = math.inf, 0
        while not self._is_over():
            noise = self._bounds.noise(backup, self._values.reward_size)
            is_stalled = least <= backup.residual <= (gain + 2) * noise
            stalled = stalled + 1 if is_stalled else 0
            least = min(least, backup.residual)
            if backup.residual <= noise or stalled == _STALLED_ROUNDS:
                break
            change = self._evaluate(backup, floor, enough=max(self._enough(), noise / 2))
            floor = 0
            backup = self._back_up()
            self._adapt(settled=backup.residual <= 2 * change)
        return backup

    def _value_iteration(self) -> Backup:
        """Plain backups, while the policy is in flux and they shrink the span fast."""
        backup, before = self._back_up(), math.inf
        while (
            self._improves and not self._is_over() and self._enough() < backup.span < _FAST * before
        ):
            if self._candidates_are_few(backup):
                break
            self._values.accept()
            before = backup.span
            backup = self._back_up()
        return backup

    def _evaluate(self, backup: Backup, floor: float, *, enough: float) -> float:
        """Take a round's sweeps, and return the last one's change."""
        left = self._left - 1
        if not left:
            self._values.accept()
            return backup.residual
        if self._candidates_are_few(backup):
            margin = _CANDIDATE_MARGIN * backup.span
            sweeps = _CANDIDATE_SWEEPS * self._sweeps
        else:
            margin = 0
            sweeps = self._sweeps
            enough = max(enough, self._reduction * backup.span)
        taken, change = self._values.evaluate(
            floor=floor,
            margin=margin,
            max_sweeps=min(sweeps, _MOST_SWEEPS, left),
            stop_below=enough,
        )
        self._count(taken)
        return change

    def _candidates_are_few(self, backup: Backup) -> bool:
        if not self._has_candidates:
            return False
        most = _CANDIDATE_SHARE * self._mdp.num_states * (self._mdp.num_actions - 1)
        return self._values.count_candidates(_CANDIDATE_MARGIN * backup.span) <= most

    def _adapt(self, *, settled: bool) -> None:
        """Evaluate further while the backups find little that the sweeps had not."""
        if settled:
            self._sweeps = min(2 * self._sweeps, _MOST_SWEEPS)
            self._reduction *= self._reduction
        else:
            self._sweeps = max(self._sweeps // 2, _FIRST_SWEEPS)
            self._reduction = _FIRST_REDUCTION
