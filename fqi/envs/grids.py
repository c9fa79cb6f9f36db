"""Gridworlds. The state of the cell in row y and column x is y * width + x."""

import numpy as np
from numpy.typing import NDArray

from fqi.checks import Interval, unknown_name
from fqi.envs.building import environment_rng, random_features
from fqi.mdp import MDP

MOVES = {"stay": (0, 0), "up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}

_WALL_SHARE, _ACTION_NOISE = 0.2, 0.05


def gridworld(
    walls: NDArray[np.bool_],
    reward: NDArray[np.float64],
    initial: NDArray[np.bool_],
    *,
    noise: float,
    traps: NDArray[np.bool_] | None = None,
) -> MDP:
    """A gridworld from (height, width) arrays. The reward is paid for the cell that one is in.

    With probability `noise`, a uniformly drawn action takes the place of the chosen one. A move
    into a wall or off the edge changes nothing. Nor does any move from a wall or a trap.
    """
    cell = np.arange(walls.size, dtype=np.int32).reshape(walls.shape)
    y, x = np.indices(walls.shape)
    fenced = np.pad(walls, 1, constant_values=True)
    stuck = walls if traps is None else walls | traps
    reached = np.stack(
        [
            np.where(stuck | fenced[y + dy + 1, x + dx + 1], cell, cell + dy * walls.shape[1] + dx)
            for dy, dx in MOVES.values()
        ],
        axis=-1,
    ).reshape(-1, len(MOVES))
    slips = (1 - noise) * np.eye(len(MOVES)) + noise / len(MOVES)
    chosen, taken = np.nonzero(slips)
    return MDP(
        np.repeat(cell, chosen.size),
        np.tile(chosen.astype(np.int8), walls.size),
        reached.take(taken, axis=1).ravel(),
        np.tile(slips[chosen, taken], walls.size),
        np.repeat(reward.reshape(-1, 1), len(MOVES), axis=1),
        initial=initial.ravel() / initial.sum(),
        action_names=list(MOVES),
        grid_shape=walls.shape,
    )


def random_grid(
    *, size: int, horizon: int, features: str = "xy", sparse: bool = False, seed: int = 0
) -> MDP:
    """A square maze with 20% walls, a central start and a distant goal.

    The reward is max(0, 1 - distance to the goal / the start's distance), in L1; if `sparse`, it
    is 1 on the goal. `features` are "xy" (one-hot x, then one-hot y) or "random" (`size` of them).
    """
    size = Interval(4, 256).integer("size", size)
    if features not in ("xy", "random"):
        raise unknown_name("features", str(features), ("xy", "random"))
    rng = environment_rng(seed)
    y, x = np.indices((size, size))
    from_start = np.abs(y - size // 2) + np.abs(x - size // 2)
    while True:
        walls = (rng.random((size, size)) < _WALL_SHARE) & (from_start > 0)
        candidates = rng.choice(size * size, size * size // 4, replace=False)
        goal = candidates[from_start.flat[candidates].argmax()]
        from_goal = np.abs(y - y.flat[goal]) + np.abs(x - x.flat[goal])
        reward = np.maximum(0, 1 - from_goal / (1 if sparse else from_start.flat[goal]))
        mdp = gridworld(walls, reward, from_start == 0, noise=_ACTION_NOISE)
        if mdp.reachable[goal]:
            break
    if features == "random":
        return mdp.replace(horizon=horizon, features=random_features(size * size, size, rng))
    one_hot = np.eye(size)
    return mdp.replace(horizon=horizon, features=np.hstack([one_hot[x.flat], one_hot[y.flat]]))
