"""The values of one policy, V = r + γPV, by sparse linear algebra.

An LU factorisation takes no longer if the chain mixes slowly, but it fills in unless the graph is
narrow, as a corridor or a grid is. A wide graph tends to mix fast, and gets BiCGSTAB instead.
Either only proposes corrections to a residual that is found in `long double`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fqi.dp.bounds import OVERFLOW
from fqi.dp.choices import WIDE_ROUNDOFF, Choices, Doubles, Wide, strong_components

_ALWAYS_NARROW = 500
_WORK_PER_ENTRY = 1000  # what the densest part of a factorisation may cost
_KRYLOV_TOLERANCE, _KRYLOV_STEPS = 1e-10, 600
_LEAST_REDUCTION = 1e-3  # of the residual, for those steps to have been of use
_MOST_REFINEMENTS = 60
_USABLE_ERROR = 1e-6  # relative to the values

Solver = Callable[[Doubles], Doubles]


class IllConditionedError(Exception):
    """The chain lingers for so long that its equations cannot be solved."""


class Chain:
    """The policy that takes each pair with its probability in `shares`, (K,). It must end."""

    def __init__(self, choices: Choices, shares: Doubles) -> None:
        from scipy import sparse

        self._choices, self._shares = choices, shares
        self.leaving: Doubles = choices.total(shares * choices.leaving)
        if not self.leaving.all():
            raise IllConditionedError
        # Where the chain goes when it leaves a state.
        jumps = choices.mixed(shares)
        jumps.data *= choices.discount
        jumps.data /= np.repeat(self.leaving, np.diff(jumps.indptr))
        matrix = sparse.eye_array(choices.num_states, format="csr") - jumps
        self._solve = _solver(matrix)

    def mean(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """From (K,) to (N,)."""
        return self._choices.total(self._shares * numbers)

    def values(self, reward: Wide) -> tuple[Wide, Wide]:
        """V for a `reward` per pair, by iterative refinement, and the last step that it took."""
        choices = self._choices.with_rewards(reward)
        error = math.inf
        v = self._correction(self.mean(reward))
        size = float(np.abs(v).max())
        if not math.isfinite(4 * size):
            raise ValueError(OVERFLOW)
        for _ in range(_MOST_REFINEMENTS):
            step = self._correction(self.mean(choices.advantage(v).value))
            v += step
            before, error = error, float(np.abs(step).max())
            if error <= 4 * WIDE_ROUNDOFF * size or error > before / 2:
                break
        if error > _USABLE_ERROR * size:
            raise IllConditionedError
        return v, step

    def _correction(self, residual: Wide) -> Wide:
        """Roughly the values, if each state paid its `residual`."""
        scaled = residual / self.leaving
        size = np.abs(scaled).max()
        if not size < np.finfo(np.float64).max:
            raise ValueError(OVERFLOW)
        if not size:
            return scaled
        step: Wide = size * self._solve((scaled / size).astype(np.float64)).astype(np.longdouble)
        if not np.isfinite(step).all():
            raise IllConditionedError
        return step


def _solver(matrix: Any) -> Solver:
    """A factorisation if the graph is narrow, and BiCGSTAB if it is wide."""
    size = matrix.shape[0]
    if size <= _ALWAYS_NARROW:
        return _factorise(matrix, "MMD_AT_PLUS_A")
    graph = (abs(matrix) + abs(matrix.T)).tocsr()
    # A hub, such as a start that every state falls back to, does no harm if it is eliminated last.
    plain = np.flatnonzero(np.diff(graph.indptr) <= 10 * math.sqrt(size))
    hubs = size - plain.size
    width = hubs + _width(graph[plain][:, plain]) if plain.size else hubs
    if width > _ALWAYS_NARROW and width**3 > _WORK_PER_ENTRY * matrix.nnz:
        return _krylov(matrix)
    # Minimum degree finds the better order, but only COLAMD sets hubs aside.
    return _factorise(matrix, "COLAMD" if hubs else "MMD_AT_PLUS_A")


def _width(graph: Any) -> int:
    """The most states that are open at once, in a good order. Those are what fills in."""
    from scipy.sparse import csgraph

    place = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    opened_at = np.minimum.reduceat(place[graph.indices], graph.indptr[:-1])
    return int(np.cumsum(np.bincount(opened_at, minlength=place.size) - 1).max())


def _factorise(matrix: Any, order: str) -> Solver:
    """The matrix is diagonally dominant, so it needs no pivoting."""
    from scipy.sparse.linalg import splu

    try:
        factors = splu(
            matrix.tocsc(),
            permc_spec=order,
            diag_pivot_thresh=0,
            relax=1,
            panel_size=4,
            options={"SymmetricMode": True},
        )
    except RuntimeError:  # "Factor is exactly singular"
        raise IllConditionedError from None
    solve: Solver = factors.solve
    return solve


def _krylov(matrix: Any) -> Solver:
    """Preconditioned by a sweep against the flow, which alone solves a chain without loops."""
    from scipy import sparse

    order = _against_the_flow(matrix)
    ordered = matrix[order][:, order]
    forwards = sparse.tril(ordered)
    # Along a corridor with slips, a sweep's news fades, unless each step back counts as staying.
    lumped = forwards + sparse.diags_array(sparse.triu(ordered, 1).sum(axis=1))
    sweeps = [_factorise(forwards, "NATURAL")]
    with suppress(IllConditionedError):
        sweeps.append(_factorise(lumped, "NATURAL"))

    def solve(b: Doubles) -> Doubles:
        x = np.empty_like(b)
        while sweeps:
            with suppress(IllConditionedError):
                x[order] = sweeps[0](_bicgstab(lambda y: ordered @ sweeps[0](y), b[order]))
                return x
            del sweeps[0]
        raise IllConditionedError

    return solve


def _bicgstab(apply: Solver, b: Doubles) -> Doubles:
    """Solve apply(x) = b (van der Vorst, 1992).

    SciPy's takes b as the shadow residual, which breaks down if only a goal pays, and its inner
    products depend on the number of BLAS threads.
    """

    def dot(x: Doubles, y: Doubles) -> np.float64:
        return np.float64(np.einsum("i,i->", x, y))

    shadow = np.random.default_rng(0).random(b.size)
    x, residual, direction = np.zeros_like(b), b, b
    rho, enough = dot(shadow, b), _KRYLOV_TOLERANCE**2 * dot(b, b)
    for _ in range(_KRYLOV_STEPS):
        moved = apply(direction)
        alpha = rho / dot(shadow, moved)
        x = x + alpha * direction
        residual = residual - alpha * moved
        if not dot(residual, residual) > enough:
            break
        turned = apply(residual)
        omega = dot(turned, residual) / dot(turned, turned)
        x = x + omega * residual
        residual = residual - omega * turned
        if not dot(residual, residual) > enough:
            break
        before, rho = rho, dot(shadow, residual)
        direction = residual + rho / before * alpha / omega * (direction - omega * moved)
    if not dot(residual, residual) < _LEAST_REDUCTION**2 * dot(b, b):
        raise IllConditionedError
    return x


def _against_the_flow(matrix: Any) -> NDArray[np.int64]:
    """The states after their successors, as far as loops allow."""
    from scipy import sparse
    from scipy.sparse import csgraph

    group, edges = strong_components(matrix), matrix.tocoo()
    inner = group[edges.row] == group[edges.col]
    row, column = edges.row[inner].astype(np.int32), edges.col[inner].astype(np.int32)
    by_leak = np.lexsort((-np.bincount(row, edges.data[inner]), group))
    leakiest = by_leak[np.unique(group[by_leak], return_index=True)[1]]
    backwards = sparse.csr_array((np.ones(row.size), (column, row)), shape=matrix.shape)
    return np.lexsort((csgraph.dijkstra(backwards, indices=leakiest, min_only=True), group))
