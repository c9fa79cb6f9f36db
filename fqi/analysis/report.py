"""A folder of runs as one HTML page, with its figures inside it. It has no scripts or links out."""

import base64
import html
import io
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.figure import Figure

from fqi.analysis.aggregates import Average, aggregate, paired_differences
from fqi.analysis.columns import default_y, has_values, title
from fqi.analysis.finding import Run
from fqi.analysis.grouping import FITTED, MISHAPS, Grouping, as_text, group_runs
from fqi.analysis.panels import draw_panels
from fqi.analysis.summary import SCORE, Table, summary_tables

_DPI, _CSS_PIXELS_PER_INCH = 160, 112
_OPEN_ROWS = 30  # a longer table starts folded
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, p { overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd; }
img { max-width: 100%; }
summary { cursor: pointer; color: #0072B2; }
details { overflow-x: auto; }
table { border-collapse: collapse; margin: 0.5rem 0; font-size: 13px; }
th, td { padding: 0.2rem 0.7rem; text-align: left; font-variant-numeric: tabular-nums; }
th { border-bottom: 1px solid #888; }
tbody tr:nth-child(even) { background: #f4f4f4; }
p { color: #555; }
</style>"""


def render_report(name: str, runs: Sequence[Run], results: pd.DataFrame) -> str:
    """The page for `runs`, of which `results` is the table."""
    grouping = group_runs(results)
    counts = grouping.runs.status.value_counts()
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    parts = [
        _HEAD,
        _tag("title", f"fqi: {name}"),
        _tag("h1", name),
        _tag("p", f"{len(runs):,} run{'s' * (len(runs) > 1)}: {statuses}."),
    ]
    sections = {
        "Learning curves": [_image(draw_panels(results), "Learning curves by environment")],
        "Error against Q*": list(_error_curves(results)),
        "Over environments": list(map(_table, _pooled(results, grouping))),
        "The effect of each setting": list(map(_table, _effects(results, grouping))),
        "Each group of seeds": list(map(_table, summary_tables(results))),
        "Diverged, failed and unfinished runs": [_table(_mishaps(runs))],
        "Settings": [_table(_settings(grouping))],
    }
    for heading, pieces in sections.items():
        if any(pieces):
            parts += [_tag("h2", heading), *pieces]
    return "\n".join([*parts, "</html>\n"])


def _error_curves(results: pd.DataFrame) -> Iterator[str]:
    if has_values(results, "q_error_rms"):
        envs = group_runs(results).runs.env
        measured = envs.isin(envs[results.run[results.q_error_rms.notna()].unique()])
        figure = draw_panels(results[results.run.map(measured)], "q_error_rms")
        yield _image(figure, "Error curves by environment")


def _comparable(
    results: pd.DataFrame, grouping: Grouping
) -> Iterator[tuple[pd.DataFrame, str, str]]:
    """Sets of runs whose scores share a scale: each with its score, and words for both."""
    kinds = grouping.kinds()
    for kind in sorted(set(kinds)):
        score, normalised = SCORE if kind == FITTED else "returns_normalized", []
        for (env,), group in grouping.only(kinds == kind).split(["env"]):
            rows = results[results.run.isin(group.runs.index)]
            if has_values(rows, score):
                normalised += list(group.runs.index)
            elif (y := default_y(rows)) != "step":
                yield rows, y, f"Final {title(y)}" + f" on {env}" * bool(env)
        if normalised:
            envs = ", ".join(sorted(set(grouping.runs.env[normalised])))
            span = "over the last 50 iterations" if kind == FITTED else "in the last row"
            yield (
                results[results.run.isin(normalised)],
                score,
                f"Normalised return {span}, on {envs}",
            )


def _pooled(results: pd.DataFrame, grouping: Grouping) -> Iterator[Table]:
    for rows, y, words in _comparable(results, grouping):
        runs = grouping.runs.loc[rows.run.unique()]
        if runs.env.nunique() == 1:
            continue
        by = ["wscheme" if (runs.agent == "fqi").all() else "agent"]
        by += [name for name in group_runs(rows).varying() if name not in ("discount", "horizon")]
        mean, iqm = (aggregate(rows, y, by=by, average=Average(name)) for name in ("mean", "iqm"))
        keys = list(mean.columns[: mean.columns.get_loc("value")])
        cells = mean[keys].map(as_text).assign(runs=mean.runs)
        groups = group_runs(rows, by).split(keys)
        cells["envs"] = [group.runs.env.nunique() for _, group in groups]
        cells["mean"], cells["interquartile mean"] = _intervals(mean), _intervals(iqm)
        caption = f"{words}, with 95% intervals stratified by environment."
        yield _from_frame(cells.join(mean[[*MISHAPS, "no_value"]]), caption)


def _effects(results: pd.DataFrame, grouping: Grouping) -> Iterator[Table]:
    for rows, y, words in _comparable(results, grouping):
        among, found = group_runs(rows), []
        varying = ["agent"] * (among.runs.agent.nunique() > 1) + among.varying()
        for name in varying:
            base = _baseline(among.runs, name, [] if name == "agent" else varying)
            gains = paired_differences(
                rows, y, by=name, baseline=base, average=Average(pool=varying)
            )
            gains = gains[gains.pairs > 0]
            change = [f"{as_text(value) or 'none'} − {base or 'none'}" for value in gains[name]]
            cells = {"setting": name, "change": change, "difference": _intervals(gains)}
            found.append(pd.DataFrame(cells, gains.index).join(gains[["pairs", *MISHAPS]]))
        if any(len(part) for part in found):
            caption = (
                f"{words}: the mean difference between two values of a setting, with its 95% "
                "interval (their range, for up to 4 seeds on one environment). "
                "A pair of runs has the same environment, seed and other settings."
            )
            yield _from_frame(pd.concat([part for part in found if len(part)]), caption)


def _baseline(runs: pd.DataFrame, name: str, varying: list[str]) -> str:
    """The value of a setting that the most runs can be paired with."""
    cells = runs.groupby(["env", "seed", *(other for other in varying if other != name)])
    partners = cells[name].transform("nunique") - 1
    return str(partners.groupby(runs[name]).sum().idxmax())


def _mishaps(runs: Sequence[Run]) -> Table:
    rows = [
        [run.result["status"], run.name, str(run.result.get("error") or "")]
        for run in runs
        if run.result["status"] in MISHAPS
    ]
    caption = (
        "Diverged runs count by their last values. Failed and unfinished ones are only in curves."
    )
    return Table(["status", "run", "error"], sorted(rows), caption)


def _settings(grouping: Grouping) -> Table:
    rows = []
    for name in ("env", "agent", *grouping.settings):
        if values := [label for (label,), _ in grouping.split([name]) if label]:
            rows.append([name, ", ".join(values)])
    return Table(["setting", "values"], rows, "")


def _intervals(estimates: pd.DataFrame) -> list[str]:
    def text(x: float) -> str:
        return format(x, "z.3f" if abs(x) < 100 else ".4g")

    return [
        text(value) + (f" ({text(low)} to {text(high)})" if pd.notna(low) else "")
        for value, low, high in estimates[["value", "low", "high"]].to_numpy(float)
    ]


def _from_frame(cells: pd.DataFrame, caption: str) -> Table:
    """Counts that are 0 throughout are left out."""
    idle = [name for name in (*MISHAPS, "no_value") if name in cells and not cells[name].any()]
    cells = cells.drop(columns=idle)
    return Table(list(cells), cells.astype(str).to_numpy().tolist(), caption)


def _tag(name: str, text: str) -> str:
    """All text reaches the page through here."""
    return f"<{name}>{html.escape(text)}</{name}>"


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    head = "".join(_tag("th", header) for header in table.headers)
    body = "\n".join(f"<tr>{''.join(_tag('td', x) for x in row)}</tr>" for row in table.rows)
    count = len(table.rows)
    return (
        f"{_tag('p', table.caption)}\n<details{' open' * (count <= _OPEN_ROWS)}>"
        f"<summary>{count:,} row{'s' * (count > 1)}</summary>\n"
        f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></details>"
    )


def _image(figure: Figure, description: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI, metadata={"Software": None})
    width, data = (
        round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH),
        base64.b64encode(png.getvalue()),
    )
    return f'<img alt="{description}" width="{width}" src="data:image/png;base64,{data.decode()}">'
