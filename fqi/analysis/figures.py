"""Learning curves. Figures are built without pyplot, so they need no display."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import LineStyleType

from fqi.analysis.grouping import Group
from fqi.analysis.saving import write_figure
from fqi.analysis.summary import MISHAPS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_PANEL_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW = 3, 3.4, 2.7, 0.22
_MAX_CURVES = 200  # in the legend; far more than can be told apart


def write_returns(groups: Sequence[Group], path: Path) -> None:
    """Draw a panel per environment and a curve per group of seeds."""
    envs = list(dict.fromkeys(group.labels["env"] for group in groups))
    keys = {
        name: Line2D([], [], color=_COLOURS[i % 7], linestyle=_DASHES[i // 7 % 4], label=name)
        for i, name in enumerate(dict.fromkeys(map(_curve_name, groups)))
    }
    columns = min(len(envs), _PANEL_COLUMNS)
    rows, width = math.ceil(len(envs) / columns), max(columns, 1.8) * _PANEL_WIDTH
    listed = list(keys)[:_MAX_CURVES]
    legend_columns = max(1, min(len(listed), int(width / (0.8 + 0.08 * max(map(len, listed))))))
    legend_height = _LEGEND_ROW * (1 + math.ceil(len(listed) / legend_columns))
    figure = Figure(figsize=(width, rows * _PANEL_HEIGHT + legend_height), layout="constrained")
    for i, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, i + 1)
        _draw_panel(axes, env, [group for group in groups if group.labels["env"] == env], keys)
    legend = figure.legend(
        [keys[name] for name in listed],
        listed,
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        title="mean and range over seeds",
        title_fontsize="small",
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    write_figure(figure, path)


def _curve_name(group: Group) -> str:
    others = [f"{name} {x}" for name, x in group.labels.items() if name not in ("env", "wscheme")]
    return ", ".join([group.labels["wscheme"], *others])


def _draw_panel(axes: Axes, env: str, groups: Sequence[Group], keys: dict[str, Line2D]) -> None:
    # Where the expert is no better than random, returns say nothing, but the error does.
    normalised = any(_by_seed(group, "returns_normalized").count().any() for group in groups)
    if normalised:
        for level in (0, 1):
            axes.axhline(level, color="0.8", linewidth=0.8)
    elif any(_by_seed(group, "q_error_max").gt(0).any(axis=None) for group in groups):
        axes.set_yscale("log")
    for group in groups:
        values = _by_seed(group, "returns_normalized" if normalised else "q_error_max")
        key = keys[_curve_name(group)]
        low, high, colour = values.min(axis=1), values.max(axis=1), key.get_color()
        axes.fill_between(values.index, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.plot(
            values.mean(axis=1),
            color=colour,
            linestyle=key.get_linestyle(),
            linewidth=1.1,
            marker="o" if len(values) == 1 else "",
        )
    counts = {status: sum(group.count(status) for group in groups) for status in MISHAPS}
    mishaps = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    axes.set_title(f"{env}\n({mishaps})" if mishaps else env, fontsize="medium", parse_math=False)
    axes.set(xlabel="iteration", ylabel="normalised return" if normalised else "max |Q - Q*|")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)


def _by_seed(group: Group, column: str) -> pd.DataFrame:
    """A row per iteration and a column per run."""
    logged = {run.name: run.progress[column] for run in group.runs if column in run.progress}
    return pd.DataFrame(logged, dtype=float)
