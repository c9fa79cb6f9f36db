"""From a list of transitions to validated sparse rows, in memory proportional to the list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import plain_array, real_array
from fqi.mdp.rounding import Decimals, rescaled

END = -1  # the successor that ends an episode
MAX_SIZE = 10**8  # of pairs and of transitions, so that an index of either fits in int32

_Numbers = NDArray[np.float64]


class Listed(NamedTuple):
    """An entry for each transition."""

    pair: NDArray[np.int32]  # s * A + a
    successor: NDArray[np.int32]
    prob: _Numbers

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
        state, action = np.divmod(
            np.concatenate([np.repeat(pairs, np.diff(self.row_start)), ending]), num_actions
        )
        return {
            "state": state,
            "action": action,
            "next_state": np.concatenate([self.successor, np.full(ending.size, END, np.int32)]),
            "prob": np.concatenate([self.prob, self.end_prob[ending]]),
        }

    def probability(self, pair: NDArray[np.integer], successor: NDArray[np.integer]) -> _Numbers:
        """The probability that each pair leads to its successor, which may be END."""
        from scipy import sparse

        matrix = sparse.csr_array(
            (self.prob, self.successor, self.row_start), shape=(self.end_prob.size, MAX_SIZE)
        )
        moving: _Numbers = matrix[pair, successor]
        return np.where(successor == END, self.end_prob[pair], moving)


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
    if (bad := np.flatnonzero((successor < END) | (successor >= num_states))).size:
        raise ValueError(
            f"{place(pair[bad[0]])}: next state {successor[bad[0]]} is out of range; "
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
    if (bad := np.flatnonzero(~(np.isfinite(prob) & (prob >= 0)))).size:
        raise ValueError(f"{place(pair[bad[0]])}: {prob[bad[0]]} is not a probability")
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


def _whole_numbers(name: str, values: ArrayLike, count: int) -> NDArray[np.integer]:
    array = plain_array(name, values)
    if array.shape != (count,):
        raise ValueError(f"{name} must have an entry per transition, ({count},), not {array.shape}")
    if array.dtype.kind in "iu":
        return array
    numbers = real_array(name, array)
    if (bad := np.flatnonzero((numbers != np.round(numbers)) | (np.abs(numbers) > 2**62))).size:
        raise ValueError(f"transition {bad[0]}: {name} {numbers[bad[0]]} is not an index")
    return numbers.astype(np.int64)


def _indices(name: str, values: ArrayLike, count: int, limit: int) -> NDArray[np.int32]:
    array = _whole_numbers(name, values, count)
    if (bad := np.flatnonzero((array < 0) | (array >= limit))).size:
        raise ValueError(
            f"transition {bad[0]}: {name} {array[bad[0]]} is out of range; "
            f"{name}s run from 0 to {limit - 1}"
        )
    return array.astype(np.int32, copy=False)
