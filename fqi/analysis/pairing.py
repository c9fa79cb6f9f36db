"""Each run's partner at a baseline, and the reason why a run has none.

Two runs agree on a setting if its values are equal, or if fqi chose both. So the backend that
follows from a loss, or the optimiser that follows from an architecture, keeps no runs apart. Nor
does a setting that one of them never reads, such as the number of samples with exact data.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from fqi.analysis.folders import UNKNOWN
from fqi.analysis.groups import Grouping, Names, as_text, check_name, group_runs, setting_names
from fqi.analysis.statistics import MEAN, Average, estimate_runs, final_values, keys_as_given
from fqi.fitted.catalog import DATA, DATA_SETTINGS
from fqi.run_folder import CUT_SHORT, DAMAGED

_MAX_NAMED = 20  # runs for each reason


@dataclass(frozen=True)
class Matcher:
    """Compares runs on the settings `names`. The arrays are (runs, names)."""

    runs: pd.Index
    names: list[str]
    codes: np.ndarray
    automatic: np.ndarray
    unread: np.ndarray

    @classmethod
    def on(cls, grouping: Grouping, names: list[str], unread: pd.DataFrame) -> "Matcher":
        codes = np.column_stack([grouping.used[name].factorize()[0] for name in names])
        automatic, idle = (
            flags.reindex(columns=names, fill_value=False).to_numpy(bool)
            for flags in (grouping.automatic, unread)
        )
        return cls(grouping.used.index, names, codes, automatic, idle)

    def partners(self, runs: pd.Index, among: pd.Index) -> dict[str, list[str]]:
        """For each of `runs`, those `among` that agree with it and have the most equal values."""
        chosen = self.codes[:, ~(self.automatic | self.unread).any(axis=0)]
        cells = defaultdict(list)
        for i in self.runs.get_indexer(among):
            cells[chosen[i].tobytes()].append(i)
        found = {}
        for run, i in zip(runs, self.runs.get_indexer(runs), strict=True):
            near = np.array(cells[chosen[i].tobytes()], dtype=int)
            near = near[~self._disagree(i, near).any(axis=1)]
            equal = (self.codes[near] == self.codes[i]).sum(axis=1)
            found[run] = self.runs[near[equal == equal.max(initial=0)]].tolist()
        return found

    def differences(self, runs: Sequence[str], among: pd.Index) -> dict[str, str]:
        """For each of `runs`, the settings in which the nearest `among` disagrees with it."""
        others, found = self.runs.get_indexer(among), {}
        for run, i in zip(runs, self.runs.get_indexer(runs), strict=True):
            disagree = self._disagree(i, others)
            nearest = disagree[disagree.sum(axis=1).argmin()]
            found[run] = ", ".join(self.names[column] for column in np.flatnonzero(nearest))
        return found

    def _disagree(self, run: int, others: np.ndarray) -> np.ndarray:
        both_automatic = self.automatic[others] & self.automatic[run]
        agree = (self.codes[others] == self.codes[run]) | both_automatic
        return np.asarray(~(agree | self.unread[others] | self.unread[run]))


def unread_settings(
    results: pd.DataFrame, grouping: Grouping, names: list[str], is_base: pd.Series
) -> pd.DataFrame:
    """Which runs never read a setting in which the two sides differ, and so have its default.

    Such a run gets no partners whose values are to be told apart, as their mean would pool them.
    """
    runs = grouping.runs
    differing = [
        name
        for name in names
        if name in grouping.settings and set(runs[name][is_base]) != set(runs[name][~is_base])
    ]
    unread = pd.DataFrame(False, runs.index, differing)
    if differing:
        ours = results[results.status != UNKNOWN].drop_duplicates("run").set_index("run")
        values = ours[setting_names(results)].astype(object)
        found = {run: _unread(x) for run, x in values.where(values.notna(), None).T.items()}
        for name in differing:
            unread[name] = [name in found.get(run, ()) for run in runs.index]
            if name in grouping.further and runs[name][is_base].nunique() > 1:
                unread[name] &= is_base
    return unread


def _unread(settings: Any) -> set[str]:
    """As far as the built-in parts say. A plugin might read any setting."""
    if settings.get("agent") is None:
        name, arguments = DATA.parse(settings.get("data") or "")
        if name not in DATA.builtins or "minibatches" in arguments:
            return set()
        return set(DATA_SETTINGS) - set(DATA.builtins[name].traits)

    from fqi.deep.catalog import AGENTS
    from fqi.deep.plan import settings_class

    if settings["agent"] not in AGENTS.builtins:
        return set()
    declared = fields(settings_class(AGENTS.resolve(settings["agent"])))
    run = SimpleNamespace(**{field.name: settings.get(field.name) for field in declared})
    conditions = {field.name: field.metadata.get("only_with") for field in declared}
    return {name for name, when in conditions.items() if when and not when[1](run)}


@dataclass(frozen=True)
class Pairs:
    """`gains` has a value for each run with a partner, and `left_out` a reason for each other."""

    gains: pd.Series
    partners: set[str]
    left_out: dict[str, str]


def pair_runs(
    matcher: Matcher, runs: pd.Index, baseline: pd.Index, finals: pd.Series, statuses: pd.Series
) -> Pairs:
    """Each run's final value minus its partners'. `left_out` covers the baseline's runs too."""
    partners, values = matcher.partners(runs, baseline), finals.dropna().to_dict()
    gains, used = {}, set[str]()
    for run, found in partners.items():
        valued = [partner for partner in found if partner in values]
        if run in values and valued:
            gains[run] = values[run] - sum(values[partner] for partner in valued) / len(valued)
            used.update(valued)

    matched = {partner for found in partners.values() for partner in found}
    alone = matcher.differences([run for run in runs if not partners[run]], baseline)
    alone |= matcher.differences([run for run in baseline if run not in matched], runs)
    left_out = {}
    for run in (*runs, *baseline):
        if run in gains or run in used:
            continue
        if run not in values:
            is_cut_short = statuses[run] in (*CUT_SHORT, DAMAGED)
            left_out[run] = statuses[run] if is_cut_short else "no final value"
        elif run not in alone:
            left_out[run] = "its partner has no final value"
        elif alone[run]:
            left_out[run] = f"no partner, as the nearest run differs in {alone[run]}"
        else:
            left_out[run] = "its partner has a closer match"
    return Pairs(pd.Series(gains, dtype=float), matched, left_out)


def describe_left_out(left_out: Mapping[str, str]) -> str:
    """Each reason, with its runs."""
    by_reason = defaultdict(list)
    for run, reason in left_out.items():
        by_reason[reason].append(run)
    clauses = []
    for reason, runs in by_reason.items():
        clause = f"{reason}: {', '.join(runs[:_MAX_NAMED])}"
        if len(runs) > _MAX_NAMED:
            clause += f" and {len(runs) - _MAX_NAMED:,} more"
        clauses.append(clause)
    return "; ".join(clauses)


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
    finals, settings = final_values(results, y, average.last), keys_as_given(results, grouping)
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
