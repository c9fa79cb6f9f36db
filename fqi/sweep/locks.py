"""A lock for each run's folder, which the operating system frees when its holder dies."""

import fcntl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

LOCK_FILE = ".lock"


@contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Hold the folder's lock and give True, or give False if its run is being made."""
    folder.mkdir(exist_ok=True)
    with (folder / LOCK_FILE).open("a+") as file:
        # Only `is_running` takes a shared lock. It is gone in a moment, and must cost no run.
        while not (ours := _take(file, fcntl.LOCK_EX)) and _take(file, fcntl.LOCK_SH):
            fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(0.01)
        yield ours


def check_locks(out: Path) -> None:
    """Refuse a folder without locks, in which two sweeps could spoil each other's runs."""
    with tempfile.TemporaryFile("w", dir=out) as file:
        try:
            _take(file, fcntl.LOCK_EX)
        except OSError as error:
            raise ValueError(
                f"cannot lock runs in {out}, as its file system has no flock ({error.strerror}); "
                "choose an --out on another, such as a local disk, and copy the runs afterwards, "
                "or have it mounted with locks (on Lustre, the option flock or localflock)"
            ) from None


def is_running(folder: Path) -> bool:
    """Whether some process holds the folder's lock. It writes nothing."""
    try:
        with (folder / LOCK_FILE).open() as file:
            return not _take(file, fcntl.LOCK_SH)
    except OSError:
        return False


def _take(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
