"""The runs under a folder, with their settings: our own, and those of rllab-style loggers."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.logger import PROGRESS_FILE
from fqi.run_folder import (
    AUTOMATIC,
    KIND,
    KINDS,
    PARAMS_FILE,
    RESULT_FILE,
    read_json,
    read_params,
    read_result,
)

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
