"""Run folders as one tidy table."""

import json
import os
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from fqi.analysis.finding import Run, find_runs
from fqi.files import expand_home
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import AUTOMATIC, CUT_SHORT, DAMAGED

if TYPE_CHECKING:
    import pandas as pd

SETTINGS = "settings"  # the column that lists each run's settings, wherever they come to stand

_OURS = ("run", "status", "step", AUTOMATIC, SETTINGS)


def load_results(folder: str | os.PathLike[str]) -> "pd.DataFrame":
    """A row per logged row of each run under `folder`: run, status, settings, step, log columns.

    Before `step`, the column `automatic` names the settings whose values fqi chose, and `settings`
    names them all. A run that logged nothing or is damaged gets one row of gaps, so that it is
    still counted. A log column that has a setting's name gets `_logged` after it.
    """
    return read_results(find_runs(expand_home(folder)))


def read_results(runs: Sequence[Run], columns: Collection[str] | None = None) -> "pd.DataFrame":
    """The table of `load_results`. To name the log `columns` that are needed saves time."""
    import pandas as pd

    from fqi.analysis.logs import read_logs

    paths = {}
    for i, run in enumerate(runs):
        if run.result["status"] == DAMAGED:
            reason = run.result.get("error")
            warnings.warn(f"leaving out the damaged run {run.folder}: {reason}", stacklevel=3)
        else:
            paths[i] = run.folder / PROGRESS_FILE
    constants = read_settings(runs)
    logs = read_logs(paths, constants.status.isin(CUT_SHORT).tolist(), columns)
    logs = logs.rename(columns={name: f"{name}_logged" for name in constants})
    parts = [constants.take(logs.index), logs]
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


def read_settings(runs: Sequence[Run]) -> "pd.DataFrame":
    """A row per run: run, status, the settings, and the two lists of their names."""
    import pandas as pd

    names = {"run": [run.name for run in runs], "status": [run.result["status"] for run in runs]}
    settings = pd.DataFrame([run.params for run in runs])
    renamed = settings.rename(columns={name: f"{name}_setting" for name in _OURS})
    lists = {
        AUTOMATIC: [" ".join(run.automatic) for run in runs],
        SETTINGS: json.dumps(list(renamed)),
    }
    return pd.concat([pd.DataFrame(names), renamed, pd.DataFrame(lists, dtype="category")], axis=1)
