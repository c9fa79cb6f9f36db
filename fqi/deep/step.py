"""What environments give to an agent. P is the number of environments that run side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fqi.learning.returns import lambda_returns

Array = NDArray[Any]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Step:
    """One transition of each environment, as `learn` is given it. Every array has P rows.

    Attributes:
        observation: What the agent acted on.
        action: What it did.
        reward: What it got. On Atari this is clipped.
        next_observation: What the action led to, also at the end of an episode.
        terminated: Nothing follows. On Atari, a lost life may terminate with no `reset`.
        truncated: A time limit cut the episode off, so the value of `next_observation` counts.
        score: The reward without clipping.
        reset: The environment starts a new game after this step.
        allowed: A (P, A) mask of the actions at `observation`, or None if none is ever forbidden.
        next_allowed: The same at `next_observation`.
    """

    observation: Array
    action: Array
    reward: NDArray[np.float64]
    next_observation: Array
    terminated: Flags
    truncated: Flags
    score: NDArray[np.float64]
    reset: Flags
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


def periods_ended(step: Step, env_steps: int, period_steps: int) -> int:
    """How many periods end within a step, after which the run has taken `env_steps`."""
    return env_steps // period_steps - (env_steps - len(step.action)) // period_steps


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


def step_returns(
    steps: Sequence[Step], next_value: Array, *, discount: float, td_lambda: float
) -> Array:
    """The λ-returns of T steps of P environments, (T, P)."""
    return lambda_returns(
        np.array([step.reward for step in steps]),
        np.array([discount * ~step.terminated for step in steps]),
        next_value,
        ended=np.array([step.terminated | step.truncated for step in steps]),
        td_lambda=td_lambda,
    )
