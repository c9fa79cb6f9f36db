"""A run on a grid: heatmaps of its value, error, weights and policy, still or animated."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from PIL import Image

from fqi.analysis.columns import check_name
from fqi.analysis.grid_figure import LIGHT, draw_cells, draw_policy
from fqi.analysis.grouping import Names, as_list
from fqi.analysis.snapshots import GridRun, Snapshot, open_grid_run
from fqi.envs import Source
from fqi.envs.rendering import find_walls, grid_shape
from fqi.files import SIGNATURE, expand_home, replacing

# Each scale is ordered by lightness, and leaves out its darkest part to the walls.
_LOOKS = {
    "value": ("value", LIGHT),
    "error": ("max |Q − Q*|", ListedColormap(colormaps["OrRd"](np.linspace(0, 0.9, 256)))),
    "weights": ("weights", ListedColormap(colormaps["Purples"](np.linspace(0, 0.85, 256)))),
    "policy": ("policy, over reward", ListedColormap(colormaps["BrBG"](np.linspace(0.25, 0.75)))),
}

_PANEL_INCHES = 3.25
_MAX_FRAMES, _FRAME_MILLISECONDS, _LAST_MILLISECONDS = 100, 200, 1500
_DECADES = 4  # of a logarithmic scale

_Path = str | os.PathLike[str]


def plot_grid(
    axes: Axes, folder: _Path, y: str, *, step: int | None = None, env: Source | None = None
) -> None:
    """The value, error, weights or policy of the run in a folder, at its end or at a snapshot."""
    check_name("map", y, _LOOKS)
    run = open_grid_run(folder, env)
    _set_up(axes, run, y, [run.at(step)])


def draw_grid(
    folder: _Path, y: Names = (), *, step: int | None = None, env: Source | None = None
) -> Figure:
    """A figure with a panel of `plot_grid` for each of `y`; by default for all four."""
    names, run = _map_names(y), open_grid_run(folder, env)
    return _figure(run, names, [run.at(step)])[0]


def animate_grid(folder: _Path, path: _Path, *, y: Names = (), env: Source | None = None) -> None:
    """Write `draw_grid` at each snapshot as a GIF. The colour scales stay the same throughout."""
    if Path(path).suffix.lower() != ".gif":
        raise ValueError(f"{path}: an animation's name must end in .gif")
    names, run = _map_names(y), open_grid_run(folder, env)
    if (count := len(run.snapshots)) == 1:
        raise ValueError(f"{folder} has no snapshots to animate; sweep with --snapshot-every")
    chosen = np.linspace(0, count - 1, min(count, _MAX_FRAMES)).round().astype(int)
    frames = list(_frames(run, names, [run.snapshots[i] for i in chosen]))
    pauses = [_FRAME_MILLISECONDS] * (len(frames) - 1) + [_LAST_MILLISECONDS]
    with replacing(expand_home(path)) as file:
        frames[0].save(
            file,
            "GIF",
            save_all=True,
            append_images=frames[1:],
            duration=pauses,
            loop=0,
            comment=SIGNATURE,
        )


def _map_names(y: Names) -> list[str]:
    for name in (names := as_list(y) or list(_LOOKS)):
        check_name("map", name, _LOOKS)
    return names


def _frames(run: GridRun, names: list[str], snapshots: list[Snapshot]) -> Iterator[Image.Image]:
    """Text is slow to draw, so the labels are drawn once and each frame is painted over them."""
    figure, grid = _figure(run, names, snapshots)
    canvas: Any = FigureCanvasAgg(figure)
    (heading,) = figure.texts
    heading.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for snapshot in snapshots:
        canvas.restore_region(background)
        heading.set_text(_heading(run, snapshot))
        figure.draw_artist(heading)
        for axes, name in zip(grid, names, strict=True):
            _show(axes, run, name, snapshot)
            for artist in (*axes.images, *axes.collections, *axes.spines.values()):
                axes.draw_artist(artist)
        pixels = np.asarray(canvas.buffer_rgba())[..., :3]
        yield Image.fromarray(pixels).quantize()


def _figure(
    run: GridRun, names: Sequence[str], snapshots: Sequence[Snapshot]
) -> tuple[Figure, list[Axes]]:
    columns, (height, width) = min(len(names), 2), grid_shape(run.mdp)
    rows = math.ceil(len(names) / columns)
    tall = np.clip(height / width, 0.3, 2) * (_PANEL_INCHES - 0.7) + 0.35
    figure = Figure(figsize=(columns * _PANEL_INCHES, rows * tall + 0.4), layout="constrained")
    grid = [figure.add_subplot(rows, columns, i + 1) for i in range(len(names))]
    for axes, name in zip(grid, names, strict=True):
        _set_up(axes, run, name, snapshots)
    figure.suptitle(_heading(run, snapshots[0]), fontsize="small", parse_math=False)
    return figure, grid


def _heading(run: GridRun, snapshot: Snapshot) -> str:
    names = [Path(str(run.params.get(name))).name for name in ("env", "wscheme", "arch")]
    when = f"at the end ({run.status})" if snapshot.step is None else f"iteration {snapshot.step}"
    return f"{', '.join(names)}, seed {run.params.get('seed')}\n{when}"


def _set_up(axes: Axes, run: GridRun, name: str, snapshots: Sequence[Snapshot]) -> None:
    """Draw the first snapshot, with a colour scale that suits them all."""
    label, colours = _LOOKS[name]
    cells = np.array([run.cells(name, snapshot) for snapshot in snapshots])
    shown = cells[:, ~find_walls(run.mdp)]
    low, high = float(shown.min()), float(shown.max())
    image = draw_cells(axes, run.mdp, cells[0], colours)
    if name == "policy":
        image.set_norm(CenteredNorm(0, max(-low, high) or 1))
    elif name == "value":
        image.set_norm(Normalize(low, high))
    elif high > 10 * np.quantile(shown, 0.1):
        image.set_norm(LogNorm(max(low, high / 10**_DECADES), high))
    else:
        image.set_norm(Normalize(0, high or 1))
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
    bar.minorticks_off()
    bar.ax.tick_params(labelsize="x-small")
    bar.ax.yaxis.get_offset_text().set_fontsize("x-small")
    axes.set_title(label, fontsize="small")
    axes.set(xticks=[], yticks=[])
    _show(axes, run, name, snapshots[0])


def _show(axes: Axes, run: GridRun, name: str, snapshot: Snapshot) -> None:
    image, shape = axes.images[-1], grid_shape(run.mdp)
    cells = run.cells(name, snapshot)
    if isinstance(image.norm, LogNorm):  # which would take a 0 for a wall
        cells = np.maximum(cells, image.norm.vmin or 0)
    image.set_data(np.where(find_walls(run.mdp), np.nan, cells).reshape(shape))
    if name == "policy":
        for arrows in list(axes.collections):
            arrows.remove()
        draw_policy(axes, run.mdp, run.policy(snapshot), 3.5 / max(shape), raised=False)
