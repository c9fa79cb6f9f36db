"""What `fqi report` says of a folder of runs.

HTML with its figures inside it, and no scripts or links out.
"""

import base64
import html
import io
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fqi.analysis.folders import Run
from fqi.analysis.groups import (
    AUTO,
    FITTED,
    MAX_ENVS_APART,
    Grouping,
    as_text,
    default_y,
    group_runs,
    has_values,
    natural,
    title,
)
from fqi.analysis.pairing import paired_differences
from fqi.analysis.panels import draw_panels
from fqi.analysis.statistics import Average, aggregate, final_values
from fqi.analysis.style import name_group
from fqi.analysis.summary import SCORE, Table, read_scores, summary_tables
from fqi.run_folder import MISHAPS

# The final rows of runs whose scores share a scale, the column of that score, and words for both.
_Comparable = tuple[pd.DataFrame, str, str]


def render_report(name: str, runs: Sequence[Run]) -> str:
    """One HTML page, which needs no other file."""
    results = read_scores(runs)
    grouping = group_runs(results)
    comparable = list(_comparable(results, grouping))
    counts = grouping.runs.status.value_counts()
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    sections = {
        "Learning curves": [render_image(draw_panels(results), "Learning curves by environment")],
        "Error against Q*": list(_error_curves(results, grouping)),
        "Over environments": list(map(render_table, _pooled(comparable))),
        "The effect of each setting": list(map(render_table, _effects(comparable))),
        "Each group of seeds": list(map(render_table, summary_tables(results))),
        "Diverged, failed, unfinished and damaged runs": [render_table(_mishaps(runs))],
        "Settings": [render_table(_settings(grouping))],
    }
    lead = f"{len(runs):,} run{'s' * (len(runs) > 1)}: {statuses}."
    return render_page(name, lead, sections)


def _error_curves(results: pd.DataFrame, grouping: Grouping) -> Iterator[str]:
    if has_values(results, "q_error_rms"):
        envs = grouping.runs.env
        measured = envs.isin(envs[results.run[results.q_error_rms.notna()].unique()])
        figure = draw_panels(results[results.run.map(measured)], "q_error_rms")
        yield render_image(figure, "Error curves by environment")


def _comparable(results: pd.DataFrame, grouping: Grouping) -> Iterator[_Comparable]:
    kinds = grouping.kinds()
    for kind in sorted(set(kinds)):
        score, normalised = SCORE if kind == FITTED else "returns_normalized", []
        scored = set(results.run[results[score].notna()].unique()) if score in results else set()
        for (env,), group in grouping.only(kinds == kind).split(["env"]):
            if not scored.isdisjoint(group.runs.index):
                normalised += list(group.runs.index)
            elif (y := default_y(rows := group.rows_of(results))) != "step":
                yield _final_rows(rows, y), y, f"Final {title(y)}" + f" on {env}" * bool(env)
        if normalised:
            names = sorted(set(grouping.runs.env[normalised]))
            envs = ", ".join(names) if len(names) <= MAX_ENVS_APART else f"{len(names):,} envs"
            span = "over the last 50 iterations" if kind == FITTED else "in the last row"
            yield (
                _final_rows(results[results.run.isin(normalised)], score),
                score,
                f"Normalised return {span}, on {envs}",
            )


def _final_rows(results: pd.DataFrame, y: str) -> pd.DataFrame:
    """A row per run, with its final `y`. The tables need no more, and are many."""
    rows = results.drop_duplicates("run")
    return rows.assign(**{y: rows.run.map(final_values(results, y))})


def _pooled(comparable: Sequence[_Comparable]) -> Iterator[Table]:
    for rows, y, words in comparable:
        among = group_runs(rows)
        if (runs := among.runs).env.nunique() == 1:
            continue
        by = ["wscheme" if (runs.agent == "fqi").all() else "agent"]
        by += [name for name in among.varying() if name not in ("discount", "horizon")]
        mean, iqm = (
            aggregate(rows, y, by=by, average=Average(statistic=name)) for name in ("mean", "iqm")
        )
        keys = list(mean.columns[: mean.columns.get_loc("value")])
        cells = mean[keys].map(as_text).assign(runs=mean.runs)
        groups = group_runs(rows, by).split(keys)
        cells["envs"] = [group.runs.env.nunique() for _, group in groups]
        cells["mean"], cells["interquartile mean"] = _intervals(mean), _intervals(iqm)
        caption = f"{words}, with 95% intervals stratified by environment."
        yield _from_frame(cells.join(mean[[*MISHAPS, "no_value"]]), caption)


def _effects(comparable: Sequence[_Comparable]) -> Iterator[Table]:
    for rows, y, words in comparable:
        among, found, left_out = group_runs(rows), [], []
        varying = ["agent"] * (among.runs.agent.nunique() > 1) + among.varying()
        for name in varying:
            base = _baseline(among.runs, name, [] if name == "agent" else varying)
            pool = [each for each in varying if each not in among.versioned]
            gains = paired_differences(rows, y, by=name, baseline=base, average=Average(pool=pool))
            keys = gains.iloc[:, : gains.columns.get_loc("value")].map(as_text)
            change = [_change(labels, name, base) for labels in keys.to_dict("records")]
            cells = pd.DataFrame({"setting": name, "change": change}, gains.index)
            counts = gains[["pairs", "unpaired", *MISHAPS]]
            found.append(cells.assign(difference=_intervals(gains)).join(counts)[gains.pairs > 0])
            left_out += cells.join(gains.left_out)[gains.unpaired > 0].to_numpy().tolist()
        if any(len(part) for part in found):
            caption = (
                f"{words}: the mean difference between two values of a setting, with its 95% "
                "interval. A pair of runs has the same environment, seed and other chosen settings."
            )
            yield _from_frame(pd.concat([part for part in found if len(part)]), caption)
        caption = f"{words}: the runs that each comparison leaves out."
        yield Table(["setting", "change", "why, and which"], left_out, caption)


def _change(labels: dict[str, str], name: str, base: str) -> str:
    """Such as "huber − mse", and then the group, if the runs are in several."""
    change = f"{labels.pop(name) or 'none'} − {base or 'none'}"
    return f"{change}, with {name_group(labels)}" if labels else change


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
        "Diverged runs count by their last values. Failed and unfinished ones are only in curves, "
        "and damaged ones nowhere."
    )
    return Table(["status", "run", "error"], sorted(rows), caption)


def _settings(grouping: Grouping) -> Table:
    rows = []
    for name in ("env", "agent", *grouping.settings):
        values = sorted(set(grouping.runs[name]) - {""}, key=natural)
        if name in grouping.automatic and AUTO in values:
            used = sorted(set(grouping.used[name][grouping.runs[name] == AUTO]), key=natural)
            values[values.index(AUTO)] = f"{AUTO} ({', '.join(used)})"
        if values:
            rows.append([name, ", ".join(values)])
    return Table(["setting", "values"], rows, "")


def _intervals(estimates: pd.DataFrame) -> list[str]:
    texts = []
    for value, low, high in estimates[["value", "low", "high"]].to_numpy(float):
        size = np.fmax.reduce(np.abs([value, low, high]))
        digits = "z.3f" if 0.01 <= size < 100 else "z.4g"
        text = format(value, digits)
        if pd.notna(low):
            text += f" ({low:{digits}} to {high:{digits}})"
        texts.append(text)
    return texts


def _from_frame(cells: pd.DataFrame, caption: str) -> Table:
    """Counts that are 0 throughout are left out."""
    counts = (*MISHAPS, "no_value", "unpaired")
    idle = [name for name in counts if name in cells and not cells[name].any()]
    cells = cells.drop(columns=idle)
    return Table(list(cells), cells.astype(str).to_numpy().tolist(), caption)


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


def render_page(name: str, lead: str, sections: Mapping[str, Sequence[str]]) -> str:
    """`sections` has the tables and images under each heading. An empty one is left out."""
    parts = [_HEAD, _tag("title", f"fqi: {name}"), _tag("h1", name), _tag("p", lead)]
    for heading, pieces in sections.items():
        if any(pieces):
            parts += [_tag("h2", heading), *pieces]
    return "\n".join([*parts, "</html>\n"])


def render_table(table: Table) -> str:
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


def render_image(figure: Figure, description: str) -> str:
    figure.set_dpi(_DPI)
    if engine := figure.get_layout_engine():  # savefig would draw it all once more to lay it out
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI, metadata={"Software": None})
    width, data = (
        round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH),
        base64.b64encode(png.getvalue()),
    )
    return f'<img alt="{description}" width="{width}" src="data:image/png;base64,{data.decode()}">'


def _tag(name: str, text: str) -> str:
    """All text reaches the page through here."""
    return f"<{name}>{html.escape(text)}</{name}>"
