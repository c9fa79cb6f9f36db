"""Time and peak memory to load a large MDP from each kind of file: `python -m benchmarks.loading`.

Each has 5 actions and 5 successors per pair, and is loaded by a fresh process. Linux only.
With --tables, it compares tables of 2 million rows with pandas.read_csv instead.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fqi
from benchmarks import footprint, timing
from fqi.envs.datasets import read_dataset


def write_files(folder: Path, num_states: int) -> list[str]:
    """A random MDP as arrays and as a table, and a square maze of about as many cells."""
    rng = np.random.default_rng(0)
    state, action, _ = np.indices((num_states, 5, 5)).reshape(3, -1)
    listed = {
        "state": state,
        "action": action,
        "next_state": rng.integers(num_states, size=state.size),
        "prob": rng.dirichlet(np.ones(5), 5 * num_states).ravel().round(9),
    }
    reward = rng.random((num_states, 5)).round(6)
    np.savez(folder / "random.npz", reward=reward, **listed)
    pd.DataFrame(listed | {"reward": reward.repeat(5)}).to_csv(folder / "random.csv", index=False)
    cells = np.where(rng.random([math.isqrt(num_states)] * 2) < 0.2, "#", ".")
    cells[0, 0], cells[-1, -1] = "S", "R"
    (folder / "maze.txt").write_text("\n".join(map("".join, cells)))
    return ["random.npz", "random.csv", "maze.txt(noise=0.1)"]


def write_table(path: Path, num_states: int, successors: int, prefix: str) -> None:
    """2 million rows, each with its own reward. A prefix makes names of the integers."""
    rng, num_actions = np.random.default_rng(0), 2_000_000 // (num_states * successors)
    state, action, _ = np.indices((num_states, num_actions, successors)).reshape(3, -1)
    following = rng.integers(num_states, size=state.size)
    table = pd.DataFrame({"state": state, "action": action, "next_state": following})
    table = prefix + table.astype(str)
    table["probability"] = rng.dirichlet(np.ones(successors), num_states * num_actions).ravel()
    table["reward"] = rng.random(state.size).round(4)
    table.to_csv(path, index=False)


def best_times(*readers: Callable[[], object]) -> np.ndarray:
    """Each reader's least CPU time and least elapsed time in five turns."""
    times = np.empty((5, len(readers), 2))
    for turn, i in np.ndindex(times.shape[:2]):
        start = time.process_time(), time.perf_counter()
        readers[i]()
        times[turn, i] = np.subtract((time.process_time(), time.perf_counter()), start)
    return times.min(axis=0)


def compare_tables(path: Path) -> None:
    rows = []
    for num_states, successors in ((80_000, 5), (500_000, 1)):
        for kind, prefix in (("integers", ""), ("names", "s")):
            write_table(path, num_states, successors, prefix)
            as_data = partial(read_dataset, path, fqi.load_mdp(path))
            peer, *ours = best_times(
                partial(pd.read_csv, path), partial(fqi.load_mdp, path), as_data
            )
            ratios = ["{:.1f} ({:.1f})".format(*times / peer) for times in ours]
            rows.append([f"{num_states:,} {kind}", "{:.2f} s ({:.2f} s)".format(*peer), *ratios])
    timing.print_table(rows, ["States", "pandas: CPU (elapsed)", "MDP, times that", "Data set"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", action="store_true")
    if parser.parse_args().tables:
        with tempfile.TemporaryDirectory() as folder:
            compare_tables(Path(folder, "table.csv"))
        return
    rows = []
    for num_states in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            for name in write_files(Path(folder), num_states):
                seconds, peak = footprint.measure("fqi.load_mdp(sys.argv[1])", f"{folder}/{name}")
                rows.append([name, num_states, f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB"])
    timing.print_table(rows, ["File", "States", "Time", "Peak"])


if __name__ == "__main__":
    main()
