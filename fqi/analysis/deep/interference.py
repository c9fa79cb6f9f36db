"""The figures of the interference probes: td-lambda's gains, and cosines between gradients."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fqi.analysis import style
from fqi.deep.formats import GAINS, GAINS_FILE, GRADIENTS
from fqi.deep.probes.experts import OFFSETS
from fqi.deep.probes.gains import TARGETS
from fqi.files import reading

_LOSSES = {"td": "one-step TD loss", "lambda": "TD(λ) loss", "mc": "Monte-Carlo loss"}
_OBJECTIVES = _LOSSES | {"value": "value"}
_DASHES = ("--", "-", ":")
_PANEL_INCHES = 3.0, 2.4
_GROUPS = 20  # the most points on a line of means


def draw(folder: Path) -> Figure | None:
    """The gains and the drift of a td-lambda run, if it measured any."""
    if not (path := folder / GAINS_FILE).exists():
        return None
    with reading(path):
        found = GAINS.read(path)
    figure, (by_offset, by_time, by_reward, drift) = _panels(2, 2)
    near = found["near_gain"]
    for k, name in enumerate(TARGETS):
        gain, colour = _mean(near[:, k], (0, 1)), style.COLOURS[k]
        by_offset.plot(OFFSETS, gain, _DASHES[k], color=colour, lw=1.2, label=_LOSSES[name])
        others = _mean(found["other_gain"][:, k], (0, 1))
        by_offset.plot(OFFSETS[-1] + 4, others, "o", color=colour, ms=3)
    by_offset.set_xticks(
        [*OFFSETS[:-1:15], OFFSETS[-1] + 4], [*map(str, OFFSETS[:-1:15]), "others"]
    )
    _finish(by_offset, "steps from a sample of the batch", "mean gain")

    own = near[:, TARGETS.index("lambda")]
    batch = own[:, :, OFFSETS == 0]
    parts = {"batch": batch, "neighbours": own[:, :, OFFSETS != 0]}
    parts["others"] = found["other_gain"][:, TARGETS.index("lambda"), :, None]
    for k, (name, gain) in enumerate(parts.items()):
        x, groups = _grouped(found["updates"], _mean(gain, (1, 2)))
        means, colour = [each.mean() for each in groups], style.COLOURS[3 + k]
        by_time.plot(x, means, "os^"[k] + "-", color=colour, lw=1.2, ms=2.5, label=name)
    _finish(by_time, "updates", "mean gain in the TD(λ) loss")

    x, groups = _grouped(found["near_reward_distance"][:, :, OFFSETS == 0], batch)
    by_reward.plot(x, [each.mean() for each in groups], "o-", color=style.COLOURS[3], ms=3)
    _finish(by_reward, "steps to the next reward", "batch's gain in the TD(λ) loss")

    counts = found["drift_count"].sum(axis=0)
    drift.stairs(counts / counts.sum(), np.linspace(-1, 1, len(counts) + 1), fill=True, color="0.5")
    drift.set_yscale("log")
    style.dress(drift, "V at the last visit − V now, clipped to ±1", "share of visits")
    title = f"Gain = loss before an update − loss after it, measured {len(near):,} times"
    figure.suptitle(title, fontsize="small")
    return figure


def draw_cosines(path: Path) -> Figure:
    """Of a file that `fqi deep gradients` has written."""
    with reading(path):
        found = GRADIENTS.read(path)
    figure, panels = _panels(1, 2 + ("features" in found))
    cosines = found["offset_cosine"]
    _draw_spread(panels[0], *_grouped(np.broadcast_to(OFFSETS, cosines.shape), cosines, None))
    _finish(panels[0], "steps from the anchor", "cosine")
    if "features" in found:
        _draw_spread(panels[1], *_grouped(found["partner_distance"], found["partner_cosine"]))
        name = textwrap.shorten(str(found["features"]), 45, placeholder=" …")
        _finish(panels[1], f"mean absolute difference in\n{name}", "cosine")
    counts = found["whole_histogram"]
    edges = np.linspace(-1, 1, len(counts) + 1)
    panels[-1].stairs(counts / counts.sum(), edges, fill=True, color=style.COLOURS[0])
    style.dress(panels[-1], "cosine with the whole buffer's gradient", "share of steps")
    title = f"Gradients of the {_OBJECTIVES[str(found['objective'])]}: "
    title += f"{len(cosines):,} anchors among {counts.sum():,} steps"
    zero = int(found["zero_gradients"])
    figure.suptitle(title + f", of which {zero:,} have none" * bool(zero), fontsize="small")
    return figure


def _panels(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    size = columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.2
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(rows * columns)]


def _draw_spread(axes: Axes, x: list[float], groups: list[np.ndarray]) -> None:
    low, high = np.transpose([np.percentile(each, (25, 75)) for each in groups])
    colour = style.COLOURS[0]
    axes.plot(x, [each.mean() for each in groups], ".-", color=colour, lw=1.2, ms=3, label="mean")
    axes.fill_between(x, low, high, color=colour, alpha=0.2, lw=0, label="middle half")
    sizes = [np.abs(each).mean() for each in groups]  # errors of both signs cancel in the mean
    axes.plot(x, sizes, "--", color=style.COLOURS[1], lw=1.2, label="mean size")


def _finish(axes: Axes, x: str, y: str) -> None:
    axes.axhline(0, color="0.85", linewidth=0.7, zorder=0)
    style.dress(axes, x, y)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, **style.LEGEND)


def _mean(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Of what is finite, and nan where nothing is."""
    return np.ma.filled(np.ma.masked_invalid(values.astype(float)).mean(axes), np.nan)


def _grouped(
    x: np.ndarray, y: np.ndarray, most: int | None = _GROUPS
) -> tuple[list[float], list[np.ndarray]]:
    """The finite y for each x, or for each of `most` ranges of x with about as many in each."""
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known], y[known].astype(float)
    starts = np.unique(x)
    if most and len(starts) > most:
        starts = np.unique(np.quantile(x, np.arange(most) / most, method="lower"))
    group = np.searchsorted(starts, x, side="right") - 1
    members = [group == i for i in range(len(starts))]
    return [x[each].mean() for each in members], [y[each] for each in members]
