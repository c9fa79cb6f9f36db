"""From a value per run to estimates per group of runs, and to paired differences.

Runs that share an environment and a seed start from the same random numbers. Where they are pooled,
their mean is one value, so that an interval never counts them as independent.

Aggregates over runs, with bootstrap intervals stratified by environment.

Runs are resampled within each stratum, as in Agarwal et al. (2021), so an interval says what other
seeds would give on these environments, not what other environments would. With few seeds the plain
percentile interval is too narrow, above all if a few environments hold most of the variance. So it
is widened to at least the value ± t times the bootstrap's standard error, where that error is
corrected for the strata's sizes, and t has Welch and Satterthwaite's degrees of freedom.
A mean needs no bootstrap over many strata, where it is as good as normal, nor of a few values,
where that interval always is the wider.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fqi.analysis.groups import Floats, Grouping, Names, as_text, check_name, group_runs, numbers
from fqi.checks import COUNT
from fqi.run_folder import CUT_SHORT


@dataclass(frozen=True, kw_only=True)
class Average:
    """How runs are summed up.

    `statistic` is "mean" or "iqm". `pool` names the settings whose values are averaged and not told
    apart. A run's final value is the mean of the `last` so many that it logged.
    """

    statistic: str = "mean"
    pool: Names = ()
    last: int = 1

    def __post_init__(self) -> None:
        check_name("statistic", self.statistic, ("mean", "iqm"))
        object.__setattr__(self, "last", COUNT.integer("last", self.last))


MEAN = Average()


def aggregate(
    results: pd.DataFrame, y: str, *, by: Names = (), average: Average = MEAN
) -> pd.DataFrame:
    """The final `y` of each group: its settings, value, low, high, and counts of its runs."""
    grouping = group_runs(results, by, average.pool)
    finals, settings = final_values(results, y, average.last), keys_as_given(results, grouping)
    rows = [
        settings.loc[group.runs.index[0]].to_dict()
        | asdict(estimate_runs(group, finals, average))
        | {"runs": len(group.runs), "no_value": int(finals[group.runs.index].isna().sum())}
        | group.mishaps()
        for _, group in grouping.split(grouping.keys)
    ]
    return pd.DataFrame(rows)


def final_values(results: pd.DataFrame, column: str, last: int = 1) -> pd.Series:
    """The mean of each run's last finite values, so that one that diverged still counts.

    A run that failed or is unfinished has no final value: its last rows are from somewhere else.
    """
    values = numbers(results, column).to_numpy()
    ended = ~results.status.isin(CUT_SHORT).to_numpy()
    logged = pd.Series(values, results.run.to_numpy())[ended]
    tails = logged.dropna().groupby(level=0, sort=False).tail(last)
    return tails.groupby(level=0, sort=False).mean().reindex(results.run.unique())


def estimate_runs(group: Grouping, values: pd.Series, average: Average) -> Estimate:
    """The statistic of a group's runs, given a value for each run by its name."""
    given = values.reindex(group.runs.index).dropna()
    return estimate(*group.by_block(given.to_dict()), average.statistic)


def keys_as_given(results: pd.DataFrame, grouping: Grouping) -> pd.DataFrame:
    """The keys of each run, with numbers as numbers."""
    first = results[~results.run.duplicated()].set_index("run")
    keys = grouping.runs[grouping.keys].astype(object)
    for name in first.select_dtypes(["number", "bool"]):
        if name in keys:
            keys[name] = keys[name].mask(keys[name] == first[name].map(as_text), first[name])
    return keys


# Up to this many values in one stratum, a curve's band is their range: an interval would hide it.
MAX_VALUES_FOR_RANGE = 4

_CONFIDENCE, _RESAMPLES, _RESAMPLES_OF_A_BAND = 0.95, 9999, 1999
_BATCH_NUMBERS = 10**7
_MANY_STRATA = 24


def _mean(*samples: Floats, axis: int = -1) -> Floats:
    """Each stratum counts the same, however many seeds it has."""
    return np.asarray(np.mean([sample.mean(axis) for sample in samples], axis=0))


def _interquartile_mean(*samples: Floats, axis: int = -1) -> Floats:
    values = np.sort(np.concatenate(samples, axis))
    cut = values.shape[-1] // 4
    return _mean(values[..., cut : values.shape[-1] - cut])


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
    return Estimate(*map(float, _estimate(values, strata, statistic, _RESAMPLES)))


def estimate_band(values: Floats, strata: ArrayLike, statistic: str) -> tuple[Floats, ...]:
    """The value, low and high of `estimate` for each row of the (T, n) `values`.

    Of a few values in one stratum, low and high are their range.
    """
    if 1 < values.shape[-1] <= MAX_VALUES_FOR_RANGE and len(np.unique(strata)) == 1:
        return STATISTICS[statistic](values), values.min(axis=-1), values.max(axis=-1)
    return _estimate(values, strata, statistic, _RESAMPLES_OF_A_BAND)


def _estimate(
    values: Floats, strata: ArrayLike, statistic: str, resamples: int
) -> tuple[Floats, Floats, Floats]:
    strata = np.asarray(strata)
    samples = [values[..., strata == name] for name in np.unique(strata)]
    centre, sizes = STATISTICS[statistic](*samples), [sample.shape[-1] for sample in samples]
    if min(sizes) < 2:
        return centre, centre * np.nan, centre * np.nan
    from scipy import stats  # which takes a second, and a sweep of few seeds never needs

    n = np.array(sizes)
    variances = np.stack([sample.var(axis=-1, ddof=1) for sample in samples], -1) / n + 1e-300
    shares = variances / variances.sum(axis=-1, keepdims=True)
    freedom, shrinkage = 1 / (shares**2 / (n - 1)).sum(axis=-1), shares @ ((n - 1) / n)
    t = stats.t.ppf((1 + _CONFIDENCE) / 2, freedom)
    if statistic == "mean" and (len(sizes) > _MANY_STRATA or n.sum() <= MAX_VALUES_FOR_RANGE):
        reach = t * np.sqrt(variances.sum(axis=-1)) / len(sizes)
        return centre, centre - reach, centre + reach

    found = stats.bootstrap(
        samples,
        STATISTICS[statistic],
        n_resamples=resamples,
        batch=None if values.ndim == 1 else max(1, _BATCH_NUMBERS // values.size),
        axis=-1,
        confidence_level=_CONFIDENCE,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    reach = t * found.standard_error / np.sqrt(shrinkage)
    low, high = found.confidence_interval
    return centre, np.minimum(low, centre - reach), np.maximum(high, centre + reach)


STATISTICS: dict[str, Callable[..., Floats]] = {"mean": _mean, "iqm": _interquartile_mean}
