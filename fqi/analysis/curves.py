"""Learning curves.

A run that ends early keeps its last value, and a cross on the curve marks the place. Leaving it out
from there on would let the mean rise just because a bad run had stopped.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from fqi.analysis import notes, style
from fqi.analysis.aggregates import MEAN, Average
from fqi.analysis.columns import default_x, has_values, numbers, setting_names
from fqi.analysis.deep.units import relabel_steps
from fqi.analysis.grouping import Grouping, Names, group_runs
from fqi.analysis.statistics import Floats, estimate_band
from fqi.analysis.style import Pen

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
        note = notes.describe_average(grouping, self.average, has_value, is_band=True)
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
    note = notes.describe_average(grouping, average, has_value, is_band=True)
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
