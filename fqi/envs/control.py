"""Classic control on a grid: step from a cell's lower corner, then round down to a cell."""

import numpy as np
from numpy.typing import NDArray

from fqi.envs.building import deterministic_mdp
from fqi.mdp import MDP

_JUST_INSIDE = 1e-8  # keeps a clipped value in the last cell


def _cell(value: NDArray[np.float64], low: float, step: float) -> NDArray[np.int64]:
    return np.floor((value - low) / step).astype(np.int64)


def pendulum() -> MDP:
    """State i + 32j has angle -π + 2πi/32 and velocity -4 + j/4. Five torques run from -3 to 3."""
    cells, angle_step, velocity_step, dt = 32, 2 * np.pi / 32, 0.25, 0.05
    j, i = np.divmod(np.arange(cells * cells)[:, None], cells)
    angle, velocity = -np.pi + angle_step * i, -4 + velocity_step * j
    torque = np.linspace(-3, 3, 5)

    next_velocity = velocity + dt * (15 * np.sin(angle) + 3 * torque)
    next_angle = angle + dt * next_velocity
    next_i = _cell(next_angle, -np.pi, angle_step) % cells
    next_j = _cell(np.clip(next_velocity, -4, 4 - _JUST_INSIDE), -4, velocity_step)

    cost = angle**2 + 0.1 * velocity**2 + 0.001 * torque**2
    return deterministic_mdp(
        next_i + cells * next_j,
        1 - cost / (np.pi**2 + 1.609),
        start=12 + cells * 16,
        features=np.hstack([np.cos(angle), np.sin(angle), velocity]),
        horizon=50,
    )


def mountain_car() -> MDP:
    """State i + 56j has position -1.2 + 1.75i/56 and velocity -.06 + .12j/32.

    An action lasts three ticks. From position .5 on, any action pays 10 and leads to a last state
    that loops. Its features are those of its number, far from the goal: beside the goal, a network
    would give it the goal's value, which would then feed on itself and diverge.
    """
    columns, rows, left, right, top_speed = 56, 32, -1.2, 0.55, 0.06
    position_step, velocity_step = 1.75 / columns, 0.12 / rows
    j, i = np.divmod(np.arange(columns * rows)[:, None], columns)
    position, velocity = left + position_step * i, -top_speed + velocity_step * j

    x, v = position, velocity
    for _ in range(3):
        v = v + 0.001 * (np.arange(3) - 1) - 0.0025 * np.cos(3 * x)
        v = np.clip(v, -top_speed, top_speed - _JUST_INSIDE)
        x = np.clip(x + v, left, right - _JUST_INSIDE)
        v = np.where((x == left) & (v < 0), 0, v)
    moved = _cell(x, left, position_step) + columns * _cell(v, -top_speed, velocity_step)

    sink, arrived = columns * rows, np.broadcast_to(position >= 0.5, moved.shape)
    return deterministic_mdp(
        np.vstack([np.where(arrived, sink, moved), [sink] * 3]),
        np.vstack([10.0 * arrived, np.zeros(3)]),
        start=22 + columns * 16,
        features=np.vstack([np.hstack([position, velocity]), [left, top_speed]]),
        horizon=100,
    )
