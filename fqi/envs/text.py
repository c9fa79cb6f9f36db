"""Reading a user's text file, whichever system saved it."""

import mmap
from pathlib import Path

import numpy as np

Text = bytes | mmap.mmap

MAX_TEXT_BYTES = 2**31

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ASCII_SAMPLE_BYTES = 10_000  # the rest of such a file says nothing more about its encoding


def read_utf8(path: Path) -> Text:
    """The content of a file in UTF-8, UTF-16 or Windows-1252, as UTF-8."""
    import chardet

    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"it has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}")
    if not size:
        return b""
    with path.open("rb") as file:  # a copy would take a third as long as parsing it
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    is_ascii = np.frombuffer(content, np.uint8).max() < 128
    sample = _ASCII_SAMPLE_BYTES if is_ascii else size
    found = chardet.detect(
        content[:sample], max_bytes=sample, include_encodings=_ENCODINGS, prefer_superset=False
    )
    if found["encoding"] == "ascii":
        return content
    try:
        return str(content, found["encoding"] or "utf-8").encode()
    except UnicodeError:
        raise ValueError(
            "it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
        ) from None
