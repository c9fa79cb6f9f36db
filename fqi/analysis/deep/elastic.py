"""The scores of an elastic run: a curve for each process, and the master's evaluations."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fqi.analysis import style
from fqi.deep.formats import SCORES, SCORES_FILE
from fqi.files import reading
from fqi.logger import PROGRESS_FILE
from fqi.run_folder import PARAMS_FILE, read_json

_WINDOW_STEPS, _MAX_POINTS = 1000, 10_000
_IN_TITLE = ("distance", "elasticity", "coupling_period_steps", "lr", "batch_size", "seed")
_QUIRKS = ("residual_gradient", "uncorrected_replay")
_COLOURS = style.COLOURS[:-1]  # black is the master's


def draw(folder: Path) -> Figure | None:
    """None if the folder holds no elastic run that has reached a checkpoint."""
    if not (path := folder / SCORES_FILE).exists():
        return None
    with reading(path):
        arrays = SCORES.read(path)
    scores = arrays["scores"]
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes, handles = figure.add_subplot(), []
    steps, stride = np.arange(scores.shape[1]) + 1, scores.shape[1] // _MAX_POINTS + 1
    for process, row in enumerate(scores):
        colour = _COLOURS[process % len(_COLOURS)]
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
    axes.set_title(_title(folder), fontsize="x-small", parse_math=False)
    saved = f"saved {datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M}"
    note = ["faint: the last game's score", f"bold: its mean over {_WINDOW_STEPS:,} steps", saved]
    style.add_footer(axes, handles[-style.MAX_LINES :], note)
    return figure


def _title(folder: Path) -> str:
    if not (params := read_json(folder / PARAMS_FILE)):  # a run from Python has none
        return "elastic"
    quirks = [name for name in _QUIRKS if params[name]]
    settings = ", ".join(f"{name} {params[name]}" for name in _IN_TITLE)
    return ", ".join([f"elastic on {params['env']}", *quirks]) + "\n" + settings
