"""From a list of transitions to checked sparse rows, in memory proportional to the list.

`Listed` is the list as the user gave it. `Transitions` is P(s'|s,a) as a CSR matrix, which the
kernels read. `Outcomes` exists only where a reward depends on how the step turns out.

Probabilities that sum to 1 only roughly are rescaled, if rounding explains the gap. Three times
0.333 is 1, rounded. 0.985 and 0.006 are not, and what they lack could go anywhere.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import first_true, plain_array, real_array

END = -1  # the successor that ends an episode
MAX_SIZE = 10**8  # of pairs and of transitions, so that an index of either fits in int32
LARGEST_GAP = 0.01 + 1e-12  # between 1 and a sum that may be rescaled

_EXACT = 1e-12
_SINGLE_PRECISION = 2 * float(np.finfo(np.float32).eps)  # times the root of the number of terms
_MOST_DECIMALS, _LEAST_DIGITS = 9, 3
_KEYS_PER_PAIR = MAX_SIZE + 1  # any state, or END

Numbers = NDArray[np.float64]
Decimals = Callable[[NDArray[np.bool_]], NDArray[np.integer]]  # as printed, of the masked entries


class Listed(NamedTuple):
    """An entry for each transition."""

    pair: NDArray[np.int32]  # s * A + a
    successor: NDArray[np.int32]
    prob: Numbers

    def pick(self, entries: NDArray[Any]) -> "Listed":
        return Listed(self.pair[entries], self.successor[entries], self.prob[entries])


@dataclass(frozen=True)
class Transitions:
    """P as a CSR matrix of shape (S * A, S), whose row s * A + a is the pair (s, a)."""

    row_start: NDArray[np.int64]
    successor: NDArray[np.int32]
    prob: NDArray[np.float64]
    end_prob: NDArray[np.float64]  # (S * A,): what each row lacks to sum to 1

    def listed(self, num_actions: int) -> dict[str, NDArray[np.generic]]:
        """The arguments of an MDP that has these rows."""
        pairs = np.arange(self.end_prob.size, dtype=np.int32)
        ending = pairs[self.end_prob > 0]
        moving = np.repeat(pairs, np.diff(self.row_start))
        state, action = np.divmod(np.concatenate([moving, ending]), num_actions)
        return {
            "state": state,
            "action": action,
            "next_state": np.concatenate([self.successor, np.full(ending.size, END, np.int32)]),
            "prob": np.concatenate([self.prob, self.end_prob[ending]]),
        }

    def probability(self, pair: NDArray[np.integer], successor: NDArray[np.integer]) -> Numbers:
        """The probability that each pair leads to its successor, which may be END."""
        from scipy import sparse

        matrix = sparse.csr_array(
            (self.prob, self.successor, self.row_start), shape=(self.end_prob.size, MAX_SIZE)
        )
        moving: Numbers = matrix[pair, successor]
        return np.where(successor == END, self.end_prob[pair], moving)


@dataclass(frozen=True)
class Outcomes:
    """Rewards that depend on how a step turns out: r(s, a, s'), or a distribution given all three.

    This lists each possible outcome of each allowed pair, in the order of pair and successor.
    Unlike in `Transitions`, a successor may occur several times, and so may the episode's end.
    """

    key: NDArray[np.int64]  # stands for the pair and the successor
    prob: Numbers
    reward: Numbers

    def draw_rewards(self, pair: Any, successor: Any, rng: np.random.Generator) -> Numbers:
        """For each transition that was drawn, the reward of one of its outcomes."""
        key = _key(pair, successor)
        first, end = self.key.searchsorted(key), self.key.searchsorted(key, side="right")
        low, high = self._cumulative[first], self._cumulative[end]
        chosen = self._cumulative.searchsorted(rng.uniform(low, high), side="right") - 1
        rewards: Numbers = self.reward[np.minimum(chosen, end - 1)]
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
    def _cumulative(self) -> Numbers:
        """The running sum of each outcome's probability given its successor, from 0."""
        transition = np.cumsum(np.diff(self.key, prepend=self.key[0]) != 0)
        conditional = self.prob / np.bincount(transition, self.prob)[transition]
        return np.concatenate([[0], conditional.cumsum()])


class UnexplainedSumError(ValueError):
    """Probabilities are further from summing to 1 than rounding explains."""


def label(names: Sequence[str] | None, index: int) -> str:
    """A state or an action, for messages."""
    return repr(names[index]) if names else str(index)


def check_size(what: str, count: int) -> None:
    """Refuse too many pairs or transitions. Call it before allocating anything for them."""
    if count > MAX_SIZE:
        raise ValueError(f"there are {count:,} {what}, and the limit is {MAX_SIZE:,}")


def listed_shape(state: ArrayLike, action: ArrayLike, count: int) -> tuple[int, int]:
    """(S, A), where each of `count` transitions has its own reward, so that no table tells."""
    num_states = max(int(_whole_numbers("state", state, count).max()), 0) + 1
    num_actions = max(int(_whole_numbers("action", action, count).max()), 0) + 1
    check_size("pairs", num_states * num_actions)
    return num_states, num_actions


def checked_list(
    state: ArrayLike,
    action: ArrayLike,
    next_state: ArrayLike,
    prob: ArrayLike,
    *,
    shape: tuple[int, int],
    place: Callable[[int], str],
) -> Listed:
    """Check the indices. `place` describes a pair, for messages."""
    num_states, num_actions = shape
    prob = plain_array("prob", prob)
    check_size("transitions", prob.size)
    prob = real_array("prob", prob)
    if prob.ndim != 1:
        raise ValueError(f"prob must have one entry per transition, not shape {prob.shape}")
    pair = _indices("state", state, prob.size, num_states) * num_actions
    pair += _indices("action", action, prob.size, num_actions)
    successor = _whole_numbers("next_state", next_state, prob.size)
    if (bad := first_true((successor < END) | (successor >= num_states))) is not None:
        raise ValueError(
            f"{place(pair[bad])}: next state {successor[bad]} is out of range; "
            f"states run from 0 to {num_states - 1}, and {END} ends the episode"
        )
    return Listed(pair, successor.astype(np.int32, copy=False), prob)


def normalised(
    listed: Listed,
    allowed: NDArray[np.bool_],
    place: Callable[[int], str],
    decimals: Decimals | None = None,
) -> Listed:
    """Check the probabilities, and make them sum to 1 for an allowed pair and 0 for any other."""
    pair, prob = listed.pair, listed.prob
    if not allowed.all():
        prob = np.where(allowed.ravel()[pair], prob, 0)
    if (bad := first_true(~(np.isfinite(prob) & (prob >= 0)))) is not None:
        raise ValueError(f"{place(pair[bad])}: {prob[bad]} is not a probability")
    prob = rescaled(
        prob, pair, allowed.ravel(), lambda i: f"{place(i)}: the probabilities", decimals
    )
    return listed._replace(prob=prob)


def sparse_rows(listed: Listed, shape: tuple[int, int]) -> Transitions:
    """Add up repeats, and drop impossible transitions."""
    from scipy import sparse

    num_states, num_actions = shape
    column = np.where(listed.successor == END, num_states, listed.successor)
    matrix = sparse.csr_array(
        (listed.prob, (listed.pair, column)), shape=(num_states * num_actions, num_states + 1)
    )
    # From here on the matrix changes in place: a copy of it would set the peak of memory.
    end_prob = matrix @ (np.arange(num_states + 1) == num_states)
    matrix.data[matrix.indices == num_states] = 0
    matrix.eliminate_zeros()
    successor = matrix.indices.astype(np.int32, copy=False)
    return Transitions(matrix.indptr.astype(np.int64), successor, matrix.data, end_prob)


def allowed_pairs(listed: Listed, reward: Numbers, shape: tuple[int, int]) -> NDArray[np.bool_]:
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


def in_order(listed: Listed, reward: Numbers) -> tuple[Listed, Numbers]:
    """Copies that are sorted by pair and successor."""
    order = np.argsort(_key(listed.pair, listed.successor), kind="stable")
    return listed.pick(order), reward[order]


def split_rewards(
    listed: Listed, reward: Numbers, allowed: NDArray[np.bool_]
) -> tuple[Numbers, Outcomes | None]:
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


def rescaled(
    prob: Numbers,
    group: NDArray[np.integer],
    wanted: NDArray[np.bool_],
    subject: Callable[[int], str],
    decimals: Decimals | None = None,
) -> Numbers:
    """Make each `wanted` group of probabilities sum to 1. `subject` names one, for messages."""
    sums = np.where(wanted, np.bincount(group, prob, wanted.size), 1.0)
    is_off = ~(np.abs(sums - 1) <= _EXACT)
    if not is_off.any():
        return prob
    terms = np.bincount(group, prob > 0, wanted.size)
    gap = np.abs(sums - 1) - _SINGLE_PRECISION * np.sqrt(terms)
    is_bad = ~(gap <= 0)
    if is_bad.any():
        among = is_bad[group] & (prob > 0)
        printed = decimals(among) if decimals else 0
        errors = _rounding_errors(prob[among], group[among], printed, wanted.size)
        explained = np.bincount(group[among], errors, wanted.size)
        # A half is rounded up: 0.063 and 0.938 may be sixteenths, but 0.5 and 0.49 lack something.
        is_bad &= ~np.where(sums > 1, gap <= explained, 1 - sums < explained * (1 - 1e-4))
        is_bad |= np.abs(sums - 1) > LARGEST_GAP
    if (first := first_true(is_bad)) is not None:
        raise UnexplainedSumError(f"{subject(first)} sum to {sums[first]:.8g}, not to 1")
    scaled: Numbers = prob / np.where(is_off, sums, 1)[group]
    return scaled


def loosely_rescaled(prob: Numbers, group: NDArray[np.integer]) -> Numbers:
    """As format version 1 promised: any sum within 0.01 of 1 becomes 1."""
    sums = np.bincount(group, prob)
    scaled: Numbers = prob / np.where(np.abs(sums - 1) <= LARGEST_GAP, sums, 1)[group]
    return scaled


def _rounding_errors(
    prob: Numbers, group: NDArray[np.integer], printed: NDArray[np.integer] | int, size: int
) -> Numbers:
    """Half a unit in the last place, whether a group has so many decimals or significant digits.

    A group was rounded to at least the length of its longest number, as zeros may be left off.
    Only a number with three digits or more may have been rounded by itself: 0.667 beside 1/3.
    """
    is_single = prob == prob.clip(max=2).astype(np.float32)
    tolerance = prob * np.where(is_single, np.finfo(np.float32).eps / 2, _EXACT)
    decimals = np.full(prob.size, 17)
    for places in range(_MOST_DECIMALS, -1, -1):
        decimals[np.abs(prob.clip(max=2).round(places) - prob) <= tolerance] = places
    decimals = np.maximum(decimals, printed)
    zeros = -np.floor(np.log10(prob)).astype(int) - 1  # after the point
    most_decimals, most_digits = np.zeros(size, dtype=int), np.full(size, _LEAST_DIGITS)
    np.maximum.at(most_decimals, group, decimals)
    np.maximum.at(most_digits, group, decimals - zeros)
    shared = np.minimum(most_decimals[group], most_digits[group] + zeros)
    errors: Numbers = 0.5 * 0.1 ** np.where(decimals - zeros >= _LEAST_DIGITS, decimals, shared)
    return errors


def _whole_numbers(name: str, values: ArrayLike, count: int) -> NDArray[np.integer]:
    array = plain_array(name, values)
    if array.shape != (count,):
        raise ValueError(f"{name} must have an entry per transition, ({count},), not {array.shape}")
    if array.dtype.kind in "iu":
        return array
    numbers = real_array(name, array)
    is_index = (numbers == np.round(numbers)) & (np.abs(numbers) <= 2**62)
    if (bad := first_true(~is_index)) is not None:
        raise ValueError(f"transition {bad}: {name} {numbers[bad]} is not an index")
    return numbers.astype(np.int64)


def _indices(name: str, values: ArrayLike, count: int, limit: int) -> NDArray[np.int32]:
    array = _whole_numbers(name, values, count)
    if (bad := first_true((array < 0) | (array >= limit))) is not None:
        raise ValueError(
            f"transition {bad}: {name} {array[bad]} is out of range; "
            f"{name}s run from 0 to {limit - 1}"
        )
    return array.astype(np.int32, copy=False)


def _key(pair: Any, successor: Any) -> NDArray[np.int64]:
    """One number that sorts as (pair, successor) does."""
    key: NDArray[np.int64] = np.multiply(pair, _KEYS_PER_PAIR, dtype=np.int64)
    key += successor - END
    return key
