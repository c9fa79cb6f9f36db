"""Learning curves.

A run that ends early keeps its last value, and a cross on the curve marks the place. Leaving it out
from there on would let the mean rise just because a bad run had stopped.

Final values against a setting, with intervals.

A point per run: its final value of one column against that of another.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from fqi.analysis import style
from fqi.analysis.deep import relabel_steps
from fqi.analysis.groups import (
    Floats,
    Grouping,
    Names,
    as_list,
    default_x,
    group_runs,
    has_values,
    numbers,
    setting_names,
)
from fqi.analysis.statistics import MEAN, Average, estimate_band, estimate_runs, final_values
from fqi.analysis.style import Pen
from fqi.checks import COUNT
from fqi.run_folder import MISHAPS

Traces = Mapping[str, tuple[Floats, Floats]]  # the x and y of each run that has any

_MAX_POINTS = 400
_ERROR_PENS = {
    "q_error_rms": Pen("total", "#000000"),
    "propagated_error_rms": Pen("propagated", style.COLOURS[0], "--"),
    "fit_error_rms": Pen("fit", style.COLOURS[1]),
    "sampling_error_rms": Pen("sampling", style.COLOURS[2], "-."),
}


def plot_curves(
    axes: Axes,
    results: pd.DataFrame,
    y: str,
    *,
    x: str | None = None,
    by: Names = (),
    average: Average = MEAN,
) -> None:
    """`y` against the iteration, the environment steps or any rising `x`, a line per `by`."""
    grouping = group_runs(results, by, average.pool)
    curves = Curves.plan(grouping, grouping.keys, average)
    style.add_footer(axes, curves.handles(), curves.draw(axes, results, grouping, y, x))


def plot_error_split(axes: Axes, results: pd.DataFrame, *, average: Average = MEAN) -> None:
    """The RMS of Q - Q*, and of its fit, sampling and propagated terms, for one configuration."""
    grouping = group_runs(results, (), average.pool)
    check_error_split(results)
    if grouping.further:
        raise ValueError(
            f"the error split shows one configuration, and these runs differ in "
            f"{', '.join(grouping.further)}; filter them, or pool those settings"
        )
    note = draw_error_split(axes, results, grouping, average)
    style.add_footer(axes, error_handles(results), note)


@dataclass(frozen=True)
class Curves:
    """A line for each combination of `lines`."""

    lines: list[str]
    pens: style.Pens
    average: Average

    @classmethod
    def plan(cls, grouping: Grouping, lines: list[str], average: Average) -> "Curves":
        pens = style.choose_pens(grouping, lines)
        if grouping.further:  # else each line was asked for
            style.check_room(lines, len(pens), style.MAX_LINES, "lines")
        return cls(lines, pens, average)

    def handles(self) -> list[Line2D]:
        return [pen.handle(line=True, marker=False) for pen in self.pens.values()]

    def draw(
        self, axes: Axes, results: pd.DataFrame, grouping: Grouping, y: str, x: str | None
    ) -> list[str]:
        """Draw these runs, and return the clauses of the note."""
        x = x or default_x(results)
        traces = _traces(results, x, y)
        drawn = [
            _draw_line(axes, traces, group, self.pens[key], self.average)
            for key, group in grouping.split(self.lines)
        ]
        has_value = grouping.runs.index.to_series().isin(traces.keys())
        note = style.describe_average(grouping, self.average, has_value, is_band=True)
        note += _finish(axes, x, y, drawn)
        relabel_steps(axes, grouping.runs.agent)
        return note


def check_error_split(results: pd.DataFrame) -> None:
    if not set(_ERROR_PENS) <= set(results) or not has_values(results, "fit_error_rms"):
        raise ValueError("these runs logged no error split; only fitted Q-iteration does")


def error_handles(results: pd.DataFrame) -> list[Line2D]:
    terms = [pen for column, pen in _ERROR_PENS.items() if results[column].any()]
    return [pen.handle(line=True, marker=False) for pen in terms]


def draw_error_split(
    axes: Axes, results: pd.DataFrame, grouping: Grouping, average: Average
) -> list[str]:
    """Draw these runs, and return the clauses of the note."""
    drawn, logged = [], set[str]()
    for column, pen in _ERROR_PENS.items():
        traces = _traces(results, "step", column)
        logged |= traces.keys()
        if any(values.any() for _, values in traces.values()):  # exact data has no sampling error
            drawn.append(_draw_line(axes, traces, grouping, pen, average))
    has_value = grouping.runs.index.to_series().isin(logged)
    note = style.describe_average(grouping, average, has_value, is_band=True)
    return note + _finish(axes, "step", "RMS error", drawn)


def _traces(results: pd.DataFrame, x: str, y: str) -> Traces:
    if x in setting_names(results):
        raise ValueError(f"{x!r} is a setting; a curve needs a column that rises during a run")
    xs, ys = (numbers(results, column).to_numpy() for column in (x, y))
    usable, traces = ~np.isnan(xs + ys), {}
    for run, rows in results.groupby("run", sort=False).indices.items():
        if len(rows := rows[usable[rows]]):
            if x not in ("step", "env_steps") and (np.diff(xs[rows]) < 0).any():
                raise ValueError(f"{x!r} falls during run {run}; it needs a scatter, not a curve")
            rows = rows[np.argsort(xs[rows], kind="stable")]
            traces[run] = xs[rows], ys[rows]
    return traces


def _draw_line(axes: Axes, traces: Traces, group: Grouping, pen: Pen, average: Average) -> Floats:
    """Draw the group from where all of its runs have begun, and return the line's values."""
    if not (names := [run for run in group.runs.index if run in traces]):
        return np.empty(0)
    logged = [traces[run][0] for run in names]
    grid = np.unique(np.concatenate(logged))
    grid = grid[grid >= max(xs[0] for xs in logged)]
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _MAX_POINTS)).round().astype(int)]
    blocks, envs = group.by_block({run: np.interp(grid, *traces[run]) for run in names})
    centre, low, high = estimate_band(blocks.T, envs, average.statistic)
    axes.fill_between(grid, low, high, color=pen.colour, alpha=0.16, linewidth=0)
    marker = "o" if len(grid) == 1 else ""
    axes.plot(grid, centre, color=pen.colour, linestyle=pen.dashes, linewidth=1.1, marker=marker)
    # Runs that log at their own pace end a little apart, so early means by a whole row or more.
    gaps = [(xs[-1], xs[-1] - xs[-2] if len(xs) > 1 else 0) for xs in logged]
    if ends := [end for end, gap in gaps if end < grid[-1] and end + gap <= grid[-1]]:
        heights = np.interp(ends, grid, centre)
        axes.scatter(ends, heights, 16, pen.colour, marker="x", linewidths=0.9, gid="ended")
    return centre


def _finish(axes: Axes, x: str, y: str, drawn: list[Floats]) -> list[str]:
    """Dress the axes, and return the clause that explains any crosses."""
    style.dress(axes, x, y)
    style.rescale(axes, "y", y, drawn)
    if x in ("step", "env_steps", "total_samples"):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    ended = any(part.get_gid() == "ended" for part in axes.collections)
    return ["× a run ends, and its last value is kept"] * ended


_LETTERS_ACROSS = 42  # of tick labels that fit side by side in a paper's column
_LOG_RANGE = 8


def plot_comparison(
    axes: Axes, results: pd.DataFrame, y: str, *, x: str, by: Names = (), average: Average = MEAN
) -> None:
    """The final `y` against the setting `x`, a line per `by`. Long names are listed downwards."""
    grouping = group_runs(results, [x, *as_list(by)], average.pool)
    comparison = Comparison.plan(grouping, x, grouping.keys[1:], average)
    style.add_footer(axes, comparison.handles(), comparison.draw(axes, results, grouping, y, x))


@dataclass(frozen=True)
class Comparison:
    """A pen for each combination of `lines`, and a place on the axis for each value of x."""

    lines: list[str]
    pens: style.Pens
    places: dict[str, float]
    scale: str  # "linear", "log", or "names"
    average: Average

    @classmethod
    def plan(cls, grouping: Grouping, x: str, lines: list[str], average: Average) -> "Comparison":
        pens = style.choose_pens(grouping, lines)
        style.check_room(lines, len(pens), style.MAX_LINES, "lines")
        labels = [label for (label,), _ in grouping.split([x])]
        values = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy(float)
        if len(labels) == 1 or not np.isfinite(values).all():
            values, scale = np.arange(len(labels)), "names"
        else:
            scale = "log" if 0 < _LOG_RANGE * values.min() <= values.max() else "linear"
        return cls(lines, pens, dict(zip(labels, values.tolist(), strict=True)), scale, average)

    @property
    def downwards(self) -> bool:
        letters = (2 + max(map(len, self.places))) * len(self.places)
        return self.scale == "names" and letters > _LETTERS_ACROSS

    def handles(self) -> list[Line2D]:
        return [pen.handle(line=self.scale != "names", marker=True) for pen in self.pens.values()]

    def draw(
        self, axes: Axes, results: pd.DataFrame, grouping: Grouping, y: str, x: str | None
    ) -> list[str]:
        """Draw these runs, and return the clauses of the note."""
        x, finals, drawn = str(x), final_values(results, y, self.average.last), []
        for key, line in grouping.split(self.lines):
            points = {label: group for (label,), group in line.split([x])}
            drawn.append(self._draw_line(axes, key, points, finals))
        style.rescale(axes, "x" if self.downwards else "y", y, drawn)
        names = [label or "none" for label in self.places]
        if self.downwards:
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.set_yticks(range(len(names)), names, parse_math=False)
            axes.set_yticks(np.arange(len(names) - 1) + 0.5, minor=True)
            axes.tick_params(axis="y", which="both", length=0)
            axes.grid(axis="y", which="minor", color="0.92", linewidth=0.6)
            style.dress(axes, y, "" if x in ("wscheme", "env", "agent") else x)
        else:
            axes.set_xscale("log" if self.scale == "log" else "linear")
            axes.set_xticks(list(self.places.values()), names, parse_math=False)
            axes.xaxis.set_minor_locator(NullLocator())
            if self.scale == "names":
                axes.set_xlim(-0.5, len(names) - 0.5)
            style.dress(axes, x, y)
        note = style.describe_average(grouping, self.average, finals.notna(), is_band=False)
        return [*style.describe_final(results, self.average.last), *note]

    def _draw_line(
        self, axes: Axes, key: tuple[str, ...], points: dict[str, Grouping], finals: pd.Series
    ) -> Floats:
        pen, places = self.pens[key], np.array([self.places[label] for label in points])
        found = [estimate_runs(group, finals, self.average) for group in points.values()]
        value, low, high = np.array([[each.value, each.low, each.high] for each in found]).T
        places = self._dodged(places, list(self.pens).index(key))
        across = slice(None, None, -1 if self.downwards else 1)
        bars = axes.hlines if self.downwards else axes.vlines
        bars(places, low, high, color=pen.colour, linewidth=1)
        dashes = "" if self.scale == "names" else pen.dashes
        xy = (places, value)[across]
        axes.plot(*xy, color=pen.colour, ls=dashes, lw=1.1, marker=pen.marker, markersize=3.5)
        for place, end, group in zip(places, np.fmax(value, high), points.values(), strict=True):
            if (text := style.dagger(group)) and np.isfinite(end):
                axes.annotate(
                    text,
                    (place, end)[across],
                    (3, 0) if self.downwards else (0, 2),
                    textcoords="offset points",
                    ha="left" if self.downwards else "center",
                    va="center" if self.downwards else "bottom",
                    color=pen.colour,
                    fontsize="xx-small",
                )
        return np.asarray(value)

    def _dodged(self, places: Floats, line: int) -> Floats:
        """Shift each line a little, so that its intervals hide no others."""
        shift = (line - (len(self.pens) - 1) / 2) / len(self.pens)
        every = np.sort(list(self.places.values()))
        if self.scale == "log":
            return np.asarray(places * (every[1:] / every[:-1]).min() ** (0.2 * shift))
        if self.scale == "names":
            return places + shift * min(0.75, 0.18 * len(self.pens))
        return np.asarray(places + shift * 0.1 * np.diff(every).min())


def plot_scatter(
    axes: Axes, results: pd.DataFrame, y: str, *, x: str, by: Names = (), last: int = 1
) -> None:
    """Each run's mean of its `last` values of `y` against that of `x`, a colour per `by`."""
    grouping = group_runs(results, by)
    scatter = Scatter.plan(grouping, grouping.named, COUNT.integer("last", last))
    style.add_footer(axes, scatter.handles(), scatter.draw(axes, results, grouping, y, x))


@dataclass(frozen=True)
class Scatter:
    """A pen for each combination of `inked`. A run with a mishap is drawn hollow."""

    inked: list[str]
    pens: style.Pens
    last: int

    @classmethod
    def plan(cls, grouping: Grouping, inked: list[str], last: int) -> "Scatter":
        return cls(inked, style.choose_pens(grouping, inked), last)

    def handles(self) -> list[Line2D]:
        return [pen.handle(line=False, marker=True) for pen in self.pens.values()]

    def draw(
        self, axes: Axes, results: pd.DataFrame, grouping: Grouping, y: str, x: str | None
    ) -> list[str]:
        """Draw these runs, and return the clauses of the note."""
        x = str(x)
        xs, ys = (final_values(results, column, self.last) for column in (x, y))
        size = float(np.clip(2500 / len(xs), 6, 16))
        for key, group in grouping.split(self.inked):
            pen, names = self.pens[key], group.runs.index
            faces = np.where(group.runs.status.isin(MISHAPS), "white", pen.colour).tolist()
            dots = axes.scatter(xs[names], ys[names], size, faces, marker=pen.marker, alpha=0.7)
            dots.set(edgecolor=pen.colour, linewidth=0.6)
        style.rescale(axes, "x", x, [xs])
        style.rescale(axes, "y", y, [ys])
        style.dress(axes, x, y)
        counts = style.count_runs(grouping, xs.notna() & ys.notna())
        note = style.describe_final(results, self.last)
        note += [clause + " (hollow)" * clause.startswith("†") for clause in counts]
        mixed = [name for name in grouping.varying() if name not in self.inked]
        return note + [f"runs also differ in {', '.join(mixed)}"] * bool(mixed)
