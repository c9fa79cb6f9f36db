"""The frames of a game, each beside the actor's policy there and its place on a few curves."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps

from fqi.analysis import style

if TYPE_CHECKING:
    from fqi.deep.probes.signals import FilmedGame

_DPI, _PANEL_PIXELS, _LARGEST_SCREEN = 100, (340, 420), (480, 420)
_TITLES = {"value": "value", "elbo": "familiarity (ELBO)"}
_MOST_NAMES = 18


def draw_frames(game: "FilmedGame") -> Iterator[Image.Image]:
    """The axes are drawn once, and only what moves is drawn for each frame."""
    width, height = _PANEL_PIXELS
    figure = Figure((width / _DPI, height / _DPI), _DPI, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    top, *below = figure.subplots(1 + len(game.curves), squeeze=False)[:, 0]
    bars = top.bar(range(len(game.action_names)), 0, animated=True)
    top.set_ylim(0, 1)
    if len(bars) <= _MOST_NAMES:
        top.set_xticks(range(len(bars)), game.action_names, parse_math=False)
    style.dress(top, "action (red: taken)", "probability")
    dots = [_draw_curve(axes, *it) for axes, it in zip(below, game.curves.items(), strict=True)]
    canvas.draw()  # type: ignore[no-untyped-call]
    background = canvas.copy_from_bbox(figure.bbox)  # type: ignore[no-untyped-call]
    for t, frame in enumerate(game.frames):
        canvas.restore_region(background)  # type: ignore[no-untyped-call]
        for action, bar in enumerate(bars):
            bar.set(
                height=game.policy[t, action], color=style.COLOURS[int(action == game.action[t])]
            )
        for dot, values in zip(dots, game.curves.values(), strict=True):
            dot.set_data([t], [values[t]])
        for artist in (*bars, *dots):
            figure.draw_artist(artist)
        yield _side_by_side(frame, Image.fromarray(np.asarray(canvas.buffer_rgba())))  # type: ignore[no-untyped-call]


def _draw_curve(axes: Axes, name: str, values: np.ndarray) -> Line2D:
    """Return the dot that runs along it."""
    axes.plot(values, color=style.COLOURS[0], lw=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    style.dress(axes, "step of the game", _TITLES[name])
    return axes.plot([], [], "o", color=style.COLOURS[1], ms=5, animated=True)[0]


def _side_by_side(frame: Image.Image, panel: Image.Image) -> Image.Image:
    screen = ImageOps.contain(frame.convert("RGB"), _LARGEST_SCREEN, Image.Resampling.BOX)
    whole = Image.new("RGB", (screen.width + panel.width, panel.height), "white")
    whole.paste(screen, (0, (panel.height - screen.height) // 2))
    whole.paste(panel, (screen.width, 0))
    return whole.quantize(method=Image.Quantize.FASTOCTREE)
