"""Where the checkpoints of runs are. A file under any other name is the user's."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import BinaryIO

CHECKPOINTS = "checkpoints"
BEST = re.compile(r"best-[+-](?:\d+\.\d{3}|inf)-step-(\d+)\.pt")
PERIODIC = re.compile(r"step-(\d{10})\.pt")


def find_runs(path: Path) -> list[Path]:
    """The deep runs in a folder, sorted by name. A run or a checkpoint is itself."""
    is_one = (path / CHECKPOINTS).is_dir()  # though a rerun that is under way lies inside it
    runs = [] if is_one else sorted(place.parent for place in path.glob(f"*/{CHECKPOINTS}"))
    return runs or [path]


def find_checkpoint(path: Path) -> Path:
    """A file is itself. A run gives its best, or else its last, and so does a folder of one run."""
    if not path.is_dir():
        return path
    runs = find_runs(path)
    if len(runs) > 1:
        raise ValueError(f"{path} holds {len(runs)} deep runs; name one, such as {runs[0]}")
    candidates = [*checkpoints_of(runs[0], PERIODIC), *checkpoints_of(runs[0], BEST)]
    for candidate in reversed(candidates):
        if _is_usable(candidate):
            return candidate
    raise ValueError(f"{path} holds no checkpoint" + (" that is whole" if candidates else ""))


def kept_checkpoints(run: Path) -> list[Path]:
    """A run's periodic checkpoints that are whole, oldest first."""
    return list(filter(_is_usable, checkpoints_of(run, PERIODIC))) or [find_checkpoint(run)]


def checkpoints_of(run: Path, kind: re.Pattern[str]) -> list[Path]:
    """Oldest first. `run` may also be its folder of checkpoints."""
    steps = {}
    for path in [*run.glob("*.pt"), *(run / CHECKPOINTS).glob("*.pt")]:
        if match := kind.fullmatch(path.name):
            steps[path] = int(match[1])
    return sorted(steps, key=steps.__getitem__)


def is_whole(file: Path | BinaryIO) -> bool:
    """Whether a checkpoint's checksums hold, which torch itself does not compare."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except Exception:  # damage shows as nearly any kind
        return False


def _is_usable(path: Path) -> bool:
    if not (whole := is_whole(path)):
        warnings.warn(f"{path} is damaged, and is passed over", stacklevel=3)
    return whole
