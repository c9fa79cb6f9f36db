"""Reading a user's text file, whichever system saved it."""

from pathlib import Path

MAX_TEXT_BYTES = 2**31

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ASCII_SAMPLE_BYTES = 10_000  # the rest of such a file says nothing more about its encoding


def read_utf8(path: Path) -> bytes:
    """The content of a file in UTF-8, UTF-16 or Windows-1252, as UTF-8."""
    import chardet

    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"it has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}")
    content = path.read_bytes()
    sample = _ASCII_SAMPLE_BYTES if content.isascii() else len(content)
    found = chardet.detect(
        content, max_bytes=sample, include_encodings=_ENCODINGS, prefer_superset=False
    )
    if found["encoding"] == "ascii":
        return content
    try:
        return content.decode(found["encoding"] or "utf-8").encode()
    except UnicodeError:
        raise ValueError(
            "it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
        ) from None
