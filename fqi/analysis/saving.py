"""Writing a figure, whole or not at all."""

from pathlib import Path

from matplotlib.figure import Figure

from fqi.files import replacing


def write_figure(figure: Figure, path: Path) -> None:
    """Save in the format that the name ends in."""
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")
