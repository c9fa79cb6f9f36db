"""Final values against a setting, with intervals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from fqi.analysis import notes, style
from fqi.analysis.aggregates import MEAN, Average, estimate_runs, final_values
from fqi.analysis.grouping import Grouping, Names, as_list, group_runs
from fqi.analysis.statistics import Floats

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
        note = notes.describe_average(grouping, self.average, finals.notna(), is_band=False)
        return [*notes.describe_final(results, self.average.last), *note]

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
