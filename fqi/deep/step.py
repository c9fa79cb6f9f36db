"""What environments give to an agent. P is the number of environments that run side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Step:
    """One transition of each environment. Every array has P rows.

    `next_observation` is the one that the action led to, also at the end of an episode.
    On Atari, `reward` is clipped and `score` is not, and a lost life may terminate with no `reset`.
    """

    observation: Array
    action: Array
    reward: NDArray[np.float64]
    next_observation: Array
    terminated: Flags  # nothing follows
    truncated: Flags  # cut off by a time limit, so the value of next_observation still counts
    score: NDArray[np.float64]
    reset: Flags  # the environment starts a new game after this step
    # (P, A) masks of the actions at each of the two observations; None if none is ever forbidden
    allowed: Flags | None = None
    next_allowed: Flags | None = None


class Environments(Protocol):
    """Environments that start again by themselves. `observation` is what to act on next."""

    observation: Array
    allowed: Flags | None  # at that observation
    steps_per_second: float  # at which a person would watch them

    def step(self, action: Array) -> Step: ...

    def render(self) -> NDArray[np.uint8]:
        """The first environment as an RGB image, if they were made for that."""

    def close(self) -> None: ...


def joined(steps: Sequence[Step], *names: str) -> list[Array]:
    """Each of these arrays with the rows of all the steps, in order."""
    return [np.concatenate([getattr(step, name) for step in steps]) for name in names]


def with_last_observations(observation: Array, reset: Flags, info: dict[str, Any]) -> Array:
    """Put each ended episode's last observation in the place of the next one's first."""
    if not reset.any():
        return observation
    true_next = observation.copy()
    for i in np.flatnonzero(reset):
        true_next[i] = info["final_obs"][i]
    return true_next
