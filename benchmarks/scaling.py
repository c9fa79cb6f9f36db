"""How solving grows with the number of states: `python -m benchmarks.scaling`. Linux only.

The MDPs are random, with 5 actions and 5 successors. The peak memory is that of a fresh process
that loads one from a .npz file and solves it.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import fqi
from benchmarks import footprint, timing
from fqi.system import usable_cores

SIZES = (100_000, 300_000, 1_000_000)


def measure(num_states: int, path: Path) -> list[str]:
    mdp = fqi.load_mdp(f"garnet(states={num_states}, actions=5, branching=5)")
    np.savez(path, reward=mdp.rewards, **mdp._transitions.listed(mdp.num_actions))
    _, peak = footprint.measure("assert fqi.solve(fqi.load_mdp(sys.argv[1])).converged", path)
    solves = [partial(fqi.solve, mdp, threads=n, progress=False) for n in (1, None)]
    times = timing.take_turns(*map(timing.timer, solves), rounds=5)
    return [f"{num_states:,}", *map(timing.duration, times), f"{peak / 1e9:.2f} GB"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(size, Path(folder, "random.npz")) for size in SIZES]
    timing.print_table(rows, ["States", "1 thread", f"{usable_cores()} threads", "Peak"])


if __name__ == "__main__":
    main()
