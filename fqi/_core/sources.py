"""A fingerprint of the kernels' source. setup.py compiles it in, and the import compares it."""

import hashlib
from pathlib import Path


def kernel_sources(folder: Path) -> list[Path]:
    """The Cython and C++ files under `folder`, without editors' hidden lock and backup files."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in {".pyx", ".pxd", ".hpp"} and not path.name.startswith(".")
    )


def kernel_digest(folder: Path) -> str:
    """A digest of the contents of `kernel_sources(folder)`."""
    contents = b"".join(path.read_bytes() for path in kernel_sources(folder))
    return hashlib.sha256(contents).hexdigest()[:16]
