"""How every figure looks: its colours and axes, and the place of its legend and its note.

The note under a panel: what was averaged, how many runs, and what could mislead.
"""

import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike

from fqi.analysis.groups import Grouping, title
from fqi.analysis.statistics import MAX_VALUES_FOR_RANGE, Average

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MAX_LINES = 2 * len(COLOURS)
GREY = "0.35"
LEGEND: dict[str, Any] = {
    "frameon": False,
    "fontsize": "x-small",
    "handlelength": 1.8,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
    "borderpad": 0.2,
}

_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_MARKERS = "os^DvP<>"
_SELF_EXPLAINING = ("env", "wscheme", "agent", "arch", "data", "run", "folder", "status")
_MAX_IN_LEGEND = 100  # far more than can be told apart
_LETTER_INCHES, _HANDLE_INCHES, _AXIS_INCHES = 0.055, 0.36, 0.42
_LOG_RANGE = 10


@dataclass(frozen=True)
class Pen:
    """How one group of runs is drawn, and what the legend calls it."""

    label: str
    colour: str
    dashes: LineStyleType = "-"
    marker: str = "o"

    def handle(self, *, line: bool, marker: bool) -> Line2D:
        dashes, shape = self.dashes if line else "", self.marker if marker else ""
        return Line2D([], [], color=self.colour, ls=dashes, marker=shape, ms=4, label=self.label)


Pens = Mapping[tuple[str, ...], Pen]


def choose_pens(grouping: Grouping, names: Sequence[str]) -> Pens:
    """A pen for each combination of these settings. Its label counts the mishaps."""
    pens = {}
    for i, (key, group) in enumerate(grouping.split(names)):
        label = name_group(dict(zip(names, key, strict=True)))
        if label:
            label = f"{label} {dagger(group)}".rstrip()
        turn, place = divmod(i, len(COLOURS))
        pens[key] = Pen(label, COLOURS[place], _DASHES[turn % 4], _MARKERS[i % len(_MARKERS)])
    return pens


def check_room(names: Sequence[str], count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(
            f"the runs differ in {', '.join(names)}, which makes {count} {things} where {limit} "
            "fit; filter the runs (--where), or average over some of these settings (--pool)"
        )


def name_group(labels: Mapping[str, str]) -> str:
    """Such as "uniform, ent_wt 0.1". A setting that the group does not have is left out."""
    bare = {name for name in _SELF_EXPLAINING if labels.get(name) != "none"}
    words = [x if name in bare else f"{name} {x}" for name, x in labels.items() if x]
    if words or not labels:
        return ", ".join(words)
    return "other" if len(labels) > 1 else f"no {next(iter(labels))}"


def dagger(group: Grouping) -> str:
    count = sum(group.mishaps().values())
    return f"†{count}" if count else ""


def dress(axes: Axes, x: str, y: str) -> None:
    """Name the axes after their columns, and mark the random and the expert policy's returns."""
    for axis, column, mark in ((axes.xaxis, x, axes.axvline), (axes.yaxis, y, axes.axhline)):
        axis.set_label_text(title(column), fontsize="small", parse_math=False)
        axis.get_offset_text().set_fontsize("x-small")
        if column.startswith("returns_normalized"):
            for level in (0, 1):
                mark(level, color="0.85", linewidth=0.7, zorder=0)
    axes.tick_params(which="both", labelsize="x-small")
    axes.spines[["top", "right"]].set_visible(False)


def rescale(axes: Axes, axis: str, column: str, values: Iterable[ArrayLike]) -> None:
    """Errors and losses that span an order of magnitude get a logarithmic scale."""
    drawn = np.concatenate([[], *values])
    drawn = drawn[np.isfinite(drawn)]
    is_size = re.search("error|loss|diff_abs", column, re.IGNORECASE) and (drawn >= 0).all()
    positive = drawn[drawn > 0]
    if is_size and len(positive) and positive.max() >= _LOG_RANGE * positive.min():
        scale = getattr(axes, f"set_{axis}scale")
        if len(positive) == len(drawn):
            scale("log")
        else:  # linear below the smallest positive value, or the zeros would vanish
            scale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))


def legend_shape(handles: Sequence[Line2D], inches: float) -> tuple[list[Line2D], int, int]:
    """The handles that a legend of this width lists, and its numbers of columns and rows."""
    listed = [handle for handle in handles if handle.get_label()][:_MAX_IN_LEGEND]
    widths = [_HANDLE_INCHES + _LETTER_INCHES * len(str(h.get_label())) for h in listed]
    for rows in itertools.count(1):
        columns = max(1, math.ceil(len(listed) / rows))
        if columns == 1 or sum(map(max, np.array_split(widths, columns))) <= inches:
            break
    return listed, columns, rows if listed else 0


def add_footer(axes: Axes, handles: Sequence[Line2D], note: Sequence[str]) -> None:
    """Put the legend and the note below the axes, where they hide no data."""
    figure, place = axes.figure, axes.get_subplotspec()
    share = len(place.colspan) / place.get_gridspec().ncols if place else axes.get_position().width
    # Names that are listed downwards leave the axes narrow, so the footer reaches under them.
    side, anchor, margin = ("right", 1, 0.25) if axes.yaxis_inverted() else ("center", 0.5, 0.6)
    inches = share * figure.bbox.width / figure.dpi - margin
    below = axes.transAxes + ScaledTranslation(0, -_AXIS_INCHES, figure.dpi_scale_trans)
    listed, columns, _ = legend_shape(handles, inches)
    if listed:
        labels = [str(handle.get_label()) for handle in listed]
        look: dict[str, Any] = dict(LEGEND, loc=f"upper {side}", ncols=columns, borderaxespad=0)
        legend = axes.legend(
            listed, labels, bbox_to_anchor=(anchor, 0), bbox_transform=below, **look
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    axes.annotate(
        _wrapped(note, max(20, int(inches / _LETTER_INCHES * 1.1))),
        (anchor, 0),
        (0, -2 if listed else 0),
        xycoords=legend if listed else below,
        textcoords="offset points",
        ha=side,
        va="top",
        fontsize="x-small",
        color=GREY,
        parse_math=False,
        annotation_clip=False,
    )


def _wrapped(clauses: Sequence[str], letters: int) -> str:
    """Lines break between the clauses, and within one only if it is too long."""
    whole = [x.replace(" ", "\N{NO-BREAK SPACE}") if len(x) < letters else x for x in clauses]
    return textwrap.fill("; ".join(whole), letters).replace("\N{NO-BREAK SPACE}", " ")


_MAX_LISTED = 4


def describe_final(results: pd.DataFrame, last: int) -> list[str]:
    """The clause that says what a run's final value is, unless each run has only one row."""
    if results.run.is_unique:
        return []
    return ["last row" if last == 1 else f"last {last} rows"]


def count_runs(grouping: Grouping, has_value: pd.Series) -> list[str]:
    """The clauses of a note that account for every run."""
    runs = grouping.runs
    envs, missing = runs.env.nunique(), int((~has_value[runs.index]).sum())
    clauses = [f"{len(runs):,} run" + "s" * (len(runs) > 1) + f" on {envs} envs" * (envs > 1)]
    if mishaps := [f"{count} {status}" for status, count in grouping.mishaps().items() if count]:
        clauses.append("†" + ", ".join(mishaps))
    return clauses + [f"{missing} without a value"] * (missing > 0)


def describe_average(
    grouping: Grouping, average: Average, has_value: pd.Series, *, is_band: bool
) -> list[str]:
    """The clauses of a note that say what is averaged, and what could mislead."""
    runs, keys = grouping.runs, [name for name in grouping.keys if name != "env"]
    valued = runs[has_value[runs.index]]
    cell = [*keys, "env"]
    seeds = valued.drop_duplicates(list({*cell, "seed"})).groupby(cell).size()
    name = "mean" if average.statistic == "mean" else "IQM"
    apart = "env" in grouping.keys or runs.env.nunique() == 1
    if not (seeds > 1).any():
        clauses = ["one seed, so no interval"] * len(seeds[:1])
    elif is_band and apart and seeds.max() <= MAX_VALUES_FOR_RANGE:
        clauses = [f"{name} and range over seeds"]
    else:
        clauses = [f"{name} and 95% interval"]
    clauses += ["none for a single seed"] * bool(seeds.min() == 1 < seeds.max())
    clauses += count_runs(grouping, has_value)
    if pooled := [name for name in grouping.pooled if runs[name].nunique() > 1]:
        clauses.append(f"pooled over {_listed(pooled)}")
    mixed = pooled + ["env"] * (not apart)
    if mixed and keys:
        # The mean weighs environments equally, so only to the IQM does their share of seeds matter.
        kept = valued if average.statistic == "iqm" else valued.drop_duplicates([*keys, *mixed])
        shares = (rows[mixed].value_counts(normalize=True) for _, rows in kept.groupby(keys))
        mixes = {frozenset(each.items()) for each in shares}
        clauses += [f"groups differ in their mix of {_listed(mixed)}"] * (len(mixes) > 1)
    if repeats := runs[cell].assign(twin=grouping.twins).duplicated().sum():
        clauses.append(f"{repeats} repeat another, and count once")
    is_derived = set(keys) - {*grouping.settings, "agent"}
    tied = [name for name in grouping.varying() if name not in (*keys, *pooled)]
    return clauses + [f"groups also differ in {', '.join(tied)}"] * bool(tied and not is_derived)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LISTED else f"{len(names)} settings"
