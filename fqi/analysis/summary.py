"""How each run ended: a file with a row per run, and a table with a row per group of seeds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

from fqi.analysis.grouping import Group
from fqi.analysis.loading import Run
from fqi.files import replacing, spreadsheet_text
from fqi.run_folder import DONE

MISHAPS = ("diverged", "failed", "unfinished")

_SCORE = "returns_normalized_50_step_mean"
_FINAL_COLUMNS = (
    _SCORE,
    "returns_50_step_mean",
    "returns_normalized",
    "returns",
    "q_error_max",
    "q_error_rms",
)


def write_summary(groups: Sequence[Group], path: Path) -> None:
    """Write each run's status, final figures and settings as CSV."""
    rows = [
        {"run": run.name}
        | {name: run.params.get(name) for name in ("env", "wscheme", "arch", "seed")}
        | {"status": run.result["status"], "iterations_logged": len(run.progress)}
        | {column: _final(run, column) for column in _FINAL_COLUMNS}
        | {"seconds": run.result.get("seconds")}
        | run.params
        | {"error": run.result.get("error") or ""}
        for group in groups
        for run in group.runs + group.repeats
    ]
    as_text = [
        {key: spreadsheet_text(x) if isinstance(x, str) else x for key, x in row.items()}
        for row in rows
    ]
    with replacing(path) as file:
        pd.DataFrame(as_text).to_csv(file, index=False, na_rep="nan", errors="replace")


def format_summary(groups: Sequence[Group]) -> str:
    """The mean over seeds of each group's final figures, with a count of its mishaps."""
    mishaps = [status for status in MISHAPS if any(group.count(status) for group in groups)]
    headers = [*groups[0].labels, "runs", "normalised return", "max |Q - Q*|", *mishaps]
    rows = []
    for group in groups:
        scores, errors = _finals(group, _SCORE), _finals(group, "q_error_max")
        score = f"{np.mean(scores):.2f}" if scores else "nan"
        if len(scores) > 1:
            score += f" ({min(scores):.2f} to {max(scores):.2f})"
        error = f"{np.mean(errors):.3g}" if errors else "nan"
        rows.append(
            [*group.labels.values(), len(group.runs), score, error, *map(group.count, mishaps)]
        )
    return str(tabulate(rows, headers, disable_numparse=True))


def _finals(group: Group, column: str) -> list[float]:
    """The final figures of the runs that came to their end."""
    ended = [run for run in group.runs if run.result["status"] in DONE]
    return [value for run in ended if not math.isnan(value := _final(run, column))]


def _final(run: Run, column: str) -> float:
    """The last value that is not nan, so that a run whose Q overflowed still counts."""
    values = run.progress[column].dropna() if column in run.progress else ()
    return float(np.asarray(values)[-1]) if len(values) else math.nan
