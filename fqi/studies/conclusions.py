"""What `fqi reproduce` prints and writes once the studies' runs are made.

A figure for each study, over all of its environments.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from tabulate import tabulate

from fqi.analysis import (
    Average,
    aggregate,
    paired_differences,
    plot_comparison,
    plot_scatter,
    write_figure,
)
from fqi.analysis.folders import find_runs, read_results
from fqi.files import replacing
from fqi.run_folder import MISHAPS
from fqi.studies.claims import INCONCLUSIVE, LAST_ITERATIONS, LOGGED, is_whole, judge, measure
from fqi.studies.designs import Preset

_PLAIN, _AVERAGED = "robust_adversarial", "robust_adversarial_averaged"


def conclude(studies: Mapping[str, Sequence[str]], preset: Preset, out: Path, name: str) -> str:
    """Write each study's figure and checks to out/name, given its runs. Return what to print."""
    wanted = {run for names in studies.values() for run in names}
    found = [run for run in find_runs(out, nested=False) if run.name in wanted]
    results = read_results(found, ("step", *LOGGED))
    results = results.reindex(columns=list(dict.fromkeys([*results.columns, *LOGGED])))
    measured = measure(results, preset)
    runs = {study: measured.reindex(list(names)) for study, names in studies.items()}
    rows = list(judge(runs))
    sections = [_format_counts(runs), *([_format_claims(rows)] if rows else [])]
    (folder := out / name).mkdir(exist_ok=True)
    for study, names in studies.items():
        if checks := [row for row in rows if row["study"] == study]:
            with replacing(folder / f"{study}.csv") as file:
                pd.DataFrame(checks).to_csv(file, index=False, na_rep="nan")
        if runs[study]["return"].notna().any():
            logs = results[results.run.isin(names)]
            write_figure(draw_study(study, logs, measured), folder / f"{study}.png")
            if study == "adversary" and is_whole(runs[study]):
                sections.append(_format_adversary(logs))
    return "\n\n".join([*sections, f"Wrote each study's figure and checks in {folder}"])


def _format_counts(studies: Mapping[str, pd.DataFrame]) -> str:
    rows = []
    for study, runs in studies.items():
        statuses = runs.status.fillna("unfinished").tolist()
        rows.append([study, len(runs), *map(statuses.count, MISHAPS)])
    table = str(tabulate(rows, ["study", "runs", *MISHAPS]))
    if all(map(is_whole, studies.values())):
        return table
    return f"{table}\n\nA study is {INCONCLUSIVE} until all of its runs have ended."


def _format_claims(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [
        [row["check"], _format_effect(row), f"claimed {row['claimed']}", row["check_verdict"]]
        for row in rows
    ]
    lines, last = ["Effects, with their 95% intervals:"], None
    for row, line in zip(rows, tabulate(cells, tablefmt="plain").splitlines(), strict=True):
        if last != (last := row["claim"]):
            lines.append(f"\n{last}. {row['statement']}: {row['verdict'].upper()}")
        lines.append(f"   {line}")
    return "\n".join(lines)


def _format_effect(row: Mapping[str, Any]) -> str:
    return f"{row['value']:+.3f} ({row['low']:+.3f} to {row['high']:+.3f})"


def _format_adversary(logs: pd.DataFrame) -> str:
    average, y = Average(last=LAST_ITERATIONS), "returns_normalized"
    means = aggregate(logs, y, by=["env", "wscheme", "ent_wt"], average=average)
    table = means.pivot(index=["ent_wt", "env"], columns="wscheme", values="value").reset_index()
    pair = logs[logs.wscheme.isin([_PLAIN, _AVERAGED])]
    gains = paired_differences(pair, y, by="wscheme", baseline=_PLAIN, average=average)
    lines = [
        f"{_AVERAGED} - {_PLAIN} at ent_wt {row['ent_wt']:g}: {_format_effect(row)}"
        for row in gains.to_dict("records")
    ]
    shown = tabulate(table, "keys", showindex=False, floatfmt=["g", "", *[".2f"] * 3])
    return "\n".join(["Normalised return, as a mean over the seeds:\n", shown, "", *lines])


_PANEL_WIDTH = 3.4  # inches
_LABELS = {
    "return": "returns_normalized",
    "excess": "log2 of max |Q − Q*| over max |ΠQ* − Q*|",
    "log_loss": "log10 of the on-policy validation loss",
    "entropy": "weight_entropy_normalized",
    "shift": "distributional_shift_tv",
}


class _Panel(NamedTuple):
    """`y` is one of a run's measures, and `x` a setting, or another measure for a scatter."""

    y: str
    x: str
    by: tuple[str, ...] = ("ent_wt",)
    only: str = ""  # a query that picks the runs


_PANELS = {
    "architectures": [_Panel("return", "arch"), _Panel("excess", "arch", only="arch != 'tabular'")],
    "weighting": [
        _Panel("return", "wscheme", ("arch",)),
        _Panel("return", "entropy", ("wscheme",)),
        _Panel("return", "shift", ("wscheme",)),
    ],
    "samples": [_Panel("return", "num_samples"), _Panel("log_loss", "num_samples")],
    "replay": [_Panel("return", "data"), _Panel("log_loss", "data")],
    "gradient_steps": [_Panel("return", "max_project_steps")],
    "stopping": [_Panel("return", "stop")],
    "smoothing": [_Panel("return", "smooth_target_tau", ("arch",))],
    "adversary": [_Panel("return", "env", ("wscheme",), only=f"ent_wt == {x}") for x in (0, 0.1)],
}


def draw_study(study: str, results: pd.DataFrame, measured: pd.DataFrame) -> Figure:
    """The panels show the very measures that the claims are tested on."""
    panels, runs = _PANELS[study], results.drop_duplicates("run")
    runs = runs.assign(**{label: runs.run.map(measured[name]) for name, label in _LABELS.items()})
    height = 4.2 if study in ("weighting", "adversary") else 3
    figure = Figure(figsize=(_PANEL_WIDTH * len(panels), height), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        shown = runs.query(panel.only) if panel.only else runs
        y, by = _LABELS[panel.y], panel.by
        if panel.x in _LABELS:
            plot_scatter(axes, shown, y, x=_LABELS[panel.x], by=by)
        else:
            plot_comparison(axes, shown, y, x=panel.x, by=by, average=Average(pool="ent_wt"))
        if panel.only.startswith("ent_wt"):
            axes.set_title(panel.only.replace("== ", ""), fontsize="small")
    return figure
