"""Running a task in a folder, and the result.json that says how it went and what made it."""

import errno
import functools
import hashlib
import platform
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fqi import _core
from fqi.logger import DEBUG_FILE, Row
from fqi.registry import fresh_plugins
from fqi.run_folder import DONE, FORMAT_VERSION, log_digest
from fqi.sweep.tasks import Task

Result = dict[str, Any]


def run_task(
    task: Task, folder: Path, on_row: Callable[[Row], None], *, rerun: bool, cores: int = 1
) -> Result:
    """Any error makes a failed result, but for a lack of room: that is no fault of the run's."""
    start = time.perf_counter()
    try:
        with fresh_plugins(task.parts):
            status, message = task.run(folder, on_row, rerun=rerun, cores=cores), None
    except Exception as error:
        if cause := lack_of_room(error):
            raise cause from None
        with (folder / DEBUG_FILE).open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
        status, message = "failed", f"{type(error).__name__}: {error}"
    result = make_result(task, status, message, time.perf_counter() - start)
    if status in DONE:
        result["log_digest"] = log_digest(folder)
    return result


def make_result(task: Task, status: str, error: str | None, seconds: float | None = None) -> Result:
    from importlib.metadata import version

    packages = ["fqi", "numpy", "scipy", *task.packages]
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "error": error,
        "seconds": seconds,
        "backend": task.backend,
        "device": task.device,
        "instruction_set": _core.simd.active(),
        "source_digest": source_digest(),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
    }


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The full disk, quota or limit on a file's size that lies behind an error, if one does."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__context__
    return None


@functools.cache
def source_digest() -> str:
    """A fingerprint of the code that makes runs, the same for a checkout and for its wheel."""
    digest = hashlib.sha256(_core.simd.SOURCE_DIGEST.encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("[!.]*.py")):
        if path.relative_to(package).parts[0] not in ("analysis", "cli", "studies"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
