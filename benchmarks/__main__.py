"""Time each case and print a table. The two sides take turns, so that noise hits both alike."""

import statistics
import sys
import timeit
from collections.abc import Callable

from tabulate import tabulate

from benchmarks import footprint
from benchmarks.cases import CASES, Case
from fqi import _core

ROUNDS, ROUND_SECONDS = 9, 0.1


def compare(case: Case) -> list[str]:
    """Median times, and the median and range of the rounds' ratios."""
    timers = [_timer(call, case.units) for call in (case.ours, case.peer)]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    ours, peer = (_readable(statistics.median(side)) for side in zip(*rounds, strict=True))
    ratios = [theirs / mine for mine, theirs in rounds]
    ratio = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    return [case.peer_name, peer, ours, ratio]


def _timer(call: Callable[[], object], units: int) -> Callable[[], float]:
    calls = max(1, round(ROUND_SECONDS / timeit.timeit(call, number=1)))
    return lambda: timeit.timeit(call, number=calls) / calls / units


def _readable(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def main(word: str = "") -> None:
    print(f"instruction set: {_core.simd.active()}\n")
    rows = [[name, *compare(make())] for name, make in CASES.items() if word in name]
    print(tabulate(rows, ["Work", "Peer", "Peer's time", "fqi's time", "Ratio"], tablefmt="github"))
    if not word:
        print(f"\nimport fqi: {footprint.import_seconds():.2f} s")
        print(f"peak memory of a fused run on grid64: {footprint.peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:2])
