"""What the columns of a table of results are: settings or logs, and which to show by default."""

import json
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from fqi.analysis.loading import SETTINGS
from fqi.checks import unknown_name
from fqi.run_folder import AUTOMATIC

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
