"""From a list of transitions to validated sparse rows, in memory proportional to the list."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi.checks import real_array

END = -1  # the successor that ends an episode

# How far a distribution's sum may be from 1 before it is renormalised, warned of, and refused.
_RENORMALISE, _WARN, _REFUSE = 1e-12, 1e-6, 1e-2 + 1e-12


@dataclass(frozen=True)
class Transitions:
    """P as a CSR matrix of shape (S * A, S), whose row s * A + a is the pair (s, a)."""

    row_start: NDArray[np.int64]
    successor: NDArray[np.int32]
    prob: NDArray[np.float64]
    end_prob: NDArray[np.float64]  # (S * A,): what each row lacks to sum to 1

    def listed(self, num_actions: int) -> dict[str, NDArray[np.generic]]:
        """The arguments that `sparse_rows` would turn into these rows."""
        rows = np.repeat(np.arange(self.end_prob.size), np.diff(self.row_start))
        ending = np.flatnonzero(self.end_prob)
        state, action = np.divmod(np.concatenate([rows, ending]), num_actions)
        return {
            "state": state.astype(np.int32),
            "action": action.astype(np.int32),
            "next_state": np.concatenate([self.successor, np.full(ending.size, END, np.int32)]),
            "prob": np.concatenate([self.prob, self.end_prob[ending]]),
        }


def sparse_rows(
    state: ArrayLike,
    action: ArrayLike,
    next_state: ArrayLike,
    prob: ArrayLike,
    *,
    allowed: NDArray[np.bool_],
    place: Callable[[int], str],
) -> Transitions:
    """Check the transitions, add up repeats, and drop those of forbidden pairs.

    `place` describes the pair of a row, for messages.
    """
    from scipy import sparse

    num_states, num_actions = allowed.shape
    prob = real_array("prob", prob)
    if prob.ndim != 1:
        raise ValueError(f"prob must have one entry per transition, not shape {prob.shape}")
    row = _indices("state", state, prob.size, num_states).astype(np.int64) * num_actions
    row += _indices("action", action, prob.size, num_actions).astype(np.int64)
    successor = _whole_numbers("next_state", next_state, prob.size)
    if (bad := np.flatnonzero((successor < END) | (successor >= num_states))).size:
        raise ValueError(
            f"{place(row[bad[0]])}: next state {successor[bad[0]]} is out of range; "
            f"states run from 0 to {num_states - 1}, and {END} ends the episode"
        )
    successor = successor.astype(np.int32, copy=False)
    used = allowed.ravel()[row] & (prob != 0)
    if not used.all():
        row, successor, prob = row[used], successor[used], prob[used]
    if (bad := np.flatnonzero(~(np.isfinite(prob) & (prob > 0)))).size:
        raise ValueError(f"{place(row[bad[0]])}: {prob[bad[0]]} is not a probability")

    sums = np.where(allowed.ravel(), np.bincount(row, prob, allowed.size), 1.0)
    divisor = normaliser(sums, lambda i: f"{place(i)}: the probabilities")
    ends = successor == END
    end_prob = np.bincount(row[ends], prob[ends], allowed.size) / divisor
    if ends.any():
        row, successor, prob = row[~ends], successor[~ends], prob[~ends]
    matrix = sparse.csr_array((prob, (row, successor)), shape=(allowed.size, num_states))
    if (divisor != 1).any():
        matrix.data /= np.repeat(divisor, np.diff(matrix.indptr))
    return Transitions(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, end_prob
    )


def normaliser(sums: NDArray[np.float64], subject: Callable[[int], str]) -> NDArray[np.float64]:
    """What to divide distributions with these sums by. `subject` names one, for messages."""
    gap = np.abs(sums - 1)
    if (bad := np.flatnonzero(~(gap <= _REFUSE))).size:
        raise ValueError(f"{subject(bad[0])} sum to {sums[bad[0]]:.6g}, not to 1")
    if (rough := np.flatnonzero(gap > _WARN)).size:
        others = f", and so were {rough.size - 1} more" if rough.size > 1 else ""
        message = f"{subject(rough[0])} sum to {sums[rough[0]]:.8g} and were renormalised{others}"
        warnings.warn(message, stacklevel=4)
    return np.where(gap > _RENORMALISE, sums, 1.0)


def _whole_numbers(name: str, values: ArrayLike, count: int) -> NDArray[np.integer]:
    array = np.asarray(values)
    if array.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), like prob, not {array.shape}")
    if array.dtype.kind in "iu":
        return array
    numbers = real_array(name, array)
    if (bad := np.flatnonzero((numbers != np.round(numbers)) | (np.abs(numbers) > 2**62))).size:
        raise ValueError(f"transition {bad[0]}: {name} {numbers[bad[0]]} is not an index")
    return numbers.astype(np.int64)


def _indices(name: str, values: ArrayLike, count: int, limit: int) -> NDArray[np.integer]:
    array = _whole_numbers(name, values, count)
    if (bad := np.flatnonzero((array < 0) | (array >= limit))).size:
        raise ValueError(
            f"transition {bad[0]}: {name} {array[bad[0]]} is out of range; "
            f"by the shape of reward, {name}s run from 0 to {limit - 1}"
        )
    return array
