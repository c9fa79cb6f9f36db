"""Run folders as one tidy table."""

import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fqi.logger import PROGRESS_FILE
from fqi.run_folder import PARAMS_FILE, read_json, read_result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Run:
    """One folder's contents."""

    name: str
    params: dict[str, Any]
    result: dict[str, Any]
    progress: "pd.DataFrame"


def load_results(folder: str | os.PathLike[str]) -> "pd.DataFrame":
    """A row per logged iteration of each run in `folder`: `run`, `status`, settings, log columns.

    A run that logged nothing gets one row of gaps, so that it is still counted. A log column
    that has a setting's name gets `_logged` after it.
    """
    import pandas as pd

    frames = []
    for run in read_runs(Path(folder)):
        rows = run.progress if len(run.progress) else pd.DataFrame(index=[0])
        constants = {"run": run.name, "status": run.result["status"], **run.params}
        rows = rows.rename(columns={name: f"{name}_logged" for name in constants})
        frames.append(pd.concat([pd.DataFrame(constants, index=rows.index), rows], axis=1))
    return pd.concat(frames, ignore_index=True)


def read_runs(folder: Path) -> list[Run]:
    """The runs in a sweep's folder, or the one run that `folder` is."""
    runs = []
    for path in [*folder.glob(PARAMS_FILE), *sorted(folder.glob(f"*/{PARAMS_FILE}"))]:
        try:
            if (params := read_json(path)) is None:
                raise ValueError(f"its {PARAMS_FILE} is damaged")
            progress = _read_progress(path.with_name(PROGRESS_FILE))
            runs.append(Run(path.parent.name, params, read_result(path.parent), progress))
        except ValueError as error:
            warnings.warn(f"leaving out {path.parent}: {error}", stacklevel=3)
    if not runs:
        raise ValueError(f"{folder} holds no runs")
    return runs


def _read_progress(path: Path) -> "pd.DataFrame":
    import pandas as pd

    content = path.read_bytes() if path.exists() else b""
    whole_rows = content[: content.rfind(b"\n") + 1]  # a run may be killed in mid-row
    if not whole_rows:
        return pd.DataFrame()
    return pd.read_csv(io.BytesIO(whole_rows))
