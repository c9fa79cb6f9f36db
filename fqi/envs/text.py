"""Opening a user's text file, whichever system saved it."""

import codecs
from pathlib import Path
from typing import TextIO

MAX_TEXT_BYTES = 2**31


def open_text(path: Path) -> TextIO:
    """Open UTF-8, UTF-16 or Windows-1252 text. Every kind of line end reads as a newline."""
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"it has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}")
    with path.open("rb") as file:
        start = file.read(2)
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encodings = ["utf-16"]
    elif start.count(0) == 1:  # an ASCII character in UTF-16, without a byte-order mark
        encodings = ["utf-16-le" if start[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        if _decodes(path, encoding):
            return path.open(encoding=encoding)
    raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def _decodes(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        try:
            while file.read(2**20):
                pass
        except UnicodeError:
            return False
    return True
