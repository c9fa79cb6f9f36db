"""Probabilities that sum to 1 only roughly. They are rescaled where rounding explains the gap.

Three times 0.333 is 1, rounded. 0.985 and 0.006 are not, and what they lack could go anywhere.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.float64]
Decimals = Callable[[NDArray[np.bool_]], NDArray[np.integer]]  # as printed, of the masked entries

LARGEST_GAP = 0.01 + 1e-12

_EXACT = 1e-12
_SINGLE_PRECISION = 2 * float(np.finfo(np.float32).eps)  # times the root of the number of terms
_MOST_DECIMALS, _LEAST_DIGITS = 9, 3


class UnexplainedSumError(ValueError):
    """Probabilities are further from summing to 1 than rounding explains."""


def rescaled(
    prob: _Numbers,
    group: NDArray[np.integer],
    wanted: NDArray[np.bool_],
    subject: Callable[[int], str],
    decimals: Decimals | None = None,
) -> _Numbers:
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
    if is_bad.any():
        first = int(is_bad.argmax())
        raise UnexplainedSumError(f"{subject(first)} sum to {sums[first]:.8g}, not to 1")
    scaled: _Numbers = prob / np.where(is_off, sums, 1)[group]
    return scaled


def loosely_rescaled(prob: _Numbers, group: NDArray[np.integer]) -> _Numbers:
    """As format version 1 promised: any sum within 0.01 of 1 becomes 1."""
    sums = np.bincount(group, prob)
    scaled: _Numbers = prob / np.where(np.abs(sums - 1) <= LARGEST_GAP, sums, 1)[group]
    return scaled


def _rounding_errors(
    prob: _Numbers, group: NDArray[np.integer], printed: NDArray[np.integer] | int, size: int
) -> _Numbers:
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
    errors: _Numbers = 0.5 * 0.1 ** np.where(decimals - zeros >= _LEAST_DIGITS, decimals, shared)
    return errors
