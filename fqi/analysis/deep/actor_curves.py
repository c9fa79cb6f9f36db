"""The probes of an actor against its steps, as the mean ± one standard deviation over runs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fqi.analysis import style
from fqi.analysis.groups import group_runs, label_runs

_PANEL_INCHES = 2.6, 2.0
_TITLES = {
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
    grouping = group_runs(runs, ["env"] if label_runs(runs, []).env.nunique() > 1 else [])
    pens = style.choose_pens(grouping, grouping.keys)
    shown = [name for name in _TITLES if name in table]
    rows = math.ceil(len(shown) / 3)
    columns = math.ceil(len(shown) / rows)
    size = columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.4
    figure = Figure(figsize=size, layout="constrained")
    for i, name in enumerate(shown):
        axes = figure.add_subplot(rows, columns, i + 1)
        for key, group in grouping.split(grouping.keys):
            _draw_line(axes, mean_and_std(table[table.run.isin(group.runs.index)], name), pens[key])
        style.dress(axes, "env_steps", _TITLES[name])
        axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
    handles = [pen.handle(line=True, marker=True) for pen in pens.values()]
    listed, across, _ = style.legend_shape(handles, size[0])
    note = (
        "one run" if len(runs) == 1 else f"mean ± standard deviation over seeds; {len(runs)} runs"
    )
    look = style.LEGEND | {"ncols": across, "title": note, "title_fontsize": "x-small"}
    for text in figure.legend(handles=listed, loc="outside lower center", **look).get_texts():
        text.set_parse_math(False)
    return figure


def _draw_line(axes: Axes, curve: pd.DataFrame, pen: style.Pen) -> None:
    steps, mean, std = curve.index, curve["mean"], curve["std"]
    axes.plot(steps, mean, color=pen.colour, ls=pen.dashes, marker=pen.marker, ms=2.5, lw=1.2)
    axes.fill_between(steps, mean - std, mean + std, color=pen.colour, alpha=0.18, lw=0)
