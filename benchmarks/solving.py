"""`solve` against QuantEcon and mdpsolver: `python -m benchmarks.solving [THREADS]`.

Each peer's methods that end in reasonable time are tried, and must agree with fqi. The best then
takes turns with fqi.
Building a model is never timed, on any side. QuantEcon's sparse solvers use one thread regardless.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.testing import assert_allclose
from numpy.typing import ArrayLike
from quantecon.markov import DiscreteDP

import fqi
from benchmarks import timing
from benchmarks.torch_peer import csr_matrix

SOURCES = ("grid64onehot", "garnet(states=100000, actions=5, branching=5)")
TOL, TRIALS = 1e-8, 3
_MAX_PAIRS_TO_FACTORISE = 10**5  # beyond it, exact policy iteration's LU fills in for hours

Solver = Callable[[], tuple[float, ArrayLike]]  # returns the seconds and the values


def ours(mdp: fqi.MDP, threads: int) -> tuple[float, ArrayLike]:
    start = time.perf_counter()
    solution = fqi.solve(mdp, tol=TOL, threads=threads, progress=False)
    seconds = time.perf_counter() - start
    assert solution.converged
    return seconds, solution.v


def corridor(size: int, discount: float) -> fqi.MDP:
    """Each step costs 1 until the last state, and a move forwards or back succeeds with 0.8."""
    state, action, fails = np.indices((size, 2, 2)).reshape(3, -1)
    moved = np.clip(state + 1 - 2 * action, 0, size - 1)
    successor = np.where((fails == 1) | (state == size - 1), state, moved)
    reward = np.full((size, 2), -1.0)
    reward[-1] = 0
    return fqi.MDP(state, action, successor, np.where(fails, 0.2, 0.8), reward, discount=discount)


def quantecon_methods(mdp: fqi.MDP, *, mixes_slowly: bool = False) -> dict[str, Solver]:
    state, action = np.indices(mdp.rewards.shape).reshape(2, -1)
    problem = DiscreteDP(mdp.rewards.flatten(), csr_matrix(mdp), mdp.discount, state, action)
    problem.solve("mpi", max_iter=1)  # Numba compiles

    def run(method: str, k: int = 0) -> tuple[float, ArrayLike]:
        start = time.perf_counter()
        result = problem.solve(method, epsilon=TOL, max_iter=10_000, k=k)
        return time.perf_counter() - start, result.v

    if mixes_slowly:
        return {"pi": partial(run, "pi")}
    methods = {f"mpi, k={k}": partial(run, "mpi", k) for k in (3, 5, 7, 10, 20, 40, 80)}
    methods["vi"] = partial(run, "vi")
    if mdp.rewards.size <= _MAX_PAIRS_TO_FACTORISE:
        methods["pi"] = partial(run, "pi")
    return methods


def mdpsolver_methods(mdp: fqi.MDP) -> dict[str, Solver]:
    """Over-relaxation is left out: at 1.1 it did not end on grid64."""
    import mdpsolver

    def nested(entries: np.ndarray) -> list[list[list[float]]]:
        rows = [row.tolist() for row in np.split(entries, mdp._transitions.row_start[1:-1])]
        return [rows[i : i + mdp.num_actions] for i in range(0, len(rows), mdp.num_actions)]

    probs, columns = nested(mdp._transitions.prob), nested(mdp._transitions.successor)

    def run(algorithm: str, update: str, k: int = 100) -> tuple[float, ArrayLike]:
        model = mdpsolver.model()  # afresh, since a second solve starts from the first's answer
        model.mdp(mdp.discount, mdp.rewards.tolist(), tranMatProbs=probs, tranMatColumns=columns)
        model.solve(algorithm, TOL, update, parIterLim=k, makeFinalCheck=False)
        return model.getRuntime() / 1000, model.getValueVector()

    return {
        **{f"mpi, k={k}": partial(run, "mpi", "standard", k) for k in (5, 20, 100)},
        "mpi, Gauss-Seidel": partial(run, "mpi", "gs"),
        "pi": partial(run, "pi", "standard"),
        "vi": partial(run, "vi", "standard"),
    }


def fastest(methods: dict[str, Solver], expected: ArrayLike) -> str:
    """The best of several trials, of which a method that is far behind gets only one."""
    seconds = {}
    for name, method in methods.items():
        seconds[name], values = method()
        assert_allclose(values, expected, rtol=0, atol=2 * TOL, err_msg=name)
    close = [name for name in methods if seconds[name] < 2 * min(seconds.values())]
    if len(close) == 1:
        return close[0]
    return min(close, key=lambda name: min(methods[name]()[0] for _ in range(TRIALS)))


def compare(mdp: fqi.MDP, methods: dict[str, Solver], threads: int) -> list[str]:
    best = fastest(methods, ours(mdp, threads)[1])
    theirs, mine = timing.take_turns(lambda: methods[best]()[0], lambda: ours(mdp, threads)[0])
    return [best, *map(timing.duration, (theirs, mine)), timing.ratio(theirs, mine)]


def main(threads: int = 1) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # mdpsolver reads it on import
    mdps = {source: fqi.load_mdp(source) for source in SOURCES}
    peers = {"QuantEcon": quantecon_methods, "mdpsolver": mdpsolver_methods}
    rows = [
        [name, peer, *compare(mdp, methods(mdp), threads)]
        for name, mdp in mdps.items()
        for peer, methods in peers.items()
    ]
    slow = corridor(100_000, 0.9999)
    methods = quantecon_methods(slow, mixes_slowly=True)
    rows.append(["corridor", "QuantEcon", *compare(slow, methods, threads)])
    headers = ["MDP", "Peer", "Its best method", "Peer's time", "fqi's time", "Ratio"]
    print(f"solve to {TOL:g}; threads: {threads}")
    timing.print_table(rows, headers)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
