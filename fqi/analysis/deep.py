"""The figures of the deep agents, and of the probes on their checkpoints.

They are drawn from arrays and files alone, so this module loads no torch.
"""

import math
import textwrap
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image, ImageOps

from fqi.analysis import style
from fqi.analysis.groups import group_runs, label_runs
from fqi.deep.formats import GAINS, GAINS_FILE, GRADIENTS, OFFSETS, SCORES, SCORES_FILE, TARGETS
from fqi.files import reading
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import PARAMS_FILE, read_json

if TYPE_CHECKING:
    from fqi.deep.probes.distillation import Masks
    from fqi.deep.probes.playback import Distributions
    from fqi.deep.probes.signals import FilmedGame

# The scores of an elastic run

_WINDOW_STEPS = 1000
_MAX_POINTS = 10_000
_IN_TITLE = ("distance", "elasticity", "coupling_period_steps", "lr", "batch_size", "seed")
_QUIRKS = ("residual_gradient", "uncorrected_replay")
_PROCESS_COLOURS = style.COLOURS[:-1]  # black is the master's


def draw_scores(folder: Path) -> Figure | None:
    """A curve for each process, and the master's evaluations. None before the first checkpoint."""
    if not (path := folder / SCORES_FILE).exists():
        return None
    with reading(path):
        arrays = SCORES.read(path)
    scores = arrays["scores"]
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.add_subplot()
    steps = np.arange(scores.shape[1]) + 1
    stride = len(steps) // _MAX_POINTS + 1
    handles = []
    for process, row in enumerate(scores):
        colour = _PROCESS_COLOURS[process % len(_PROCESS_COLOURS)]
        smooth = pd.Series(row).rolling(_WINDOW_STEPS, min_periods=1).mean().where(~np.isnan(row))
        label = f"process {process} ({arrays['episodes'][process]:,} games)"
        axes.plot(steps[::stride], row[::stride], color=colour, lw=0.5, alpha=0.25)
        handles += axes.plot(steps[::stride], smooth[::stride], color=colour, lw=1.4, label=label)
    log = pd.read_csv(folder / PROGRESS_FILE)
    if "returns_eval" in log:
        log = log.dropna(subset="returns_eval")
        at = log.env_steps / len(scores)
        handles += axes.plot(at, log.returns_eval, "ko--", ms=3, lw=1, label="master, greedy")
    style.dress(axes, "steps of each process", "score")
    axes.set_title(_elastic_title(folder), fontsize="x-small", parse_math=False)
    saved = f"saved {datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M}"
    note = ["faint: the last game's score", f"bold: its mean over {_WINDOW_STEPS:,} steps", saved]
    style.add_footer(axes, handles[-style.MAX_LINES :], note)
    return figure


def _elastic_title(folder: Path) -> str:
    if not (params := read_json(folder / PARAMS_FILE)):  # a run from Python has none
        return "elastic"
    quirks = [name for name in _QUIRKS if params[name]]
    settings = ", ".join(f"{name} {params[name]}" for name in _IN_TITLE)
    return ", ".join([f"elastic on {params['env']}", *quirks]) + "\n" + settings


# The gains of td-lambda, and the cosines between gradients

_LOSSES = {"td": "one-step TD loss", "lambda": "TD(λ) loss", "mc": "Monte-Carlo loss"}
_OBJECTIVES = _LOSSES | {"value": "value"}
_LAMBDA = TARGETS.index("lambda")
_DASHES = ("--", "-", ":")
_PANEL_INCHES = 3.0, 2.4
_GROUPS = 20  # the most points on a line of means


def draw_gains(folder: Path) -> Figure | None:
    """The gains and the drift of a td-lambda run, if it measured any."""
    if not (path := folder / GAINS_FILE).exists():
        return None
    with reading(path):
        found = GAINS.read(path)
    figure, (by_offset, by_time, by_reward, drift) = _panels(2, 2)
    _draw_gain_by_offset(by_offset, found)
    _draw_gain_by_time(by_time, found)
    _draw_gain_by_reward(by_reward, found)
    _draw_drift(drift, found["drift_count"].sum(axis=0))
    count = len(found["updates"])
    heading = f"Gain = loss before an update − loss after it, measured {count:,} times"
    figure.suptitle(heading, fontsize="small")
    return figure


def _draw_gain_by_offset(axes: Axes, found: Mapping[str, np.ndarray]) -> None:
    place_of_others = OFFSETS[-1] + 4
    for k, name in enumerate(TARGETS):
        near = _mean(found["near_gain"][:, k], (0, 1))
        others = _mean(found["other_gain"][:, k], (0, 1))
        axes.plot(OFFSETS, near, _DASHES[k], color=style.COLOURS[k], lw=1.2, label=_LOSSES[name])
        axes.plot(place_of_others, others, "o", color=style.COLOURS[k], ms=3)
    ticks = OFFSETS[:-1:15]
    axes.set_xticks([*ticks, place_of_others], [*map(str, ticks), "others"])
    _finish(axes, "steps from a sample of the batch", "mean gain")


def _draw_gain_by_time(axes: Axes, found: Mapping[str, np.ndarray]) -> None:
    near = found["near_gain"][:, _LAMBDA]
    gains = {
        "batch": near[:, :, OFFSETS == 0],
        "neighbours": near[:, :, OFFSETS != 0],
        "others": found["other_gain"][:, _LAMBDA, :, None],
    }
    for k, (name, gain) in enumerate(gains.items()):
        updates, groups = _grouped(found["updates"], _mean(gain, (1, 2)))
        means = [group.mean() for group in groups]
        colour = style.COLOURS[3 + k]
        axes.plot(updates, means, marker="os^"[k], color=colour, lw=1.2, ms=2.5, label=name)
    _finish(axes, "updates", "mean gain in the TD(λ) loss")


def _draw_gain_by_reward(axes: Axes, found: Mapping[str, np.ndarray]) -> None:
    gain = found["near_gain"][:, _LAMBDA][:, :, OFFSETS == 0]
    distances, groups = _grouped(found["near_reward_distance"][:, :, OFFSETS == 0], gain)
    axes.plot(distances, [group.mean() for group in groups], "o-", color=style.COLOURS[3], ms=3)
    _finish(axes, "steps to the next reward", "batch's gain in the TD(λ) loss")


def _draw_drift(axes: Axes, counts: np.ndarray) -> None:
    edges = np.linspace(-1, 1, len(counts) + 1)
    axes.stairs(counts / counts.sum(), edges, fill=True, color="0.5")
    axes.set_yscale("log")
    style.dress(axes, "V at the last visit − V now, clipped to ±1", "share of visits")


def draw_cosines(path: Path) -> Figure:
    """Of a file that `fqi deep gradients` has written."""
    with reading(path):
        found = GRADIENTS.read(path)
    figure, panels = _panels(1, 3 if "features" in found else 2)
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
    heading = f"Gradients of the {_OBJECTIVES[str(found['objective'])]}: "
    heading += f"{len(cosines):,} anchors among {counts.sum():,} steps"
    if zero := int(found["zero_gradients"]):
        heading += f", of which {zero:,} have none"
    figure.suptitle(heading, fontsize="small")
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


# A distributional agent's predictions, beside their targets

_DISTRIBUTION_COLUMNS = 3
_DISTRIBUTION_INCHES = 2.3, 1.9
_DISTRIBUTION_NAMES = ("predicted", "target", "at the next state")
_DISTRIBUTION_COLOURS = (*style.COLOURS[:2], style.GREY)
_VISIBLE = 0.002  # of a probability; atoms beyond the last that has more are cut off


def draw_distributions(found: "Distributions") -> Figure:
    """Bars for a categorical head, and the inverse of the distribution function for quantiles."""
    count = len(found.number)
    columns, rows = min(count, _DISTRIBUTION_COLUMNS), math.ceil(count / _DISTRIBUTION_COLUMNS)
    size = max(columns, 1.5) * _DISTRIBUTION_INCHES[0], rows * _DISTRIBUTION_INCHES[1] + 0.3
    figure = Figure(figsize=size, layout="constrained")
    for i in range(count):
        axes = figure.add_subplot(rows, columns, i + 1)
        shown = [found.predicted[i], found.target[i]]
        if not found.terminated[i]:
            shown.append(found.following[i])
        if found.atoms is None:
            _draw_quantiles(axes, shown)
        else:
            _draw_bars(axes, found.atoms, shown)
        ending = ", terminal" if found.terminated[i] else ""
        about = f"step {found.number[i]}: Q {found.q[i]:.3g}, reward {found.reward[i]:.3g}{ending}"
        axes.set_title(about, fontsize="x-small")
    entries: dict[str, Any] = {}  # a terminal step's panel lacks one
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=3,
        **style.LEGEND,
    )
    return figure


def _draw_bars(axes: Axes, atoms: np.ndarray, probabilities: list[np.ndarray]) -> None:
    spacing = atoms[1] - atoms[0]
    width = 0.85 * spacing / len(probabilities)
    for k, heights in enumerate(probabilities):
        offset = (k - (len(probabilities) - 1) / 2) * width
        axes.bar(
            atoms + offset,
            heights,
            width,
            color=_DISTRIBUTION_COLOURS[k],
            label=_DISTRIBUTION_NAMES[k],
        )
    if len(used := atoms[np.max(probabilities, axis=0) > _VISIBLE]):
        axes.set_xlim(used[0] - 1.5 * spacing, used[-1] + 1.5 * spacing)
    style.dress(axes, "discounted return", "probability")


def _draw_quantiles(axes: Axes, quantiles: list[np.ndarray]) -> None:
    """They are not sorted, so a line that falls shows quantiles that cross."""
    for k, values in enumerate(quantiles):
        tau = (np.arange(len(values)) + 0.5) / len(values)
        axes.plot(
            tau,
            values,
            ("-", "--", ":")[k],
            color=_DISTRIBUTION_COLOURS[k],
            lw=1.2,
            label=_DISTRIBUTION_NAMES[k],
        )
    axes.set_xlim(0, 1)
    style.dress(axes, "τ", "discounted return")


# An actor's learning signal against its steps

_PROBE_PANEL_INCHES = 2.6, 2.0
_PROBE_TITLES = {
    "entropy": "entropy of the policy",
    "reward_variance": "variance of the mean reward",
    "prediction_error": "error of the next frame",
    "grad_variance": "variance of the gradient",
    "value_error": "mean of (G − V)²",
    "elbo": "familiarity (ELBO)",
}


def mean_and_std(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Over runs, at each step at which any has a checkpoint.

    A run is interpolated between its checkpoints, and keeps its last value, as in any other curve.
    """
    known = table[np.isfinite(table[column])].sort_values("env_steps")
    steps = known.env_steps.unique()
    each = {
        run: np.interp(steps, rows.env_steps, rows[column], left=np.nan)
        for run, rows in known.groupby("run")
    }
    runs = pd.DataFrame(each, index=steps, dtype=float)
    return pd.DataFrame({"mean": runs.mean(axis=1), "std": runs.std(axis=1)})


def draw_probes(table: pd.DataFrame, settings: Mapping[str, Mapping[str, Any]]) -> Figure:
    """A panel per column. Runs share a line if their `settings` differ only in the seed."""
    runs = pd.DataFrame([{"run": run, "status": "finished", **x} for run, x in settings.items()])
    runs = runs.assign(step=0)
    several_envs = label_runs(runs, []).env.nunique() > 1
    grouping = group_runs(runs, ["env"] if several_envs else [])
    pens = style.choose_pens(grouping, grouping.keys)
    shown = [name for name in _PROBE_TITLES if name in table]
    rows = math.ceil(len(shown) / 3)
    columns = math.ceil(len(shown) / rows)
    size = columns * _PROBE_PANEL_INCHES[0], rows * _PROBE_PANEL_INCHES[1] + 0.4
    figure = Figure(figsize=size, layout="constrained")
    for i, name in enumerate(shown):
        axes = figure.add_subplot(rows, columns, i + 1)
        for key, group in grouping.split(grouping.keys):
            of_group = table[table.run.isin(group.runs.index)]
            _draw_line(axes, mean_and_std(of_group, name), pens[key])
        style.dress(axes, "env_steps", _PROBE_TITLES[name])
        axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
    handles = [pen.handle(line=True, marker=True) for pen in pens.values()]
    listed, across, _ = style.legend_shape(handles, size[0])
    note = "one run"
    if len(runs) > 1:
        note = f"mean ± standard deviation over seeds; {len(runs)} runs"
    look = style.LEGEND | {"ncols": across, "title": note, "title_fontsize": "x-small"}
    for text in figure.legend(handles=listed, loc="outside lower center", **look).get_texts():
        text.set_parse_math(False)
    return figure


def _draw_line(axes: Axes, curve: pd.DataFrame, pen: style.Pen) -> None:
    steps, mean, std = curve.index, curve["mean"], curve["std"]
    axes.plot(steps, mean, color=pen.colour, ls=pen.dashes, marker=pen.marker, ms=2.5, lw=1.2)
    axes.fill_between(steps, mean - std, mean + std, color=pen.colour, alpha=0.18, lw=0)


# A game's frames, each beside the actor's policy and values there

_FILM_DPI = 100
_FILM_PANEL_PIXELS = 340, 420
_LARGEST_SCREEN = 480, 420
_CURVE_TITLES = {"value": "value", "elbo": "familiarity (ELBO)"}
_MOST_ACTION_NAMES = 18


def draw_frames(game: "FilmedGame") -> Iterator[Image.Image]:
    """The axes are drawn once, and only what moves is drawn for each frame."""
    width, height = _FILM_PANEL_PIXELS
    figure = Figure((width / _FILM_DPI, height / _FILM_DPI), _FILM_DPI, layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)  # its methods have no types
    top, *below = figure.subplots(1 + len(game.curves), squeeze=False)[:, 0]
    bars = top.bar(range(len(game.action_names)), 0, animated=True)
    top.set_ylim(0, 1)
    if len(bars) <= _MOST_ACTION_NAMES:
        top.set_xticks(range(len(bars)), game.action_names, parse_math=False)
    style.dress(top, "action (red: taken)", "probability")
    dots = [_draw_curve(axes, *it) for axes, it in zip(below, game.curves.items(), strict=True)]
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for t, frame in enumerate(game.frames):
        canvas.restore_region(background)
        for action, bar in enumerate(bars):
            colour = style.COLOURS[1] if action == game.action[t] else style.COLOURS[0]
            bar.set(height=game.policy[t, action], color=colour)
        for dot, values in zip(dots, game.curves.values(), strict=True):
            dot.set_data([t], [values[t]])
        for artist in (*bars, *dots):
            figure.draw_artist(artist)
        yield _side_by_side(frame, Image.fromarray(np.asarray(canvas.buffer_rgba())))


def _draw_curve(axes: Axes, name: str, values: np.ndarray) -> Line2D:
    """Return the dot that runs along it."""
    axes.plot(values, color=style.COLOURS[0], lw=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    style.dress(axes, "step of the game", _CURVE_TITLES[name])
    return axes.plot([], [], "o", color=style.COLOURS[1], ms=5, animated=True)[0]


def _side_by_side(frame: Image.Image, panel: Image.Image) -> Image.Image:
    screen = ImageOps.contain(frame.convert("RGB"), _LARGEST_SCREEN, Image.Resampling.BOX)
    whole = Image.new("RGB", (screen.width + panel.width, panel.height), "white")
    whole.paste(screen, (0, (panel.height - screen.height) // 2))
    whole.paste(panel, (screen.width, 0))
    return whole.quantize(method=Image.Quantize.FASTOCTREE)


# The parts of its observations that an actor needs

_MASKS_SHOWN = 5
_MASK_INCHES = 1.3


def draw_masks(found: "Masks") -> Figure:
    """Some images with their masks; or for vectors, each feature's mask over all the states."""
    figure = _draw_features(found.masks) if found.masks.ndim == 2 else _draw_images(found)
    note = f"KL of the policy: {found.kl:.2g} under this mask, {found.kl_blank:.2g} with all masked"
    figure.supxlabel(note, fontsize="x-small", color=style.GREY)
    return figure


def _draw_images(found: "Masks") -> Figure:
    figure = Figure(
        figsize=(_MASKS_SHOWN * _MASK_INCHES + 0.8, 3 * _MASK_INCHES + 0.3), layout="constrained"
    )
    grid = figure.subplots(3, _MASKS_SHOWN, subplot_kw={"xticks": [], "yticks": []})
    frames, masks = found.frames[:_MASKS_SHOWN], found.masks[:_MASKS_SHOWN]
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
