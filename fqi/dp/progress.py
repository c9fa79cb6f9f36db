"""A line on standard error for solves that keep their user waiting."""

import time
from typing import Any

from fqi.progress_bar import progress_bar

PATIENCE_SECONDS = 2.0


class Progress:
    """Silent at first, so that a quick solve prints nothing and does not import tqdm."""

    def __init__(self, *, wanted: bool) -> None:
        self._wanted, self._start = wanted, time.monotonic()
        self._line: Any = None

    def show(self, iterations: int, measure: str, error: float, tol: float) -> None:
        waited = time.monotonic() - self._start
        if not self._wanted or waited < PATIENCE_SECONDS:
            return
        text = f"{iterations:,} iterations, {measure} {error:.1e} (tol {tol:g}), {waited:.0f} s"
        if self._line is None:
            self._line = progress_bar(text, "solving: {desc}")
        self._line.set_description_str(text, refresh=False)
        self._line.update()

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
