"""What `fqi reproduce` prints and writes once the runs are made: verdicts, tables and figures."""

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
from fqi.studies.claims import INCONCLUSIVE, LAST_ITERATIONS, LOGGED, all_ended, judge, measure
from fqi.studies.designs import Preset

_PLAIN, _AVERAGED = "robust_adversarial", "robust_adversarial_averaged"


def conclude(studies: Mapping[str, Sequence[str]], preset: Preset, out: Path, name: str) -> str:
    """Write each study's figure and checks to out/name, given its runs. Return what to print."""
    results = _read_logs(out, {run for names in studies.values() for run in names})
    measured = measure(results, preset)
    runs_by_study = {study: measured.reindex(list(names)) for study, names in studies.items()}
    checks = list(judge(runs_by_study))
    sections = [_format_counts(runs_by_study)]
    if checks:
        sections.append(_format_claims(checks))

    folder = out / name
    folder.mkdir(exist_ok=True)
    for study, runs in runs_by_study.items():
        own_checks = [check for check in checks if check["study"] == study]
        if own_checks:
            with replacing(folder / f"{study}.csv") as file:
                pd.DataFrame(own_checks).to_csv(file, index=False, na_rep="nan")
        if runs["return"].notna().any():
            logs = results[results.run.isin(runs.index)]
            write_figure(draw_study(study, logs, measured), folder / f"{study}.png")
            if study == "adversary" and all_ended(runs):
                sections.append(_format_adversary(logs))
    sections.append(f"Wrote each study's figure and checks in {folder}")
    return "\n\n".join(sections)


def _read_logs(out: Path, names: set[str]) -> pd.DataFrame:
    """The logs of these runs. A measured column that none of them has is filled with gaps."""
    runs = [run for run in find_runs(out, nested=False) if run.name in names]
    results = read_results(runs, ("step", *LOGGED))
    missing = [column for column in LOGGED if column not in results]
    return results.reindex(columns=[*results.columns, *missing])


def _format_counts(studies: Mapping[str, pd.DataFrame]) -> str:
    rows = []
    for study, runs in studies.items():
        statuses = runs.status.fillna("unfinished").tolist()
        rows.append([study, len(runs), *(statuses.count(status) for status in MISHAPS)])
    table = str(tabulate(rows, ["study", "runs", *MISHAPS]))
    if all(all_ended(runs) for runs in studies.values()):
        return table
    return f"{table}\n\nA study is {INCONCLUSIVE} until all of its runs have ended."


def _format_claims(checks: Sequence[Mapping[str, Any]]) -> str:
    """Each claim's verdict, above its checks. Those are one table, so that they all line up."""
    cells = [
        [row["check"], _format_effect(row), f"claimed {row['claimed']}", row["check_verdict"]]
        for row in checks
    ]
    table = tabulate(cells, tablefmt="plain").splitlines()
    lines = ["Effects, with their 95% intervals:"]
    previous_claim = None
    for row, line in zip(checks, table, strict=True):
        if row["claim"] != previous_claim:
            lines.append(f"\n{row['claim']}. {row['statement']}: {row['verdict'].upper()}")
        lines.append(f"   {line}")
        previous_claim = row["claim"]
    return "\n".join(lines)


def _format_effect(row: Mapping[str, Any]) -> str:
    return f"{row['value']:+.3f} ({row['low']:+.3f} to {row['high']:+.3f})"


def _format_adversary(logs: pd.DataFrame) -> str:
    """Each scheme's return on each environment, and what averaging the adversary gains."""
    y = "returns_normalized"
    average = Average(last=LAST_ITERATIONS)
    means = aggregate(logs, y, by=["env", "wscheme", "ent_wt"], average=average)
    by_scheme = means.pivot(index=["ent_wt", "env"], columns="wscheme", values="value")
    formats = ["g", "", ".2f", ".2f", ".2f"]
    table = tabulate(by_scheme.reset_index(), "keys", showindex=False, floatfmt=formats)
    lines = ["Normalised return, as a mean over the seeds:", "", table, ""]

    adversaries = logs[logs.wscheme.isin([_PLAIN, _AVERAGED])]
    gains = paired_differences(adversaries, y, by="wscheme", baseline=_PLAIN, average=average)
    for row in gains.to_dict("records"):
        lines.append(f"{_AVERAGED} - {_PLAIN} at ent_wt {row['ent_wt']:g}: {_format_effect(row)}")
    return "\n".join(lines)


# A figure for each study, over all of its environments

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
    title: str = ""


_PANELS = {
    "architectures": [_Panel("return", "arch"), _Panel("excess", "arch", only="arch != 'tabular'")],
    "weighting": [
        _Panel("return", "wscheme", by=("arch",)),
        _Panel("return", "entropy", by=("wscheme",)),
        _Panel("return", "shift", by=("wscheme",)),
    ],
    "samples": [_Panel("return", "num_samples"), _Panel("log_loss", "num_samples")],
    "replay": [_Panel("return", "data"), _Panel("log_loss", "data")],
    "gradient_steps": [_Panel("return", "max_project_steps")],
    "stopping": [_Panel("return", "stop")],
    "smoothing": [_Panel("return", "smooth_target_tau", by=("arch",))],
    "adversary": [
        _Panel("return", "env", by=("wscheme",), only="ent_wt == 0", title="ent_wt 0"),
        _Panel("return", "env", by=("wscheme",), only="ent_wt == 0.1", title="ent_wt 0.1"),
    ],
}


def draw_study(study: str, results: pd.DataFrame, measured: pd.DataFrame) -> Figure:
    """The panels show the very measures that the claims are tested on."""
    panels = _PANELS[study]
    runs = results.drop_duplicates("run")
    runs = runs.assign(**{label: runs.run.map(measured[name]) for name, label in _LABELS.items()})
    height = 4.2 if study in ("weighting", "adversary") else 3
    figure = Figure(figsize=(_PANEL_WIDTH * len(panels), height), layout="constrained")
    (grid,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, panel in zip(grid, panels, strict=True):
        shown = runs.query(panel.only) if panel.only else runs
        y, by = _LABELS[panel.y], panel.by
        if panel.x in _LABELS:
            plot_scatter(axes, shown, y, x=_LABELS[panel.x], by=by)
        else:
            plot_comparison(axes, shown, y, x=panel.x, by=by, average=Average(pool="ent_wt"))
        if panel.title:
            axes.set_title(panel.title, fontsize="small")
    return figure
