"""The log columns that sum a run up, and summary.csv, which has their last values.

How the runs ended, as tables with a row per group of seeds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from fqi.analysis.folders import UNKNOWN, Run, read_results
from fqi.analysis.groups import (
    DEEP,
    FITTED,
    MAX_ENVS_APART,
    OTHER,
    Grouping,
    default_y,
    group_runs,
    has_values,
    natural,
    numbers,
)
from fqi.analysis.statistics import final_values
from fqi.files import replacing, spreadsheet_text
from fqi.run_folder import MISHAPS

SCORE = "returns_normalized_50_step_mean"
_COLUMNS = (
    SCORE,
    "returns_50_step_mean",
    "returns_normalized",
    "returns",
    "returns_eval",
    "returns_exact",
    "q_error_max",
    "q_error_rms",
    "v_error_rms",
    "env_steps",
)


def read_scores(runs: Sequence[Run]) -> pd.DataFrame:
    """The table of results with only these columns; with all, if another logger named some."""
    all_ours = all(run.result["status"] != UNKNOWN for run in runs)
    return read_results(runs, ("step", *_COLUMNS) if all_ours else None)


def write_summary(runs: Sequence[Run], results: pd.DataFrame, path: Path) -> None:
    """Write each run's status, last figures and settings as CSV."""
    present = [name for name in _COLUMNS if name in results]
    logged = pd.DataFrame({name: numbers(results, name) for name in present}, index=results.index)
    last = logged.groupby(results.run).last().to_dict("index")
    counts = results.step.groupby(results.run).count().to_dict()
    first = [name for name in ("env", "agent", "wscheme", "arch", "seed") if name in results]
    rows = [
        {"run": run.name}
        | {name: run.params.get(name) for name in first}
        | {"status": run.result["status"], "iterations_logged": counts[run.name]}
        | last[run.name]
        | {"seconds": run.result.get("seconds")}
        | {name: x for name, x in run.params.items() if name not in ("run", "status")}
        | {"automatic": " ".join(run.automatic)}
        | {"error": run.result.get("error") or ""}
        for run in sorted(runs, key=lambda run: [natural(str(run.params.get(n))) for n in first])
    ]
    as_text = [
        {
            spreadsheet_text(key): spreadsheet_text(x) if isinstance(x, str) else x
            for key, x in row.items()
        }
        for row in rows
    ]
    with replacing(path) as file:
        pd.DataFrame(as_text).to_csv(file, index=False, na_rep="nan", errors="replace")


_ERROR, _NORMALISED = "max |Q - Q*|", "normalised return"
_METHODS = {FITTED: ["wscheme"], DEEP: ["agent"], OTHER: []}
_SHOWN = {
    FITTED: {SCORE: _NORMALISED, "q_error_max": _ERROR},
    DEEP: {
        "returns": "return",
        "returns_eval": "greedy return",
        "returns_normalized": _NORMALISED,
        "q_error_max": _ERROR,
        "v_error_rms": "RMS error of V",
        "env_steps": "steps",
    },
}
_CAPTIONS = {
    FITTED: "Returns are means of the last 50 iterations: 0 is a random policy, and 1 the expert.",
    DEEP: "Values are from each run's end.",
    OTHER: "Values are from the last row. These logs do not say whether their runs finished.",
}
_DEEP_NOTES = {
    "returns": "The return is the mean of the last 100 games, with exploration.",
    "returns_eval": "The greedy return is the last evaluation's.",
    "returns_normalized": "The normalised return is the greedy policy's, and exact.",
}
_SHORT_SIGHTED = (
    "Where the discount is too short-sighted for the horizon, 1 is the best possible return."
)
_MAX_PRINTED_ROWS = 80


@dataclass(frozen=True)
class Table:
    """Text to print or to put on a page."""

    headers: list[str]
    rows: list[list[str]]
    caption: str


def format_summary(results: pd.DataFrame) -> str:
    """The tables as text. One that would fill several screens is pooled, and says so."""
    return "\n\n".join(
        f"{tabulate(table.rows, table.headers, disable_numparse=True)}\n\n{table.caption}"
        for table in summary_tables(results, _MAX_PRINTED_ROWS)
    )


def summary_tables(results: pd.DataFrame, max_rows: int | None = None) -> Iterator[Table]:
    """For each kind of run, the mean and range over seeds of each group's final figures."""
    everything = group_runs(results)
    kinds = everything.kinds()
    for kind in (kind for kind in _METHODS if (kinds == kind).any()):
        grouping = everything.only(kinds == kind)
        rows = grouping.rows_of(results)
        leading = [name for name in ("env", *_METHODS[kind]) if grouping.runs[name].any()]
        others = [name for name in ("agent", *grouping.varying()) if name not in leading]
        others = [name for name in others if grouping.runs[name].nunique() > 1]
        notes = _DEEP_NOTES.items() if kind == DEEP else ()
        caption = "\n".join([_CAPTIONS[kind], *(x for name, x in notes if has_values(rows, name))])
        if "discount_digest" in rows and rows.discount_digest.notna().any():
            caption += f"\n{_SHORT_SIGHTED}"
        shown = _SHOWN.get(kind) or dict([(default_y(rows),) * 2])
        finals = {
            header: final_values(rows, column) if column in rows else pd.Series()
            for column, header in shown.items()
            if kind == FITTED or has_values(rows, column)
        }
        if kind == OTHER and (ends := final_values(rows, "step")).nunique() > 1:
            finals["last step"] = ends  # which shows a run that was cut short
        keys = leading + others
        if max_rows:
            keys = _fewer_keys(grouping, keys, others, finals, max_rows)
        if "env" in leading and "env" not in keys:
            finals = {_NORMALISED: finals[_NORMALISED]}  # the others have no common scale
            caption += "\nBrackets hold the range over environments, which count the same."
        elif grouping.runs.seed.nunique() > 1:
            caption += "\nBrackets hold the range over seeds."
        if pooled := [name for name in leading + others if name not in keys]:
            caption += f"\nEach row pools {', '.join(pooled)}; `fqi report` lists them apart."
        yield _table(grouping, keys, finals, caption)


def _fewer_keys(
    grouping: Grouping,
    keys: list[str],
    others: list[str],
    finals: dict[str, pd.Series],
    max_rows: int,
) -> list[str]:
    """While the rows are too many, pool many environments, and then the `others`, bar versions."""
    runs = grouping.runs
    can_pool_envs = runs.env.nunique() > MAX_ENVS_APART and _NORMALISED in finals
    unversioned = [name for name in others if name not in (*grouping.versioned, "agent")]
    for pooled in (["env"] if can_pool_envs else [], unversioned):
        if keys and runs.groupby(keys).ngroups > max_rows:
            keys = [name for name in keys if name not in pooled]
    return keys


def _table(
    grouping: Grouping, keys: list[str], finals: dict[str, pd.Series], caption: str
) -> Table:
    runs = grouping.runs
    cell = runs.groupby(keys).ngroup() if keys else pd.Series(0, runs.index)
    columns = {name: runs[name].groupby(cell).first() for name in keys}
    pools_envs = "env" not in keys and runs.env.nunique() > 1
    if pools_envs:
        columns["envs"] = runs.env.groupby(cell).nunique()
    columns["seeds"] = runs.seed.groupby(cell).nunique()
    if not columns["seeds"].equals(sizes := cell.groupby(cell).size()):
        columns["runs"] = sizes
    for header, values in finals.items():
        keyed = [cell, runs.env, runs.seed, grouping.twins[runs.index]]
        once = values.reindex(runs.index).astype(float).groupby(keyed).mean()
        units = once.groupby(level=[0, 1, 2]).mean()
        if pools_envs:
            units = units.groupby(level=[0, 1]).mean()
            if (lacking := units.isna().groupby(level=0).sum()).any():
                columns["envs without a value"] = lacking
        spread = units.groupby(level=0).agg(["mean", "min", "max", "count"])
        columns[header] = pd.Series([_format(header, *row) for row in spread.to_numpy()])
    for status in MISHAPS:
        if (hit := runs.status == status).any():
            columns[status] = hit.groupby(cell).sum()
    rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
    rows.sort(key=lambda row: [natural(label) for label in row[: len(keys)]])
    return Table(list(columns), rows, caption)


def _format(header: str, mean: float, low: float, high: float, count: int) -> str:
    if header in (_ERROR, "steps"):
        return format(mean, ".3g" if header == _ERROR else ",.0f")
    digits = "z.2f" if header == _NORMALISED else ".4g"
    return f"{mean:{digits}}" + f" ({low:{digits}} to {high:{digits}})" * bool(count > 1)
