"""Whole figures, with a panel per environment. They use no pyplot, so need no display."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from fqi.analysis import style
from fqi.analysis.groups import (
    MAX_ENVS_APART,
    Grouping,
    Names,
    as_list,
    check_name,
    default_y,
    group_runs,
    has_values,
    numbers,
    setting_names,
)
from fqi.analysis.plots import (
    Comparison,
    Curves,
    Scatter,
    check_error_split,
    draw_error_split,
    error_handles,
)
from fqi.analysis.statistics import MEAN, Average

KINDS = ("curves", "comparison", "scatter", "error_split")

_WIDTH, _HEIGHT, _LEGEND_ROW, _LISTED_ROW = 3.25, 2.55, 0.135, 0.07  # inches
_MAX_ERROR_PANELS = 36
_NORMALISED = "returns_normalized"

Panel = tuple[str, Grouping]


def draw_panels(
    results: pd.DataFrame,
    y: str | None = None,
    *,
    x: str | None = None,
    by: Names = (),
    kind: str | None = None,
    average: Average = MEAN,
) -> Figure:
    """A figure with a panel per environment, or with one if `average` pools "env".

    `kind` is one of KINDS: by default a comparison if `x` is a setting, and else curves. Without
    `y`, each panel shows the best measure of success that its runs have. Without `by`, curves that
    are too many to tell apart are pooled into one per scheme or agent, and the figure says so.
    So are more than 24 environments, each on its own scale unless `y` is normalised.
    """
    kind = kind or default_kind(results, x)
    _check(results, kind, y, x)
    pool, asked = as_list(average.pool), as_list(by)
    by = asked or [name for name in _methods(results) if name not in (x, *pool)]
    across = [str(x)] * (kind == "comparison")
    apart = ["env"] * ("env" not in (*pool, *by, x))
    grouping = group_runs(results, [*apart, *across, *by], pool)
    if kind == "error_split":
        return _draw_errors(results, grouping, average)
    is_crowded = bool(apart) and grouping.runs.env.nunique() > MAX_ENVS_APART
    if is_crowded:
        apart = []
        grouping = group_runs(results, [*across, *by], [*pool, "env"])
    if kind == "curves" and not asked:
        grouping = _thinned(grouping, by)
    lines = [name for name in grouping.keys if name not in (*apart, *across)]
    plan: Curves | Comparison | Scatter
    height = _HEIGHT
    if kind == "comparison":
        plan = Comparison.plan(grouping, str(x), lines, average)
        if plan.downwards:
            height = max(height, 1.1 + _LISTED_ROW * len(plan.places) * (1.5 + len(plan.pens)))
    elif kind == "scatter":
        plan = Scatter.plan(grouping, by, average.last)
    else:
        plan = Curves.plan(grouping, lines, average)
    panels = list(_panels(grouping, apart, by_kind=kind == "curves"))
    if is_crowded:
        panels = list(_of_many_envs(results, panels, y))
    figure, grid = _frame(panels, plan.handles(), height)
    for axes, (_, group) in zip(grid, panels, strict=True):
        rows = group.rows_of(results)
        shown = y or default_y(rows)
        is_scaled = is_crowded and kind != "scatter" and "normalized" not in shown
        note = plan.draw(axes, _scaled(rows, group, shown) if is_scaled else rows, group, shown, x)
        if is_scaled:
            is_downwards = isinstance(plan, Comparison) and plan.downwards
            label = (axes.xaxis if is_downwards else axes.yaxis).label
            label.set_text(f"{label.get_text()}, scaled")
            note.append("each env's values are divided by their largest size")
        style.add_footer(axes, [], note)
    return figure


def default_kind(results: pd.DataFrame, x: str | None) -> str:
    return "comparison" if x in (*setting_names(results), "env", "agent") else "curves"


def _check(results: pd.DataFrame, kind: str, y: str | None, x: str | None) -> None:
    check_name("kind", kind, KINDS)
    if kind == "error_split" and (x or y):
        raise ValueError("the error split has its own columns, so it takes no x or y")
    if kind in ("comparison", "scatter") and x is None:
        raise ValueError(f"a {kind} needs an x")
    for name in (y, x):
        if name is not None:
            check_name("column", name, [*results.columns, "env", "agent"])
    if y is not None and not has_values(results, y):
        raise ValueError(f"none of these runs has a value of {y!r}")


def _methods(results: pd.DataFrame) -> list[str]:
    """What names a line if the caller does not say."""
    names = setting_names(results)
    return [n for n in ("agent", "wscheme", "folder") if n in names and has_values(results, n)]


def _thinned(grouping: Grouping, by: list[str]) -> Grouping:
    if len(grouping.runs[[*by, *grouping.further]].drop_duplicates()) <= style.MAX_LINES:
        return grouping
    kept = [name for name in grouping.further if name in grouping.versioned]
    pooled = [name for name in grouping.further if name not in kept]
    return replace(grouping, further=kept, pooled=[*grouping.pooled, *pooled])


def _of_many_envs(results: pd.DataFrame, panels: Sequence[Panel], y: str | None) -> Iterator[Panel]:
    """Unless `y` is given, environments without a normalised return get a panel of their own."""
    is_split = y is None and _NORMALISED in results
    normalised = results.run[results[_NORMALISED].notna()].unique() if is_split else []
    for _, group in panels:
        envs = group.runs.env
        has_it = envs.isin(envs[envs.index.isin(normalised)])
        for part in (has_it, ~has_it):
            if (count := envs[part].nunique()) == 1:
                yield envs[part].iloc[0], group.only(part)
            elif count:
                yield f"{count:,} environments, pooled", group.only(part)


def _scaled(rows: pd.DataFrame, group: Grouping, y: str) -> pd.DataFrame:
    """Or the environment with the largest rewards would be all that a mean shows."""
    values = numbers(rows, y)
    largest = values.abs().groupby(rows.run.map(group.runs.env).to_numpy()).transform("max")
    return rows.assign(**{y: values / largest.mask(largest == 0, 1).to_numpy()})


def _panels(grouping: Grouping, names: list[str], *, by_kind: bool) -> Iterator[Panel]:
    """Deep runs count their steps in another unit, so their curves need panels of their own."""
    for key, group in grouping.split(names):
        title = ", ".join(style.name_group({n: x}) for n, x in zip(names, key, strict=True) if x)
        kinds = group.kinds()
        for kind in sorted(set(kinds)) if by_kind else [None]:
            yield title, group.only(kinds == kind) if kind else group


def _draw_errors(results: pd.DataFrame, grouping: Grouping, average: Average) -> Figure:
    check_error_split(results)
    logged = set(results.run[results.fit_error_rms.notna()])
    panels = [
        (title, group)
        for title, group in _panels(grouping, grouping.keys, by_kind=False)
        if logged & set(group.runs.index) or (group.runs.agent == "fqi").any()
    ]
    style.check_room(grouping.keys, len(panels), _MAX_ERROR_PANELS, "panels")
    figure, grid = _frame(panels, error_handles(results), _HEIGHT)
    for axes, (_, group) in zip(grid, panels, strict=True):
        rows = group.rows_of(results)
        style.add_footer(axes, [], draw_error_split(axes, rows, group, average))
    return figure


def _frame(
    panels: Sequence[Panel], handles: Sequence[Line2D], height: float
) -> tuple[Figure, list[Axes]]:
    """An empty figure with titles and a legend. It grows to fit them."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    listed, legend_columns, legend_rows = style.legend_shape(handles, columns * _WIDTH - 0.1)
    size = columns * _WIDTH, rows * height + _LEGEND_ROW * legend_rows
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(hspace=0.06, wspace=0.04))
    grid = [figure.add_subplot(rows, columns, i + 1) for i in range(len(panels))]
    for axes, (title, _) in zip(grid, panels, strict=True):
        axes.set_title(textwrap.fill(title, 36), fontsize="small", parse_math=False)
    if listed:
        labels = [str(handle.get_label()) for handle in listed]
        legend = figure.legend(
            listed, labels, loc="outside upper center", ncols=legend_columns, **style.LEGEND
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure, grid
