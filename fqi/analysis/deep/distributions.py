"""A distributional agent's predictions beside their targets, with a panel per step."""

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fqi.analysis import style

if TYPE_CHECKING:
    from fqi.deep.probes.playback import Distributions

_COLUMNS, _PANEL_INCHES = 3, (2.3, 1.9)
_NAMES = ("predicted", "target", "at the next state")
_COLOURS = (*style.COLOURS[:2], style.GREY)
_VISIBLE = 0.002  # of a probability; atoms beyond the last that has more are cut off


def draw_distributions(found: "Distributions") -> Figure:
    """Bars for a categorical head, and the inverse of the distribution function for quantiles."""
    count = len(found.number)
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    size = max(columns, 1.5) * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.3
    figure = Figure(figsize=size, layout="constrained")
    for i in range(count):
        axes = figure.add_subplot(rows, columns, i + 1)
        shown = [found.predicted[i], found.target[i], found.following[i]]
        shown = shown[:2] if found.terminated[i] else shown
        if found.atoms is None:
            _draw_quantiles(axes, shown)
        else:
            _draw_bars(axes, found.atoms, shown)
        ending = ", terminal" if found.terminated[i] else ""
        about = f"step {found.number[i]}: Q {found.q[i]:.3g}, reward {found.reward[i]:.3g}{ending}"
        axes.set_title(about, fontsize="x-small")
    fullest = max(
        (axes.get_legend_handles_labels() for axes in figure.axes), key=lambda x: len(x[0])
    )
    figure.legend(*fullest, loc="outside lower center", ncols=3, **style.LEGEND)
    return figure


def _draw_bars(axes: Axes, atoms: np.ndarray, probabilities: list[np.ndarray]) -> None:
    spacing = atoms[1] - atoms[0]
    width = 0.85 * spacing / len(probabilities)
    for k, heights in enumerate(probabilities):
        offset = (k - (len(probabilities) - 1) / 2) * width
        axes.bar(atoms + offset, heights, width, color=_COLOURS[k], label=_NAMES[k])
    if len(used := atoms[np.max(probabilities, axis=0) > _VISIBLE]):
        axes.set_xlim(used[0] - 1.5 * spacing, used[-1] + 1.5 * spacing)
    style.dress(axes, "discounted return", "probability")


def _draw_quantiles(axes: Axes, quantiles: list[np.ndarray]) -> None:
    """They are not sorted, so a line that falls shows quantiles that cross."""
    for k, values in enumerate(quantiles):
        tau = (np.arange(len(values)) + 0.5) / len(values)
        axes.plot(tau, values, ("-", "--", ":")[k], color=_COLOURS[k], lw=1.2, label=_NAMES[k])
    axes.set_xlim(0, 1)
    style.dress(axes, "τ", "discounted return")
