"""Users' files: naming them in errors, and writing them whole or not at all."""

import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

SIGNATURE = "Drawn by fqi"  # in the metadata of a figure or a film


def expand_home(path: str | os.PathLike[str]) -> Path:
    """With `~` or `~user` replaced. Path.expanduser would raise on a name such as `~old`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Put the name of `source` before each message, and report a failure to read as bad input.

    Warnings wait until the source has been read, so that a broken one gets a single message.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except OSError as error:
            raise ValueError(f"{source}: {error.strerror or error}") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    for warning in caught:
        warnings.warn(f"{source}: {warning.message}", warning.category, stacklevel=4)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
