"""Time and peak memory to load a large MDP from each kind of file: `python -m benchmarks.loading`.

Each has 5 actions and 5 successors per pair, and is loaded by a fresh process. Linux only.
"""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

_LOAD = """
import pathlib, sys, time
import fqi
start = time.perf_counter()
fqi.load_mdp(sys.argv[1])
seconds = time.perf_counter() - start
print(seconds, pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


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


def main() -> None:
    rows = []
    for num_states in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            for name in write_files(Path(folder), num_states):
                output = subprocess.check_output([sys.executable, "-c", _LOAD, f"{folder}/{name}"])
                seconds, kibibytes = map(float, output.split())
                rows.append([name, num_states, f"{seconds:.1f} s", f"{kibibytes * 1024e-9:.2f} GB"])
    print(tabulate(rows, ["File", "States", "Time", "Peak"], tablefmt="github", intfmt=","))


if __name__ == "__main__":
    main()
