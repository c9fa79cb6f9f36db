"""Aggregates over runs, with bootstrap intervals stratified by environment.

Runs are resampled within each stratum, as in Agarwal et al. (2021), so an interval says what other
seeds would give on these environments, not what other environments would. With few seeds the plain
percentile interval is too narrow. It is widened by Hesterberg's (2015) rule, which for n values in
k strata takes the percentiles at ±√(n / (n - k)) t(n - k) standard deviations of a normal.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

_CONFIDENCE, _RESAMPLES = 0.95, 9999


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, which is nan where the data can give none."""

    value: float
    low: float
    high: float


def estimate(values: ArrayLike, strata: ArrayLike) -> Estimate:
    """The mean of independent `values`, each of which belongs to the stratum in its place."""
    values, strata = np.asarray(values, dtype=float), np.asarray(strata)
    samples = [values[strata == name] for name in np.unique(strata)]
    if min(map(len, samples)) < 2:
        return Estimate(float(values.mean()), math.nan, math.nan)

    def pooled(*samples: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        return np.concatenate(samples, axis).mean(axis)  # type: ignore[no-any-return]

    freedom = len(values) - len(samples)
    reach = math.sqrt(len(values) / freedom) * stats.t.ppf((1 + _CONFIDENCE) / 2, freedom)
    low, high = stats.bootstrap(
        samples,
        pooled,
        n_resamples=_RESAMPLES,
        confidence_level=1 - 2 * stats.norm.sf(reach),
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(float(values.mean()), float(low), float(high))
