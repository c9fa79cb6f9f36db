"""Aggregates over runs, with bootstrap intervals stratified by environment.

Runs are resampled within each stratum, as in Agarwal et al. (2021), so an interval says what other
seeds would give on these environments, not what other environments would. With few seeds the plain
percentile interval is too narrow. It is widened by Hesterberg's (2015) rule, which for n values in
k strata takes the percentiles at ±√(n / (n - k)) t(n - k) standard deviations of a normal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Up to this many values in one stratum, those percentiles are the smallest and the largest value.
MAX_VALUES_FOR_RANGE = 4

_CONFIDENCE, _RESAMPLES, _RESAMPLES_OF_A_BAND = 0.95, 9999, 1999
_BATCH_NUMBERS = 10**7


def _mean(values: Floats) -> Floats:
    return np.asarray(values.mean(axis=-1))


def _interquartile_mean(values: Floats) -> Floats:
    cut = values.shape[-1] // 4
    return _mean(np.sort(values)[..., cut : values.shape[-1] - cut])


STATISTICS: dict[str, Callable[[Floats], Floats]] = {"mean": _mean, "iqm": _interquartile_mean}


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, which is nan where the data can give none."""

    value: float
    low: float
    high: float


def estimate(values: ArrayLike, strata: ArrayLike, statistic: str = "mean") -> Estimate:
    """A statistic of independent `values`, each of which belongs to the stratum in its place."""
    values = np.asarray(values, dtype=float)
    if not len(values):
        return Estimate(math.nan, math.nan, math.nan)
    low, high = _interval(values, np.asarray(strata), STATISTICS[statistic], _RESAMPLES)
    return Estimate(float(STATISTICS[statistic](values)), float(low), float(high))


def estimate_band(values: Floats, strata: ArrayLike, statistic: str) -> tuple[Floats, ...]:
    """The value, low and high of `estimate` for each row of the (T, n) `values`."""
    strata, centre = np.asarray(strata), STATISTICS[statistic](values)
    if len(np.unique(strata)) == 1 and 1 < len(strata) <= MAX_VALUES_FOR_RANGE:
        return centre, values.min(axis=1), values.max(axis=1)
    return centre, *_interval(values, strata, STATISTICS[statistic], _RESAMPLES_OF_A_BAND)


def _interval(
    values: Floats, strata: NDArray[np.generic], of: Callable[[Floats], Floats], resamples: int
) -> tuple[Floats, Floats]:
    samples = [values[..., strata == name] for name in np.unique(strata)]
    if min(sample.shape[-1] for sample in samples) < 2:
        return (np.full(values.shape[:-1], np.nan),) * 2
    from scipy import stats  # which takes a second, and a sweep of few seeds never needs

    freedom = len(strata) - len(samples)
    reach = math.sqrt(len(strata) / freedom) * stats.t.ppf((1 + _CONFIDENCE) / 2, freedom)
    low, high = stats.bootstrap(
        samples,
        lambda *samples, axis: of(np.concatenate(samples, axis)),
        n_resamples=resamples,
        batch=None if values.ndim == 1 else max(1, _BATCH_NUMBERS // values.size),
        axis=-1,
        confidence_level=1 - 2 * stats.norm.sf(reach),
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return low, high
