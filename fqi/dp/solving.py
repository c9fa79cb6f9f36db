"""Infinite-horizon values, each with a bound on its error.

Sweeps come first, since most discounted problems need only a few. A problem that they leave
unfinished goes on to linear algebra. So does any at γ = 1, where they can prove nothing.
"""

import math
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE
from fqi.cores import thread_count
from fqi.dp.arguments import checked_policy, table_shape
from fqi.dp.bounds import Bounds, Found, Tolerance
from fqi.dp.chains import IllConditionedError
from fqi.dp.direct import Direct
from fqi.dp.loops import EndlessError
from fqi.dp.progress import Progress
from fqi.dp.search import Search
from fqi.mdp import MDP, Table
from fqi.mdp.fields import label

PATIENCE_SWEEPS = 4000  # enough for any MDP at γ = 0.99
_NEARLY_ONE = 1 - 1e-9


class NotConvergedError(ValueError):
    """A solve could not prove that its values are within the tolerance."""


@dataclass(frozen=True, eq=False, kw_only=True)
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
    tol: float | None = None,
    max_iterations: int = 100_000,
    *,
    allow_unconverged: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Solution:
    """Find Q*, its values, and a policy that earns them.

    `error_bound` bounds max|q - Q*|, and is at most `tol` if that is given. By default the values
    are found to 1e-8, or to 1e-8 of the largest if that is below 1 or too large for float64 to do
    better. A solve that falls short raises `NotConvergedError`; with `allow_unconverged` it returns
    what it has instead, and `converged` is False. At γ = 1, a value that is not finite raises a
    ValueError that names its state.

    An iteration is one sweep over the states, or one policy's linear solve. A large MDP uses up to
    `threads` threads (one per core), whose number changes no bit. A long solve shows `progress` on
    standard error.
    """
    ent_wt = NON_NEGATIVE.number("ent_wt", ent_wt)
    task = _Task(mdp, None, ent_wt, tol, max_iterations, threads=threads, shown=progress)
    return task.solution(allow_unconverged=allow_unconverged)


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
    """Find the discounted values of an (S, A) policy, without entropy bonus. See `solve`."""
    policy = checked_policy(mdp, policy)
    policy = policy / policy.sum(axis=1, keepdims=True)
    task = _Task(mdp, policy, 0.0, tol, max_iterations, threads=threads, shown=progress)
    return task.solution(allow_unconverged=allow_unconverged)


class _Task:
    """The values of `policy`, or of the best policy if it is None."""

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
        table_shape(mdp)
        self._mdp, self._policy, self._ent_wt = mdp, policy, ent_wt
        self._tol = None if tol is None else POSITIVE.number("tol", tol)
        self._tolerance = Tolerance(mdp, ent_wt, self._tol)
        self._progress = Progress(COUNT.integer("max_iterations", max_iterations), shown=shown)
        self._threads = thread_count(threads)
        self._contracts = Bounds(mdp, ent_wt, None).exist

    def solution(self, *, allow_unconverged: bool) -> Solution:
        with closing(self._progress):
            found = self._find()
        cut_short = self._progress.left <= 1
        converged = self._tolerance.accepts(found, cut_short=cut_short)
        if not (converged or allow_unconverged):
            raise NotConvergedError(self._why_unconverged(found, cut_short=cut_short))
        return Solution(
            q=found.q,
            v=found.v,
            policy=found.policy,
            iterations=self._progress.iterations,
            converged=converged,
            error_bound=found.error_bound,
        )

    def _find(self) -> Found:
        if not self._contracts:
            return self._solve_directly(None)
        found = self._sweep(self._mdp, min(PATIENCE_SWEEPS, self._progress.left))
        is_slow = self._progress.iterations == PATIENCE_SWEEPS
        is_accepted = self._tolerance.accepts(found, cut_short=is_slow)
        if (is_accepted and self._tolerance.suits_every_state(found)) or not self._progress.left:
            return found
        if not is_slow and self._tol and self._tol < np.spacing(np.abs(found.v).max()):
            return found  # float64 cannot even hold the values that closely
        direct = self._solve_directly(found)
        is_closer = direct.error_bound < found.error_bound
        if is_closer or self._tolerance.accepts(direct, cut_short=False):
            return direct
        if is_slow and self._progress.left > PATIENCE_SWEEPS:
            return self._sweep(self._mdp, self._progress.left)
        return found

    def _sweep(self, mdp: MDP, iterations: int) -> Found:
        search = Search(
            mdp,
            self._policy,
            self._ent_wt,
            tolerance=self._tolerance,
            progress=self._progress,
            threads=self._threads,
        )
        with closing(search):
            return search.run(iterations)

    def _guess(self) -> Found:
        """Sweeps at a slightly lower discount, which often find the best policy cheaply."""
        if self._policy is None and not self._ent_wt:
            iterations = max(1, min(PATIENCE_SWEEPS, self._progress.left // 10))
        else:
            iterations = 1  # only to have something to show, should the rest fail
        found = self._sweep(self._mdp.replace(discount=_NEARLY_ONE), iterations)
        return found._replace(value_error=math.inf, error_bound=math.inf)

    def _solve_directly(self, before: Found | None) -> Found:
        """Go on from what sweeps found `before`, which is the result if linear algebra fails."""
        direct = Direct(self._mdp, self._tolerance, self._progress, by_row_sums=self._contracts)
        try:
            if self._mdp.discount == 1 and self._policy is None:
                direct.refuse_endless()
            before = before or self._guess()
            # Whatever overflows is caught by a check of the values or of their bound.
            with suppress(IllConditionedError), np.errstate(all="ignore"):
                if self._policy is not None:
                    return direct.following(self._policy)
                if self._ent_wt:
                    return direct.soft(self._ent_wt, before.v)
                return direct.best(before.v)
        except EndlessError as loop:
            state = label(self._mdp.state_names, loop.state)
            fix = "ent_wt 0 or " if loop.does == loop.PAYS_ENTROPY else ""
            raise ValueError(
                f"at discount 1, state {state} has no finite value: it is on a loop that "
                f"{loop.does}; use {fix}a discount below 1"
            ) from None
        return before

    def _why_unconverged(self, found: Found, *, cut_short: bool) -> str:
        if math.isfinite(found.error_bound):
            cause = f"the values may be off by {found.error_bound:.2g}"
        else:
            cause = "the error of the values has no bound"
        if cut_short:
            fix = "raise max_iterations"
        elif self._tol and math.isfinite(found.error_bound):
            fix = "float64 cannot do better for values of this size, so raise tol"
        else:
            fix = "episodes can last too long for float64, so lower the discount"
        return f"not converged after {self._progress.iterations:,} iterations: {cause}; {fix}"
