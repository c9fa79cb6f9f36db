"""Returns on sequences of steps. Time is the first axis of every array."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def n_step_values(
    reward: Numbers, next_value: Numbers, *, ended: NDArray[np.bool_], discount: float, n_steps: int
) -> Numbers:
    """What follows each step in its n-step return, which is then G_t = r_t + γ times this.

    It is r_{t+1} + ... + γ^{n-2} r_{t+n-1} + γ^{n-1} V(s_{t+n}). The sum stops at a step that has
    `ended` its episode, as the last one must have. `next_value` is V(s_{t+1}), and 0 after an end.
    """
    following = next_value
    for _ in range(n_steps - 1):
        one_more = np.roll(reward + discount * following, -1, axis=0)
        following = np.where(ended, next_value, one_more)
    return following
