"""The count of a solve's iterations, and a line on standard error if it keeps its user waiting."""

import time
from typing import Any

from fqi.progress_bar import progress_bar

PATIENCE_SECONDS = 2.0


class Progress:
    """Silent at first, so that a quick solve prints nothing and does not import tqdm."""

    def __init__(self, most: int, *, shown: bool) -> None:
        self.iterations, self._most = 0, most
        self._shown, self._start = shown, time.monotonic()
        self._line: Any = None

    @property
    def left(self) -> int:
        return self._most - self.iterations

    def count(self, iterations: int, measure: str, value: float) -> None:
        self.iterations += iterations
        waited = time.monotonic() - self._start
        if not self._shown or waited < PATIENCE_SECONDS:
            return
        text = f"{self.iterations:,} iterations, {measure} {value:.1e}, {waited:.0f} s"
        if self._line is None:
            self._line = progress_bar(text, "solving: {desc}")
        self._line.set_description_str(text, refresh=False)
        self._line.update()

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
