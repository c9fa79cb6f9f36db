"""The log columns that sum a run up, and summary.csv, which has their last values."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fqi.analysis.columns import numbers
from fqi.analysis.finding import UNKNOWN, Run
from fqi.analysis.grouping import natural
from fqi.analysis.loading import read_results
from fqi.files import replacing, spreadsheet_text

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
