"""Run folders as one tidy table.

The runs under a folder, with their settings: our own, and those of rllab-style loggers.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fqi.files import expand_home
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import (
    AUTOMATIC,
    CUT_SHORT,
    DAMAGED,
    KIND,
    KINDS,
    PARAMS_FILE,
    RESULT_FILE,
    read_json,
    read_params,
    read_result,
)

if TYPE_CHECKING:
    import pandas as pd

SETTINGS = "settings"  # the column that lists each run's settings, wherever they come to stand

_OURS = ("run", "status", "step", AUTOMATIC, SETTINGS)


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """A row per logged row of each run under `folder`: run, status, settings, step, log columns.

    Before `step`, the column `automatic` names the settings whose values fqi chose, and `settings`
    names them all. A run that logged nothing or is damaged gets one row of gaps, so that it is
    still counted. A log column that has a setting's name gets `_logged` after it.
    """
    return read_results(find_runs(expand_home(folder)))


def read_results(runs: Sequence[Run], columns: Collection[str] | None = None) -> pd.DataFrame:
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


def read_settings(runs: Sequence[Run]) -> pd.DataFrame:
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


UNKNOWN = "unknown"  # the status of another logger's run, which does not record how it ended

_VARIANT_FILE = "variant.json"
_OUR_SETTINGS = ({"env", "wscheme"}, {"env", "agent", "log_period_steps"})
_PICKLES = ("args_data", "variant_data")  # rllab's, in base64
_OTHER_NAMES = {"env": ("env_name", "env_id"), "seed": ("seed", "random_seed")}


@dataclass(frozen=True)
class Run:
    """A folder's settings and result. `name` is its path from the folder that was searched."""

    name: str
    folder: Path
    params: dict[str, Any]
    result: dict[str, Any]
    automatic: tuple[str, ...] = ()  # the settings whose values fqi chose


def find_runs(folder: Path, *, nested: bool = True) -> list[Run]:
    """The runs in a folder, or the one run that it is. A damaged one is left out, with a warning.

    A sweep's folder stands for that sweep, and not for other sweeps that were put inside it.
    """
    if not folder.is_dir():
        reason = "it is a file" if folder.exists() else "there is no such folder"
        raise ValueError(f"{folder} holds no runs: {reason}")
    runs, faults = [], []
    for path, files in _walk(folder, None if nested else 1, set()):
        name = path.relative_to(folder).as_posix() if path != folder else path.resolve().name
        try:
            runs.append(_read(name, path, files))
        except (OSError, ValueError) as error:
            faults.append(str(error))
    if faults and not runs:
        raise ValueError(faults[0])
    if not runs:
        raise ValueError(f"{folder} holds no runs: a run is a folder with a {PROGRESS_FILE}")
    for fault in faults:
        warnings.warn(f"leaving out a run: {fault}", stacklevel=3)
    if any("/" not in run.name and run.result["status"] != UNKNOWN for run in runs):
        apart = {run.name for run in runs if "/" in run.name and run.result["status"] != UNKNOWN}
        if others := sorted({str(folder / name.partition("/")[0]) for name in apart}):
            warnings.warn(f"leaving out the other sweeps in {', '.join(others)}", stacklevel=3)
        return [run for run in runs if run.name not in apart]
    return runs


def _walk(folder: Path, depth: int | None, seen: set[Any]) -> Iterator[tuple[Path, set[str]]]:
    try:
        info, entries = folder.stat(), list(os.scandir(folder))
    except OSError as error:
        warnings.warn(f"leaving out {folder}: {error.strerror}", stacklevel=1)
        return
    if (info.st_dev, info.st_ino) in seen:  # through a link
        return
    seen.add((info.st_dev, info.st_ino))
    names = {entry.name for entry in entries}
    if names & {PARAMS_FILE, _VARIANT_FILE, PROGRESS_FILE}:
        yield folder, names
    if depth != 0:
        for name in sorted(e.name for e in entries if e.is_dir() and not e.name.startswith(".")):
            yield from _walk(folder / name, depth and depth - 1, seen)


def _read(name: str, folder: Path, files: set[str]) -> Run:
    result = read_result(folder)
    params: dict[str, Any] = {}
    for file in (PARAMS_FILE, _VARIANT_FILE):
        if file in files:
            content = read_params(folder) if file == PARAMS_FILE else read_json(folder / file)
            if content is None:
                raise ValueError(f"{folder / file} is damaged: it must hold one JSON object")
            if file == PARAMS_FILE and content.get(KIND) in KINDS:
                del content[KIND]
            params |= _flat(content, "")
    if _VARIANT_FILE not in files and any(params.keys() >= names for names in _OUR_SETTINGS):
        if RESULT_FILE in files and result["status"] == "unfinished":
            warnings.warn(f"{folder / RESULT_FILE} is damaged; the run is unfinished", stacklevel=4)
        automatic = tuple(json.loads(params.pop(AUTOMATIC, "[]")))
        return Run(name, folder, params, result, automatic)
    if "source_digest" in result:  # or it would pass for another logger's run, and for finished
        raise ValueError(f"{folder / PARAMS_FILE} is missing, or has lost settings")
    for ours, theirs in _OTHER_NAMES.items():
        found = [key for key in params if key.rpartition(".")[2] in theirs]
        if params.get(ours) is None and found:
            params[ours] = params.pop(found[-1])
    # Nothing says that logs without settings are seeds of one experiment.
    return Run(name, folder, params or {"folder": name}, {"status": UNKNOWN})


def _flat(content: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Nested keys are joined with dots, and a list becomes its JSON text."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif key not in _PICKLES:
            flat[prefix + key] = json.dumps(value) if isinstance(value, list) else value
    return flat
