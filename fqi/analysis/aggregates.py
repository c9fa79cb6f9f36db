"""From a value per run to estimates per group of runs, and to paired differences.

Runs that share an environment and a seed start from the same random numbers. Where they are pooled,
their mean is one value, so that an interval never counts them as independent.
"""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from fqi.analysis.columns import check_name, numbers
from fqi.analysis.grouping import Grouping, Names, as_text, group_runs
from fqi.analysis.pairing import Matcher, describe_left_out, pair_runs, unread_settings
from fqi.analysis.statistics import STATISTICS, Estimate, estimate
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
        check_name("statistic", self.statistic, STATISTICS)
        object.__setattr__(self, "last", COUNT.integer("last", self.last))


MEAN = Average()


def aggregate(
    results: pd.DataFrame, y: str, *, by: Names = (), average: Average = MEAN
) -> pd.DataFrame:
    """The final `y` of each group: its settings, value, low, high, and counts of its runs."""
    grouping = group_runs(results, by, average.pool)
    finals, settings = final_values(results, y, average.last), _as_given(results, grouping)
    rows = [
        settings.loc[group.runs.index[0]].to_dict()
        | asdict(estimate_runs(group, finals, average))
        | {"runs": len(group.runs), "no_value": int(finals[group.runs.index].isna().sum())}
        | group.mishaps()
        for _, group in grouping.split(grouping.keys)
    ]
    return pd.DataFrame(rows)


def paired_differences(
    results: pd.DataFrame, y: str, *, by: Names, baseline: object, average: Average = MEAN
) -> pd.DataFrame:
    """The final `y` at each value of `by`, minus that at `baseline`.

    For several settings in `by`, `baseline` lists a value of each. A pair is two runs that agree
    in environment, seed and every other setting that the user chose. `unpaired` counts the runs of
    either side that are in no pair, and `left_out` names them, with the reason.
    """
    grouping = group_runs(results, by, average.pool)
    runs, further = grouping.runs, grouping.further
    is_base = _at_baseline(grouping, baseline)
    finals, settings = final_values(results, y, average.last), _as_given(results, grouping)
    same = _to_agree_on(grouping)
    matcher = Matcher.on(grouping, same, unread_settings(results, grouping, same, is_base))
    cell = runs.groupby(same).ngroup()

    groups = [group for _, group in grouping.only(~is_base).split(grouping.keys)]
    base = runs.index[is_base]
    found = [pair_runs(matcher, group.runs.index, base, finals, runs.status) for group in groups]
    # A baseline's run is missed by the rows with its further settings; if there are none, by all.
    kind = runs.groupby(further).ngroup() if further else pd.Series(0, runs.index)
    has_a_row = kind.isin(kind[~is_base]) | runs.index.isin(
        set().union(*(x.partners for x in found))
    )
    rows: list[dict[str, Any]] = []
    for group, pairs in zip(groups, found, strict=True):
        names = group.runs.index
        compared = runs.index.isin([*names, *pairs.partners])
        expected = compared | (is_base & (kind.eq(kind[names[0]]) | ~has_a_row))
        left_out = {run: why for run, why in pairs.left_out.items() if expected[run]}
        rows.append(
            settings.loc[names[0]].to_dict()
            | asdict(estimate_runs(group, pairs.gains, average))
            | {"pairs": cell[pairs.gains.index].nunique(), "unpaired": len(left_out)}
            | grouping.only(compared).mishaps()
            | {"left_out": describe_left_out(left_out)}
        )
    return pd.DataFrame(rows)


def _at_baseline(grouping: Grouping, baseline: object) -> pd.Series:
    """Whether each run has the baseline's values of the named settings."""
    runs, by = grouping.runs, grouping.named
    values = baseline if isinstance(baseline, list | tuple) else [baseline]
    if not by or len(values) != len(by):
        raise ValueError(f"baseline must have a value for each of by={by}, not {baseline!r}")
    labels = list(map(as_text, values))
    for name, label in zip(by, labels, strict=True):
        check_name(f"value of {name}", label, set(runs[name]))
    is_base = (runs[by] == labels).all(axis=1)
    words = " and ".join(f"{name} {label}" for name, label in zip(by, labels, strict=True))
    if is_base.all() or not is_base.any():
        count = "every" if is_base.all() else "no"
        raise ValueError(f"{count} run has {words}, so there is nothing to compare")
    return is_base


def _to_agree_on(grouping: Grouping) -> list[str]:
    """Agents, and a column that the caller derived, bring settings of their own with them."""
    by = grouping.named
    others = grouping.varying() if set(by) <= set(grouping.settings) else []
    pooled = [x for x in grouping.pooled if "agent" not in by or grouping.runs[x].ne("").all()]
    same = ["env", "seed", *grouping.further, *pooled, *others]
    return [name for name in dict.fromkeys(same) if name not in by] or ["agent"]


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


def _as_given(results: pd.DataFrame, grouping: Grouping) -> pd.DataFrame:
    """The keys of each run, with numbers as numbers."""
    first = results[~results.run.duplicated()].set_index("run")
    keys = grouping.runs[grouping.keys].astype(object)
    for name in first.select_dtypes(["number", "bool"]):
        if name in keys:
            keys[name] = keys[name].mask(keys[name] == first[name].map(as_text), first[name])
    return keys
