"""Many progress.csv files as one table.

Most of the cost of reading a small file is setting the parser up. So files that share a header are
joined and parsed in one call, and are parsed one by one only if that goes wrong.
"""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

_BATCH_FILES = 128  # bounds the text that is held at once
_COUNTERS = ("step", "iteration", "itr", "epoch")
_CLOCKS = re.compile(r"(env_?steps|time_?steps|env_?interacts)$", re.IGNORECASE)


def read_logs(
    paths: Mapping[int, Path], cut_off: Sequence[bool], columns: Collection[str] | None
) -> pd.DataFrame:
    """The rows of all the files, in order, indexed by their run's number, as `paths` is.

    `cut_off` says for each run whether its writer may have died in mid-row. A run without a path
    or without rows gets one row of gaps. `step` comes first. `columns` limits what is parsed.
    """
    frames: list[pd.DataFrame] = []
    runs = list(paths)
    for start in range(0, len(runs), _BATCH_FILES):
        logs_by_header = defaultdict(list)
        for run in runs[start : start + _BATCH_FILES]:
            log = _read_log(run, paths[run], cut_off=cut_off[run])
            if log.rows:
                logs_by_header[log.header].append(log)
        for logs in logs_by_header.values():
            frames += _parse_logs(logs, columns)
    with_rows = set().union(*(frame.index.unique() for frame in frames))
    without_rows = [run for run in range(len(cut_off)) if run not in with_rows]
    if without_rows:
        frames.append(pd.DataFrame({"step": np.nan}, index=without_rows))
    return pd.concat(frames).sort_index(kind="stable")


@dataclass(frozen=True)
class _Log:
    """The lines of one run's progress.csv, not yet parsed."""

    run: int
    path: Path
    header: bytes
    rows: list[bytes]


def _read_log(run: int, path: Path, *, cut_off: bool) -> _Log:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        warnings.warn(f"cannot read {path}: {error.strerror}", stacklevel=1)
        content = b""
    lines = content.splitlines()
    if lines and not content.endswith((b"\n", b"\r")):
        lacks_cells = lines[-1].count(b",") < lines[0].count(b",")
        if cut_off or lacks_cells:
            lines.pop()
    lines = [line for line in lines if line.strip(b", \t")]
    header = lines[0] if lines else b""
    rows = [line for line in lines if line != header]  # resuming may repeat the header
    return _Log(run, path, header, rows)


def _parse_logs(logs: list[_Log], columns: Collection[str] | None) -> list[pd.DataFrame]:
    """Logs with one header: in one call if that is sure to be right, and else one by one."""
    if len(logs) > 1:
        joined = _parse_together(logs, columns)
        if joined is not None:
            return [_with_steps(joined)]
    frames = []
    for log in logs:
        try:
            frame = _in_order(_parse([log.header, *log.rows], columns), log.path)
        except ValueError as error:
            reason = " ".join(str(error).split())
            warnings.warn(f"cannot read {log.path}: {reason}", stacklevel=1)
        else:
            frames.append(_with_steps(frame.set_axis(np.full(len(frame), log.run))))
    return frames


def _parse_together(logs: list[_Log], columns: Collection[str] | None) -> pd.DataFrame | None:
    rows = [row for log in logs for row in log.rows]
    owner = np.repeat([log.run for log in logs], [len(log.rows) for log in logs])
    try:
        frame = _parse([logs[0].header, *rows], columns)
    except ValueError:
        return None
    # One file's text would turn the others' numbers into text, and may span lines.
    all_numbers = all(pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes)
    if len(frame) == len(rows) and all_numbers and _counts_up(frame, owner):
        return frame.set_axis(owner)
    return None


def _parse(lines: list[bytes], columns: Collection[str] | None) -> pd.DataFrame:
    if b"," not in lines[0] and (b";" in lines[0] or b"\t" in lines[0]):
        raise ValueError("its columns must be separated by commas")
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                io.BytesIO(b"\n".join(lines)),
                index_col=False,
                skipinitialspace=True,
                low_memory=False,
                usecols=None if columns is None else lambda name: name in columns,
            )
    except pd.errors.ParserWarning:
        raise ValueError("its rows have more cells than its first line has names") from None
    # pandas writes its own index without a name, and a comma at each line's end adds a column.
    for name in frame.columns[1:]:
        if name.startswith("Unnamed: ") and frame.pop(name).notna().any():
            raise ValueError("its first line must name every column")
    return frame.rename(columns=str.strip)


def _counter(frame: pd.DataFrame) -> str | None:
    """The log's own count of iterations, under any usual name."""
    spelled = {name.lower(): name for name in frame} | {name: name for name in frame}
    return next((spelled[name] for name in _COUNTERS if name in spelled), None)


def _clock(frame: pd.DataFrame) -> str | None:
    """The column that says in which order the rows were written."""
    return _counter(frame) or next(filter(_CLOCKS.search, frame.columns), None)


def _counts_up(frame: pd.DataFrame, owner: np.ndarray) -> bool:
    """Whether each file's rows are in order, so that `_in_order` would change nothing."""
    clock = _clock(frame)
    if clock is None:
        return True
    counts = frame[clock].to_numpy(float)
    falls = (np.diff(counts) < 0) & (np.diff(owner) == 0)
    return not (falls.any() or np.isnan(counts).any())


def _in_order(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """One file's rows with the run's end last, even if it was sorted or has a mean row."""
    clock = _clock(frame)
    if clock is None:
        return frame
    counts = pd.to_numeric(frame[clock], errors="coerce")
    if counts.isna().all():
        return frame
    junk = counts.isna().sum()
    if junk:
        warnings.warn(f"{path}: leaving out {junk} rows that have no {clock}", stacklevel=1)
    frame = frame.assign(**{clock: counts})[counts.notna()]
    counts = frame[clock]
    if counts.is_unique and (counts % 1 == 0).all():
        return frame.sort_values(clock)
    if counts.iloc[-1] < counts.max():  # a run that resumed repeats some counts, but ends highest
        raise ValueError(f"its last row has {clock} {counts.iloc[-1]:g}, after {counts.max():g}")
    return frame


def _with_steps(frame: pd.DataFrame) -> pd.DataFrame:
    """Put `step` first: the log's own count of iterations, else that of its rows."""
    counter = _counter(frame)
    steps = frame[counter] if counter else frame.groupby(level=0).cumcount()
    others = frame.drop(columns="step", errors="ignore")
    return pd.concat([steps.rename("step"), others], axis=1)
