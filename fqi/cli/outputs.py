"""The files that a command is asked to write."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

FIGURES = (".png", ".pdf", ".svg")


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def check_output(flag: str, path: Path, suffixes: Sequence[str]) -> None:
    """Refuse before the work what would fail after it."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--{flag} {path}: the name must end in {' or '.join(suffixes)}")
    try:
        if path.is_dir():
            raise ValueError(f"--{flag} {path}: it is a folder")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"--{flag} {path}: cannot write there: {error.strerror}") from None
