"""The note under a panel: what was averaged, how many runs, and what could mislead."""

from collections.abc import Sequence

import pandas as pd

from fqi.analysis.aggregates import Average
from fqi.analysis.grouping import Grouping
from fqi.analysis.statistics import MAX_VALUES_FOR_RANGE

_MAX_LISTED = 4


def describe_final(results: pd.DataFrame, last: int) -> list[str]:
    """The clause that says what a run's final value is, unless each run has only one row."""
    if results.run.is_unique:
        return []
    return ["last row" if last == 1 else f"last {last} rows"]


def count_runs(grouping: Grouping, has_value: pd.Series) -> list[str]:
    """The clauses of a note that account for every run."""
    runs = grouping.runs
    envs, missing = runs.env.nunique(), int((~has_value[runs.index]).sum())
    clauses = [f"{len(runs):,} run" + "s" * (len(runs) > 1) + f" on {envs} envs" * (envs > 1)]
    if mishaps := [f"{count} {status}" for status, count in grouping.mishaps().items() if count]:
        clauses.append("†" + ", ".join(mishaps))
    return clauses + [f"{missing} without a value"] * (missing > 0)


def describe_average(
    grouping: Grouping, average: Average, has_value: pd.Series, *, is_band: bool
) -> list[str]:
    """The clauses of a note that say what is averaged, and what could mislead."""
    runs, keys = grouping.runs, [name for name in grouping.keys if name != "env"]
    valued = runs[has_value[runs.index]]
    cell = [*keys, "env"]
    seeds = valued.drop_duplicates(list({*cell, "seed"})).groupby(cell).size()
    name = "mean" if average.statistic == "mean" else "IQM"
    apart = "env" in grouping.keys or runs.env.nunique() == 1
    if not (seeds > 1).any():
        clauses = ["one seed, so no interval"] * len(seeds[:1])
    elif is_band and apart and seeds.max() <= MAX_VALUES_FOR_RANGE:
        clauses = [f"{name} and range over seeds"]
    else:
        clauses = [f"{name} and 95% interval"]
    clauses += ["none for a single seed"] * bool(seeds.min() == 1 < seeds.max())
    clauses += count_runs(grouping, has_value)
    if pooled := [name for name in grouping.pooled if runs[name].nunique() > 1]:
        clauses.append(f"pooled over {_listed(pooled)}")
    mixed = pooled + ["env"] * (not apart)
    if mixed and keys:
        # The mean weighs environments equally, so only to the IQM does their share of seeds matter.
        kept = valued if average.statistic == "iqm" else valued.drop_duplicates([*keys, *mixed])
        shares = (rows[mixed].value_counts(normalize=True) for _, rows in kept.groupby(keys))
        mixes = {frozenset(each.items()) for each in shares}
        clauses += [f"groups differ in their mix of {_listed(mixed)}"] * (len(mixes) > 1)
    if repeats := runs[cell].assign(twin=grouping.twins).duplicated().sum():
        clauses.append(f"{repeats} repeat another, and count once")
    is_derived = set(keys) - {*grouping.settings, "agent"}
    tied = [name for name in grouping.varying() if name not in (*keys, *pooled)]
    return clauses + [f"groups also differ in {', '.join(tied)}"] * bool(tied and not is_derived)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LISTED else f"{len(names)} settings"
