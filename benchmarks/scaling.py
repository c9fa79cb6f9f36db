"""How solving grows with the number of states: `python -m benchmarks.scaling`. Linux only.

A fresh process loads a random MDP, of 5 actions and 5 successors, from a .npz file and solves it.
The peak memory covers both, and Python itself. The first solve also lays the transitions out.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

import fqi
from fqi.cores import usable_cores

SIZES = (100_000, 300_000, 1_000_000)

_MEASURE = """
import pathlib, sys, timeit
import fqi

def solve(threads):
    assert fqi.solve(mdp, threads=threads, progress=False).converged

start = timeit.default_timer()
mdp = fqi.load_mdp(sys.argv[1])
print(timeit.default_timer() - start, timeit.timeit(lambda: solve(1), number=1))
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
for threads in (1, None):
    print(min(timeit.repeat(lambda: solve(threads), number=1, repeat=5)))
"""


def measure(num_states: int, path: Path) -> list[str]:
    mdp = fqi.load_mdp(f"garnet(states={num_states}, actions=5, branching=5)")
    np.savez(path, reward=mdp.rewards, **mdp._transitions.listed(mdp.num_actions))
    output = subprocess.check_output([sys.executable, "-c", _MEASURE, path])
    load, first, kibibytes, alone, together = map(float, output.split())
    times = [f"{seconds:.3g} s" for seconds in (load, first, alone, together)]
    return [f"{num_states:,}", *times, f"{kibibytes * 1024e-9:.2f} GB"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(size, Path(folder, "random.npz")) for size in SIZES]
    headers = ["States", "Load", "First solve", "Best, 1 thread", f"Best, {usable_cores()}", "Peak"]
    print(tabulate(rows, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
