"""Returns on sequences of steps. Time is the first axis of every array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]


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


def lambda_returns(
    reward: Numbers,
    discount: Numbers,
    next_value: Numbers,
    *,
    ended: NDArray[np.bool_],
    td_lambda: float,
) -> Numbers:
    """G_t = r_t + d_t ((1 - λ) V_{t+1} + λ G_{t+1}).

    G - V is the generalised advantage estimate (Schulman et al., 2016). `discount` d is 0 where an
    episode terminated. Where one `ended` in either way, and at the last step, the return bootstraps
    on `next_value`.
    """
    returns, following = np.empty(np.shape(reward)), next_value[-1]
    for t in reversed(range(len(reward))):
        trace = np.where(ended[t], 0, td_lambda)
        following = reward[t] + discount[t] * ((1 - trace) * next_value[t] + trace * following)
        returns[t] = following
    return returns
