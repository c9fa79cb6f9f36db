"""Which runs differ only in their seed and environment, and how to tell the groups apart.

Runs with different settings are never put together unless the caller pools those settings.
A value that fqi chose follows from the environment and the other settings, so it sets no run apart.

What the columns of a table of results are: settings or logs, and which to show by default.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fqi.analysis.folders import SETTINGS, UNKNOWN
from fqi.checks import unknown_name
from fqi.run_folder import AUTOMATIC, DIGEST_SUFFIX, MISHAPS, without_folders

Names = str | Sequence[str]
Floats = NDArray[np.float64]

FITTED, DEEP, OTHER = "fitted", "deep", "other"
AUTO = "auto"  # the label of a value that fqi chose
MAX_ENVS_APART = 24  # that get a panel each

_OF_THE_ENV = ("discount", "horizon")  # unless they vary within one
# These change no result: ours only add to the logs, and other loggers' name a single run.
_IDLE = re.compile(
    r"diagnostic|log_proj_qstar|snapshot_every|(.*\.)?"
    r"(seed|exp_name|exp_id|unique_id|uuid|log_dir)"
)
_DIGEST_LETTERS = 6


@dataclass(frozen=True)
class Grouping:
    """`runs` has a row per run, under its name, with each setting as text; "" if it has none.

    The `named` settings were asked for. The `further` ones are needed to tell the runs apart.
    Runs with the same number in `twins` are one run that was asked for in different words, as with
    `--discount` at the MDP's own.

    Where `runs` says AUTO, `used` has the value. `automatic` has a column for each setting that
    fqi chose for any run, and is true for those runs. The `versioned` settings name something of
    which the runs used more than one version.
    """

    runs: pd.DataFrame
    used: pd.DataFrame
    automatic: pd.DataFrame
    versioned: list[str]
    settings: list[str]
    named: list[str]
    further: list[str]
    pooled: list[str]
    twins: pd.Series

    @property
    def keys(self) -> list[str]:
        return [*self.named, *self.further]

    def split(self, names: Sequence[str]) -> Iterator[tuple[tuple[str, ...], "Grouping"]]:
        """Each combination of these settings with its runs, in natural order."""
        parts = list(self.runs.groupby(list(names), sort=False)) if names else [((), self.runs)]
        for key, runs in sorted(parts, key=lambda part: [natural(label) for label in part[0]]):
            yield key, replace(self, runs=runs)

    def only(self, runs: pd.Series) -> "Grouping":
        """The runs for which `runs` is true."""
        return replace(self, runs=self.runs[runs])

    def rows_of(self, results: pd.DataFrame) -> pd.DataFrame:
        """The rows of these runs."""
        return results[results.run.isin(self.runs.index)]

    def varying(self) -> list[str]:
        """The settings that vary among the runs of one agent on one environment."""
        within = ["env", "agent"]
        return [name for name in self.settings if _splits(self.runs, within, name)]

    def by_block(self, values: Mapping[str, Any]) -> tuple[Floats, list[str]]:
        """For each environment and seed, the mean of its runs' values, and that environment.

        `values` has a number or an array for each run that has any. Twins count once.
        """
        blocks: dict[tuple[str, str], dict[int, list[Any]]] = {}
        for run, env, seed in zip(self.runs.index, self.runs.env, self.runs.seed, strict=True):
            if run in values:
                block = blocks.setdefault((env, seed), {})
                block.setdefault(self.twins[run], []).append(values[run])
        keys = sorted(blocks)
        means = [_mean([_mean(twins) for twins in blocks[key].values()]) for key in keys]
        return np.array(means, dtype=float), [env for env, _ in keys]

    def mishaps(self) -> dict[str, int]:
        statuses = self.runs.status.tolist()
        return {status: statuses.count(status) for status in MISHAPS}

    def kinds(self) -> pd.Series:
        """Whether each run is FITTED, DEEP or an OTHER logger's."""
        ours = self.runs.agent.eq("fqi").map({True: FITTED, False: DEEP})
        return ours.where(self.runs.status != UNKNOWN, OTHER)


def group_runs(results: pd.DataFrame, named: Names = (), pool: Names = ()) -> Grouping:
    """Group by the `named` columns, and by any other setting that differs and is not in `pool`."""
    names = setting_names(results)
    digests = {name + DIGEST_SUFFIX for name in names}  # which become part of the setting's label
    given = [name for name in names if name not in digests]
    named, pool = as_list(named), as_list(pool)
    derived = [name for name in named if name in results and name not in given]
    for name in (*named, *pool):
        check_name("setting", name, [*given, *derived, "env", "seed", "agent"])
    for name in derived:
        if (results.groupby("run")[name].nunique() > 1).any():
            raise ValueError(f"{name!r} changes within a run, so it is no setting to group by")
    first = _first_rows(results, names)
    used = label_runs(first, [*given, *derived])
    versioned = [name for name in given if _has_versions(first, name)]
    settings = [
        name
        for name in given
        if name not in ("env", "agent") and (name in versioned or not _IDLE.fullmatch(name))
    ]
    automatic = _automatic(first, used, settings)
    runs = used.copy()
    for name, is_automatic in automatic.items():
        if not (name in named and is_automatic.all()):  # else its very values were asked for
            runs[name] = _with_auto(used[name], is_automatic)
    pooled = [name for name in pool if name not in (*named, "env", "seed")]
    further = ["env"] if "env" not in (*named, *pool) and _has_an_edited_env(first) else []
    for name in ["agent", *settings]:
        known = [*named, *pooled, *further] + ["env"] * (name in _OF_THE_ENV)
        if _splits(runs, known, name):
            further.append(name)
    twins = used.groupby(["env", "agent", "seed", *settings]).ngroup()
    return Grouping(runs, used, automatic, versioned, settings, named, further, pooled, twins)


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def label_runs(results: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """A row per run with these columns as text, and always status, env, agent and seed."""
    first = results[~results.run.duplicated()].set_index("run", drop=False).rename_axis(None)
    labels = {name: _labels(first, name) for name in ["status", "env", "agent", "seed", *names]}
    runs = pd.DataFrame(labels, index=first.index, dtype=object)
    runs.loc[(runs.agent == "") & (runs.status != UNKNOWN), "agent"] = "fqi"
    runs["seed"] = runs.seed.where(runs.seed != "", first.run)  # then each run is its own
    return runs


def as_text(value: object) -> str:
    """A setting as it would be typed. Gaps make floats of a column's integers, so 1.0 is "1"."""
    if value is None or value != value:
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def natural(label: str) -> list[str | float]:
    """A sort key that puts 4x4 before 16x16."""
    pieces = re.split(r"((?:^-)?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)", label)
    return [float(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def _first_rows(results: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """A row per run. Tables that were joined may have two different runs of one name."""
    step = pd.to_numeric(results.step, errors="coerce")
    starts = results[~(results.run.eq(results.run.shift()) & (step > step.shift())).to_numpy(bool)]
    if not starts.run.is_unique:
        starts = starts.drop_duplicates(["run", *settings])
    if not starts.run.is_unique:
        name = starts.run[starts.run.duplicated()].iloc[0]
        raise ValueError(
            f"two runs with different settings are named {name!r}; load a folder that holds both"
        )
    return starts


def _automatic(first: pd.DataFrame, used: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    """Which settings fqi chose for each run.

    If it chose differently for runs that are otherwise the same, as two of its versions may, those
    values count as given, so that the runs are not taken for seeds of one group.
    """
    lists = _as_texts(first[AUTOMATIC]) if AUTOMATIC in first else [""] * len(first)
    chosen = [text.split() for text in lists]
    names = [name for name in settings if name in set().union(*chosen)]
    columns = {name: [name in listed for listed in chosen] for name in names}
    automatic = pd.DataFrame(columns, used.index, dtype=bool)
    if not names:
        return automatic
    asked = used[["env", "agent", *settings]].copy()
    asked[names] = used[names].mask(automatic, AUTO)
    cell = asked.groupby(list(asked)).ngroup()
    return automatic & (used[names].groupby(cell).transform("nunique") == 1)


def _with_auto(labels: pd.Series, is_automatic: pd.Series) -> pd.Series:
    """One label for all that fqi chose. A value that another run was given stays as it is."""
    is_unasked = is_automatic & ~labels.isin(labels[~is_automatic])
    return labels.mask(is_unasked, AUTO) if labels[is_unasked].nunique() > 1 else labels


def _mean(values: Sequence[Any]) -> Any:
    return sum(values) / len(values)


def _splits(runs: pd.DataFrame, known: list[str], name: str) -> bool:
    """Whether runs that agree on the `known` settings differ in this one."""
    if len(set(labels := runs[name].tolist())) == 1:
        return False
    cells = set(zip(*(runs[each].tolist() for each in known), labels, strict=True))
    return len(cells) > len({cell[:-1] for cell in cells})


def _labels(first: pd.DataFrame, name: str) -> list[str]:
    """A setting in each run. A file loses its folders, unless they tell it from another.

    Versions that nothing else tells apart gain the start of their digest, if they have one.
    """
    values = _as_texts(first[name]) if name in first else [""] * len(first)
    if name + DIGEST_SUFFIX not in first:
        return values
    files = list(zip(values, _digests(first, name), strict=True))
    spellings: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path, digest in set(files):
        spellings[without_folders(path)][digest].add(path)
    labels = {}
    for short, versions in spellings.items():
        paths = [path for spelled in versions.values() for path in spelled]
        is_short_enough = len({digest[:_DIGEST_LETTERS] for digest in versions}) == len(versions)
        for digest, spelled in versions.items():
            for path in spelled:
                if not digest:
                    label = path
                elif len(versions) == 1:
                    label = short
                elif len(set(paths)) == len(paths):
                    label = min(spelled)
                else:
                    label = f"{short}@{digest[:_DIGEST_LETTERS] if is_short_enough else digest}"
                labels[path, digest] = label
    return [labels[file] for file in files]


def _has_versions(first: pd.DataFrame, name: str) -> bool:
    if name + DIGEST_SUFFIX not in first:
        return False
    versions = set(zip(_short_names(first, name), _digests(first, name), strict=True))
    return len(versions) > len({short for short, _ in versions})


def _has_an_edited_env(first: pd.DataFrame) -> bool:
    """Two versions under one path are no two environments, to be averaged over."""
    if "env" + DIGEST_SUFFIX not in first:
        return False
    versions = set(zip(_as_texts(first.env), _digests(first, "env"), strict=True))
    return len(versions) > len({path for path, _ in versions})


def _digests(first: pd.DataFrame, name: str) -> list[str]:
    """A setting's digests.

    That of a user's features is of their values, which follow from the environment. So it marks a
    version only if it varies on one environment.
    """
    digests = _as_texts(first[name + DIGEST_SUFFIX])
    if name != "features":
        return digests
    shorts = _short_names(first, name)
    seen: dict[tuple[str, str], str] = {}
    in_two_versions = set()
    for digest, short, env in zip(digests, shorts, _labels(first, "env"), strict=True):
        if seen.setdefault((short, env), digest) != digest:
            in_two_versions.add(short)
    for i, (digest, short) in enumerate(zip(digests, shorts, strict=True)):
        if digest and not digest.startswith("r") and short not in in_two_versions:
            digests[i] = "values"
    return digests


def _short_names(first: pd.DataFrame, name: str) -> list[str]:
    paths = _as_texts(first[name]) if name in first else [""] * len(first)
    shorts = {path: without_folders(path) for path in set(paths)}
    return [shorts[path] for path in paths]


def _as_texts(column: pd.Series) -> list[str]:
    if column.dtype == object:  # in which 1 and True would pass for one value
        return list(map(as_text, column.tolist()))
    codes, values = column.factorize(use_na_sentinel=False)
    texts = list(map(as_text, values.tolist()))
    return [texts[code] for code in codes.tolist()]


_SCORES = ("returns_normalized", "q_error_max", "v_error_rms", "returns")
_TITLES = {
    "step": "iteration",
    "env_steps": "environment steps",
    "returns": "return",
    "returns_exact": "exact return",
    "returns_normalized": "normalised return",
    "returns_normalized_50_step_mean": "normalised return, mean of 50",
    "q_error_max": "max |Q − Q*|",
    "q_error_rms": "RMS of Q − Q*",
    "v_error_rms": "RMS error of V on the buffer",
    "q_bias": "mean of Q − Q*",
    "ground_truth_error_max": "max |ΠQ* − Q*|",
    "project_loss": "loss on the fitted data",
    "weight_entropy": "entropy of the weights",
    "weight_entropy_normalized": "normalised entropy of the weights",
    "distributional_shift_tv": "shift of the weights (total variation)",
    "validation_loss_sampling": "on-policy validation loss",
    "arch": "architecture",
    "wscheme": "weighting scheme",
    "num_samples": "samples per iteration",
}


def title(column: str) -> str:
    """What to call a column on an axis."""
    return _TITLES.get(column, column)


def setting_names(results: pd.DataFrame) -> list[str]:
    """The columns from `run` to `step`, and any others that the column `settings` lists.

    An index that has become a column, as by `reset_index` or `to_csv`, stands before `run`.
    `pd.concat` puts the settings that only a later table has after `step`.
    """
    if not isinstance(results, pd.DataFrame) or not {"run", "status", "step"} <= set(results):
        raise ValueError("results must be a table from load_results, with run, status and step")
    if results.empty:
        raise ValueError("the results hold no runs; did a filter match nothing?")
    first, last = map(results.columns.get_loc, ("run", "step"))
    names = list(results.columns[first + 1 : last])
    if SETTINGS in results:
        for listed in results[SETTINGS].dropna().unique():
            names += [name for name in json.loads(listed) if name in results]
    return [name for name in dict.fromkeys(names) if name not in ("status", AUTOMATIC, SETTINGS)]


def check_name(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        spelled = {each.lower(): each for each in known}
        if name.lower() in spelled:
            raise ValueError(f"unknown {kind} {name!r}; did you mean {spelled[name.lower()]!r}?")
        raise unknown_name(kind, name, known)


def numbers(results: pd.DataFrame, column: str) -> pd.Series:
    """A column as floats. What is not finite is a gap, and text is refused."""
    check_name("column", column, results.columns)
    given = results[column]
    values = pd.to_numeric(given, errors="coerce").astype(float)
    if (text := values.isna() & given.notna()).any():
        example = f"{given[text].iloc[0]!r} in run {results.run[text].iloc[0]}"
        if values.isna().all():
            raise ValueError(f"column {column!r} holds text, such as {example}, and no numbers")
        raise ValueError(
            f"column {column!r} holds text among its numbers, such as {example}; "
            "correct that log, or leave the run out"
        )
    return values.where(np.isfinite(values))


def has_values(results: pd.DataFrame, column: str) -> bool:
    return column in results and bool(results[column].notna().any())


def default_x(results: pd.DataFrame) -> str:
    """Deep agents count environment steps, and FQI counts iterations."""
    if not has_values(results, "env_steps"):
        return "step"
    counted = results.env_steps.notna().groupby(results.run).any()
    logged = results.step.notna().groupby(results.run).any()
    if (logged & ~counted).any():
        raise ValueError("only some of these runs count env_steps; draw the two kinds apart")
    return "env_steps"


def default_y(results: pd.DataFrame) -> str:
    """The best measure of success that most of the runs have.

    Where the expert is no better than random, returns say nothing, but the error does.
    """
    settings = setting_names(results)
    logged = results.columns[results.columns.get_loc("step") + 1 :]
    logged = [name for name in logged if name not in settings]
    theirs = [name for name in logged if re.search("return|reward", name, re.IGNORECASE)]
    theirs.sort(key=lambda name: not re.search("mean|average|avg", name, re.IGNORECASE))
    numeric = [name for name in logged if pd.api.types.is_numeric_dtype(results[name])]
    numeric.sort(key=lambda name: results[name].equals(results.step))
    for candidates in (_SCORES, theirs, numeric):
        if found := [name for name in candidates if has_values(results, name)]:
            return max(found, key=lambda name: results.run[results[name].notna()].nunique())
    return "step"  # nothing was logged
