"""The parts of its observations that an actor needs."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fqi.analysis import style

if TYPE_CHECKING:
    from fqi.deep.probes.distillation import Masks

_SHOWN, _INCHES = 5, 1.3


def draw_masks(found: "Masks") -> Figure:
    """Some images with their masks; or for vectors, each feature's mask over all the states."""
    figure = _draw_features(found.masks) if found.masks.ndim == 2 else _draw_images(found)
    note = f"KL of the policy: {found.kl:.2g} under this mask, {found.kl_blank:.2g} with all masked"
    figure.supxlabel(note, fontsize="x-small", color=style.GREY)
    return figure


def _draw_images(found: "Masks") -> Figure:
    figure = Figure(figsize=(_SHOWN * _INCHES + 0.8, 3 * _INCHES + 0.3), layout="constrained")
    grid = figure.subplots(3, _SHOWN, subplot_kw={"xticks": [], "yticks": []})
    frames, masks = found.frames[:_SHOWN], found.masks[:_SHOWN]
    if frames.shape[-1] != 3:
        frames = frames.mean(-1, keepdims=True)
    for column, frame, mask in zip(grid.T, frames, masks, strict=True):
        for axes, image in zip(column[:2], (frame, frame * mask), strict=True):
            axes.imshow(image, cmap="gray", vmin=0, vmax=frames.max())
        drawn = column[2].imshow(mask, cmap="viridis", vmin=0, vmax=1)
    for axes, name in zip(grid[:, 0], ("frame", "masked frame", "mask"), strict=True):
        axes.set_ylabel(name, fontsize="small")
    figure.colorbar(drawn, ax=grid[2], pad=0.02).ax.tick_params(labelsize="x-small")
    return figure


def _draw_features(masks: np.ndarray) -> Figure:
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes, features = figure.add_subplot(), np.arange(masks.shape[1])
    axes.bar(features, masks.mean(0), color=style.COLOURS[0])
    axes.vlines(features, *np.quantile(masks, [0.1, 0.9], axis=0), color="black", lw=0.8)
    axes.set_ylim(0, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.dress(axes, "feature", "mask: mean, and 10% to 90%")
    return figure
