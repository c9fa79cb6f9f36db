"""Writing a figure, whole or not at all, and signed so that fqi knows it again."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fqi.files import SIGNATURE, expand_home, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".pdf", ".svg")
_TRUETYPE = 42  # journals refuse matplotlib's default, Type 3
_DPI, _DPI_OF_ONE_PANEL = 150, 300

# An editor, or a document that includes the figure, may keep the signature, but not the way in
# which matplotlib begins the file.
_SIGNED = {
    ".pdf": rb"%%PDF-1\.\d\n%%\xac\xdc \xab\xba\n.*/Creator \(%b\)" % SIGNATURE.encode(),
    ".svg": rb"<\?xml[^>]*>\s*<!DOCTYPE svg.{0,2000}<dc:title>%b</dc:title>" % SIGNATURE.encode(),
}


def write_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Save a figure, whole or not at all, in a form that journals accept.

    Args:
        figure: Any matplotlib figure.
        path: A name that ends in .png, .pdf or .svg. A PDF embeds its fonts as TrueType.
    """
    from matplotlib import rc_context

    path = expand_home(path)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: the name must end in {' or '.join(SUFFIXES)}")
    kind = path.suffix[1:].lower()
    with replacing(path) as file, rc_context({"pdf.fonttype": _TRUETYPE}):
        figure.savefig(
            file,
            format=kind,
            dpi=_DPI_OF_ONE_PANEL if figure.get_figwidth() < 4 else _DPI,
            bbox_inches="tight",
            pad_inches="layout",
            metadata={"Software" if kind == "png" else "Creator": SIGNATURE},
        )


def is_our_figure(path: Path) -> bool:
    """Whether fqi drew this PNG, PDF, SVG or GIF."""
    pattern = _SIGNED.get(path.suffix.lower())
    if pattern:
        return re.match(pattern, path.read_bytes(), re.DOTALL) is not None
    about = _metadata(path)
    return about.get("Software") == SIGNATURE or about.get("comment") == SIGNATURE.encode()


def may_be_our_figure(path: Path) -> bool:
    """Also true of a PNG such as fqi 0.1.0 drew, unsigned. For a name that fqi chose."""
    about = _metadata(path)
    dpi = round(about.get("dpi", [0])[0])
    is_matplotlibs = str(about.get("Software")).startswith("Matplotlib")
    return is_our_figure(path) or (is_matplotlibs and dpi in (_DPI, _DPI_OF_ONE_PANEL))


def _metadata(path: Path) -> dict[Any, Any]:
    """Image.open would object to the size of a figure with hundreds of panels."""
    from PIL.GifImagePlugin import GifImageFile
    from PIL.PngImagePlugin import PngImageFile

    reader = GifImageFile if path.suffix.lower() == ".gif" else PngImageFile
    try:
        with reader(path) as image:
            return image.info
    except (SyntaxError, OSError, ValueError):  # Pillow's ways to say that it is no such image
        return {}
