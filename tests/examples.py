"""Textbook MDPs, and what else tests share."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import fqi

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"

FOREST_P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])  # (A, S, S)
FOREST_R = np.array([[0.0, 0], [0, 1], [4, 2]])
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]


def watch(*names, **settings):
    """Run, and return these members of the Context as they were after each projection."""
    seen = []

    def note(ctx):
        seen.append(SimpleNamespace(**{name: getattr(ctx, name) for name in names}))

    fqi.run(fqi.Settings(**settings, diagnostic=note))
    return seen


def forest(discount=0.9):
    return fqi.MDP.from_arrays(FOREST_P, FOREST_R, layout="action_first", discount=discount)


def from_rows(rows, reward, **options):
    return fqi.MDP(*zip(*rows, strict=True), reward, **options)


def one_state(rewards, **options):
    return from_rows([(0, a, 0, 1) for a in range(len(rewards))], [rewards], **options)


def sutton_barto():
    rows, reward = [], np.zeros((25, 4))
    for s, a in np.ndindex(25, 4):
        y, x = s // 5 + MOVES[a][0], s % 5 + MOVES[a][1]
        moved = (5 * y + x, 0) if 0 <= y < 5 and 0 <= x < 5 else (s, -1)
        s_next, reward[s, a] = {1: (21, 10), 3: (13, 5)}.get(s, moved)
        rows.append((s, a, s_next, 1))
    return from_rows(rows, reward, discount=0.9)


def russell_norvig():
    cells = [cell for cell in np.ndindex(3, 4) if cell != (1, 1)]
    exits = {(0, 3): 1, (1, 3): -1}
    rows = []
    for s, (y, x) in enumerate(cells):
        for a in range(4):
            for turn, prob in ((0, 0.8), (1, 0.1), (3, 0.1)):
                dy, dx = MOVES[(a + turn) % 4]
                s_next = cells.index((y + dy, x + dx)) if (y + dy, x + dx) in cells else s
                rows.append((s, a, -1 if (y, x) in exits else s_next, prob))
    return from_rows(rows, [[exits.get(cell, -0.04)] * 4 for cell in cells], discount=1)


def corridor(size, discount, *, slips_back=False, second=None, step_reward=-1, prize=0, place=None):
    """Action 0 advances with probability 0.8, and else stays or slips back. The far end is an exit.

    A `second` action is "back", which mirrors the first, or "rest", which stays at half the cost.
    Cell n is the state `place[n]`.
    """
    cell = np.arange(size)
    place = cell if place is None else place
    ahead, behind = np.append(place[1:], -1), place[np.maximum(cell - 1, 0)]
    moves = [(0, ahead, 0.8), (0, behind if slips_back else place, 0.2)]
    if second == "back":
        moves += [(1, behind, 0.8), (1, ahead if slips_back else place, 0.2)]
    elif second == "rest":
        moves += [(1, place, 1)]
    reward = np.tile([step_reward, step_reward / 2 if second == "rest" else step_reward], (size, 1))
    reward = reward[:, : 2 if second else 1].astype(float)
    for action, successor, prob in moves:
        reward[place[successor == -1], action] += prob * prize
    columns = zip(*(np.broadcast_arrays(place, *move) for move in moves), strict=True)
    return fqi.MDP(*map(np.concatenate, columns), reward, discount=discount)


def slippery_grid(side, discount, *, step_reward=-1, pits=0.0):
    """One move in ten is random. The last cell pays 1 and a share of `pits` -1. Both end it."""
    state = np.arange(side * side)
    y, x = np.divmod(state, side)
    reward = np.where(np.random.default_rng(0).random(state.size) < pits, -1.0, np.nan)
    reward[-1] = 1
    moves = []
    for action, (taken, (dy, dx)) in itertools.product(range(4), enumerate(MOVES)):
        moved = np.clip(y + dy, 0, side - 1) * side + np.clip(x + dx, 0, side - 1)
        successor = np.where(np.isnan(reward), moved, -1)
        moves.append(np.broadcast_arrays(state, action, successor, 0.025 + 0.9 * (action == taken)))
    rewards = np.tile(np.nan_to_num(reward, nan=step_reward)[:, None], 4)
    return fqi.MDP(*map(np.concatenate, zip(*moves, strict=True)), rewards, discount=discount)


def assert_same_mdp(actual, expected):
    for name in fqi.MDP.__annotations__:
        if not name.startswith("_"):
            np.testing.assert_array_equal(
                getattr(actual, name), getattr(expected, name), name, strict=True
            )
    q = np.random.default_rng(0).random(expected.rewards.shape)
    np.testing.assert_array_equal(fqi.backup(actual, q), fqi.backup(expected, q))
