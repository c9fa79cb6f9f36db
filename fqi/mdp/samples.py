"""Transitions that were observed, as opposed to the probabilities that an MDP lists."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Numbers = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Samples:
    """N transitions (s, a, r, s'), each field (N,). A `next_state` of -1 ended its episode."""

    state: Indices
    action: Indices
    reward: Numbers
    next_state: Indices

    def __len__(self) -> int:
        return len(self.state)
