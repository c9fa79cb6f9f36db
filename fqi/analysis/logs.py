"""Many progress.csv files as one table.

Most of the cost of reading a small file is setting the parser up. So files that share a header are
joined and parsed in one call, and are parsed one by one only if that goes wrong.
"""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    numbers = list(paths)
    for start in range(0, len(numbers), _BATCH_FILES):
        batches: defaultdict[bytes, dict[int, list[bytes]]] = defaultdict(dict)
        for i in numbers[start : start + _BATCH_FILES]:
            header, *rows = _lines(paths[i], cut_off=cut_off[i]) or [b""]
            if rows := [row for row in rows if row != header]:  # resuming may repeat it
                batches[header][i] = rows
        for header, files in batches.items():
            frames += _parse_batch(header, files, paths, columns)
    if blank := sorted(set(range(len(cut_off))).difference(*(f.index.unique() for f in frames))):
        frames.append(pd.DataFrame({"step": np.nan}, index=blank))
    return pd.concat(frames).sort_index(kind="stable")


def _lines(path: Path, *, cut_off: bool) -> list[bytes]:
    try:
        content = path.read_bytes()
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            warnings.warn(f"cannot read {path}: {error.strerror}", stacklevel=1)
        return []
    lines = content.splitlines()
    is_open = lines and not content.endswith((b"\n", b"\r"))
    if is_open and (cut_off or lines[-1].count(b",") < lines[0].count(b",")):
        lines.pop()
    return [line for line in lines if line.strip(b", \t")]


def _parse_batch(
    header: bytes,
    files: dict[int, list[bytes]],
    paths: Mapping[int, Path],
    columns: Collection[str] | None,
) -> Iterator[pd.DataFrame]:
    owner = np.repeat(list(files), [len(rows) for rows in files.values()])
    try:
        frame = _parse([header, *(row for rows in files.values() for row in rows)], columns)
        if len(files) == 1:
            frame = _in_order(frame, paths[owner[0]])
    except ValueError as error:
        if len(files) == 1:
            reason = " ".join(str(error).split())
            warnings.warn(f"cannot read {paths[owner[0]]}: {reason}", stacklevel=1)
            return
    else:
        if len(files) == 1:
            yield _with_steps(frame.set_axis(owner[: len(frame)]))
            return
        # One file's text would turn the others' numbers into text, and may span lines.
        are_numbers = all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
        if len(frame) == len(owner) and are_numbers and _counts_up(frame, owner):
            yield _with_steps(frame.set_axis(owner))
            return
    for i, rows in files.items():
        yield from _parse_batch(header, {i: rows}, paths, columns)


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
    if (clock := _clock(frame)) is None:
        return True
    counts = frame[clock].to_numpy(float)
    falls = (np.diff(counts) < 0) & (np.diff(owner) == 0)
    return not (falls.any() or np.isnan(counts).any())


def _in_order(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """One file's rows with the run's end last, even if it was sorted or has a mean row."""
    if (clock := _clock(frame)) is None:
        return frame
    counts = pd.to_numeric(frame[clock], errors="coerce")
    if counts.isna().all():
        return frame
    if junk := counts.isna().sum():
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
