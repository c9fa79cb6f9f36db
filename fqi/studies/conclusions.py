"""From the studies' runs to their verdicts and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from tabulate import tabulate

from fqi.analysis import Average, aggregate, paired_differences, write_figure
from fqi.analysis.finding import find_runs
from fqi.analysis.grouping import MISHAPS
from fqi.analysis.loading import read_results
from fqi.analysis.statistics import Estimate
from fqi.files import replacing
from fqi.run_folder import DONE
from fqi.studies.claims import CLAIMS, INCONCLUSIVE, Check, overall
from fqi.studies.designs import Preset
from fqi.studies.figures import draw_study
from fqi.studies.measures import LAST_ITERATIONS, LOGGED, measure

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
            if study == "adversary" and _is_whole(runs[study]):
                sections.append(_format_adversary(logs))
    return "\n\n".join([*sections, f"Wrote each study's figure and checks in {folder}"])


def judge(studies: Mapping[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    """A row for each check of these studies' claims, with the effect on each environment too.

    A study with a run that did not end decides nothing: to leave the run out could bias it.
    """
    for number, claim in enumerate(CLAIMS, 1):
        if (runs := studies.get(claim.study)) is None:
            continue
        found = [_estimate(check, runs) for check in claim.checks]
        verdicts = [check.verdict(it) for check, it in zip(claim.checks, found, strict=True)]
        about = {"claim": number, "study": claim.study, "statement": claim.statement}
        for check, it, verdict in zip(claim.checks, found, verdicts, strict=True):
            effect = {"check": check.what, "value": it.value, "low": it.low, "high": it.high}
            each = {f"on_{env}": _estimate(check, part).value for env, part in runs.groupby("env")}
            outcome = {"check_verdict": verdict, "verdict": overall(verdicts)}
            yield about | effect | {"claimed": _claimed(check)} | outcome | each


def _estimate(check: Check, runs: pd.DataFrame) -> Estimate:
    if not _is_whole(runs):
        return Estimate(math.nan, math.nan, math.nan)
    return check.effect(runs[runs[check.among]] if check.among else runs)


def _is_whole(runs: pd.DataFrame) -> bool:
    return bool(runs.status.isin(DONE).all())


def _claimed(check: Check) -> str:
    limits = {"above": check.above, "below": check.below}
    return " and ".join(f"{side} {x:g}" for side, x in limits.items() if math.isfinite(x))


def _format_counts(studies: Mapping[str, pd.DataFrame]) -> str:
    rows = []
    for study, runs in studies.items():
        statuses = runs.status.fillna("unfinished").tolist()
        rows.append([study, len(runs), *map(statuses.count, MISHAPS)])
    table = str(tabulate(rows, ["study", "runs", *MISHAPS]))
    if all(map(_is_whole, studies.values())):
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
