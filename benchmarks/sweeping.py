"""Two workers against one: `python -m benchmarks.sweeping [ITERATIONS]`. It needs two idle cores.

Each time is that of a whole `fqi sweep` of 12 runs, with its start-up and its summary. The order
is 1, 2, 2, 1, so that a drift in the machine's speed hits both alike.
"""

import statistics
import subprocess
import sys
import tempfile
import time

from tabulate import tabulate

from fqi import _core

_SWEEP = "sweep --env grid16randomobs grid16onehot cliffwalk --wscheme uniform --seed 0 1 2 3"


def sweep_seconds(workers: int, iterations: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--out", out, "--workers", str(workers), "--iterations", iterations]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fqi", *_SWEEP.split(), *flags], check=True, capture_output=True
        )
        return time.perf_counter() - start


def main(iterations: str = "120") -> None:
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for workers in (1, 2, 2, 1):
        seconds[workers].append(sweep_seconds(workers, iterations))
    alone = statistics.mean(seconds[1])
    rows = [
        [workers, ", ".join(f"{x:.1f} s" for x in times), f"{alone / statistics.mean(times):.2f}x"]
        for workers, times in seconds.items()
    ]
    print(f"instruction set: {_core.simd.active()}; {iterations} iterations a run\n")
    print(tabulate(rows, ["Workers", "Times", "Speed-up"], tablefmt="github"))


if __name__ == "__main__":
    main(*sys.argv[1:2])
