"""When a projection ends before its last step."""

import math
from dataclasses import dataclass


@dataclass
class Monitor:
    """One projection's progress. It outlives refreshes of the weights, which restart nothing.

    After `min_steps`, the projection stops at a loss of at most `atol`, or at one that changed by
    at most `rtol` of the last. The defaults never stop it. A loss that is not finite always does.
    fit_network in _core/mlp.hpp applies the same rule to these fields.
    """

    atol: float = -math.inf
    rtol: float = -math.inf
    min_steps: int = 0
    steps: int = 0
    loss: float = math.nan
    stopped: bool = False

    def record(self, loss: float) -> None:
        """Count a step, whose loss was measured before its update."""
        previous, self.loss = self.loss, loss
        self.steps += 1
        settled = loss <= self.atol or abs(loss - previous) <= self.rtol * previous
        self.stopped = not math.isfinite(loss) or (settled and self.steps >= self.min_steps)
