"""An MDP's fields other than its transitions: each is checked, and given one type."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import COUNT, plain_array, real_array
from fqi.mdp.rounding import rescaled
from fqi.mdp.transitions import check_size


def checked_rewards(reward: ArrayLike) -> NDArray[np.float64]:
    reward = plain_array("reward", reward)
    check_size("transitions" if reward.ndim == 1 else "pairs", reward.size)
    rewards = real_array("reward", reward)
    if rewards.ndim not in (1, 2) or not rewards.size:
        raise ValueError(
            "reward must have shape (states, actions), or an entry per transition, "
            f"not shape {rewards.shape}"
        )
    return rewards


def checked_initial(initial: ArrayLike | None, num_states: int) -> NDArray[np.float64]:
    if initial is None:
        return np.full(num_states, 1 / num_states)
    initial = real_array("initial", initial, (num_states,))
    if (bad := np.flatnonzero(~(initial >= 0))).size:
        raise ValueError(f"initial, state {bad[0]}: {initial[bad[0]]} is not a probability")
    group, wanted = np.zeros(num_states, dtype=int), np.ones(1, dtype=bool)
    return rescaled(initial.copy(), group, wanted, lambda _: "the initial probabilities")


def checked_features(features: ArrayLike, num_states: int) -> NDArray[np.float32]:
    features = real_array("features", features)
    if features.ndim != 2 or len(features) != num_states or not features.size:
        raise ValueError(f"features must have shape ({num_states}, D), not {features.shape}")
    if (bad := np.argwhere(~(np.abs(features) <= np.finfo(np.float32).max))).size:
        s, d = bad[0]
        raise ValueError(f"state {s}: feature {d} is {features[s, d]}, not a finite float32")
    return features.astype(np.float32)


def checked_names(kind: str, names: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    # A list is not made an array of text, which would pad every name to the longest.
    shape = np.shape(names if isinstance(names, np.ndarray) else np.array(names, dtype=object))
    if shape != (count,):
        raise ValueError(f"{kind} must list {count} names, not have shape {shape}")
    if set(map(type, names)) == {str}:
        return tuple(names)
    return tuple(n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names)


def label(names: Sequence[str] | None, index: int) -> str:
    """A state or an action, for messages."""
    return repr(names[index]) if names else str(index)


def checked_grid_shape(shape: Sequence[int] | None, num_states: int) -> tuple[int, ...] | None:
    if shape is None:
        return None
    height, width = (COUNT.integer("grid_shape", n) for n in real_array("grid_shape", shape, (2,)))
    if height * width != num_states:
        raise ValueError(f"grid_shape {height} x {width} does not match the {num_states} states")
    return height, width
