"""Rewards that depend on how a step turns out: r(s, a, s'), or a distribution given all three."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fqi.mdp.transitions import END, MAX_SIZE, Listed

_Numbers = NDArray[np.float64]

_KEYS_PER_PAIR = MAX_SIZE + 1  # any state, or END


@dataclass(frozen=True)
class Outcomes:
    """Each possible outcome of each allowed pair, in the order of pair and successor.

    Unlike in `Transitions`, a successor may occur several times, and so may the episode's end.
    """

    key: NDArray[np.int64]  # stands for the pair and the successor
    prob: _Numbers
    reward: _Numbers

    def draw_rewards(self, pair: Any, successor: Any, rng: np.random.Generator) -> _Numbers:
        """For each transition that was drawn, the reward of one of its outcomes."""
        key = _key(pair, successor)
        first, end = self.key.searchsorted(key), self.key.searchsorted(key, side="right")
        low, high = self._cumulative[first], self._cumulative[end]
        chosen = self._cumulative.searchsorted(rng.uniform(low, high), side="right") - 1
        rewards: _Numbers = self.reward[np.minimum(chosen, end - 1)]
        return rewards

    def listed(self, num_actions: int) -> dict[str, NDArray[Any]]:
        """The arguments of the MDP that has these outcomes."""
        pair, shifted = np.divmod(self.key, _KEYS_PER_PAIR)
        state, action = np.divmod(pair.astype(np.int32), num_actions)
        arrays = {
            "state": state,
            "action": action,
            "next_state": shifted.astype(np.int32) + END,
            "prob": self.prob,
            "reward": self.reward,
        }
        return with_every_action(arrays, num_actions)

    @cached_property
    def _cumulative(self) -> _Numbers:
        """The running sum of each outcome's probability given its successor, from 0."""
        transition = np.cumsum(np.diff(self.key, prepend=self.key[0]) != 0)
        conditional = self.prob / np.bincount(transition, self.prob)[transition]
        return np.concatenate([[0], conditional.cumsum()])


def allowed_pairs(listed: Listed, reward: _Numbers, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """A pair is forbidden if it has no transitions, or pays -inf in one of them.

    A transition of probability 0 forbids its pair only if the pair has no possible one.
    """
    possible, forbidding = listed.prob > 0, reward == -np.inf
    allowed = np.zeros(shape[0] * shape[1], dtype=bool)
    allowed[listed.pair] = True
    if forbidding.any():
        allowed[listed.pair[forbidding]] = False
        allowed[listed.pair[possible]] = True
        allowed[listed.pair[possible & forbidding]] = False
    return allowed.reshape(shape)


def in_order(listed: Listed, reward: _Numbers) -> tuple[Listed, _Numbers]:
    """Copies that are sorted by pair and successor."""
    order = np.argsort(_key(listed.pair, listed.successor), kind="stable")
    return listed.pick(order), reward[order]


def split_rewards(
    listed: Listed, reward: _Numbers, allowed: NDArray[np.bool_]
) -> tuple[_Numbers, Outcomes | None]:
    """The (S, A) expected rewards, and the outcomes unless every pair always pays the same.

    The transitions must be `in_order`, and their probabilities must sum to 1.
    """
    possible = (listed.prob > 0) & allowed.ravel()[listed.pair]
    if not possible.all():
        listed, reward = listed.pick(possible), reward[possible]
    pair = listed.pair
    expected = np.full(allowed.size, -np.inf)
    expected[pair] = reward  # exact where it is certain
    changes = (reward[1:] != reward[:-1]) & (pair[1:] == pair[:-1])
    varies = np.zeros(allowed.size, dtype=bool)
    varies[pair[1:][changes]] = True
    if not varies.any():
        return expected.reshape(allowed.shape), None
    expected[varies] = np.bincount(pair, listed.prob * reward, allowed.size)[varies]
    outcomes = Outcomes(_key(pair, listed.successor), listed.prob, reward)
    return expected.reshape(allowed.shape), outcomes


def with_every_action(arrays: dict[str, Any], num_actions: int) -> dict[str, Any]:
    """An MDP counts actions up to the last one listed, so list it if it is forbidden everywhere."""
    if arrays["action"].max() == num_actions - 1:
        return arrays
    row = {"state": 0, "action": num_actions - 1, "next_state": END, "prob": 0, "reward": -np.inf}
    return {name: np.append(column, row[name]) for name, column in arrays.items()}


def _key(pair: Any, successor: Any) -> NDArray[np.int64]:
    key: NDArray[np.int64] = np.multiply(pair, _KEYS_PER_PAIR, dtype=np.int64)
    key += successor - END
    return key
