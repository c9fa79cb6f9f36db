"""Limits on what settings come to together. Each has its own limit too."""

import math
from collections.abc import Mapping
from typing import Any

from fqi.deep.envs.problems import Problem

_MOST_ROWS = 10**6  # of a log, which is held in memory and in each checkpoint
_MOST_SAMPLES, _MOST_NUMBERS = 10**6, 10**9  # in one pass through a network

# The settings whose product is the number of samples in such a pass.
_BATCHES = (
    ("batch_size",),
    ("demo_batch_size",),
    ("n_steps", "num_envs"),
    ("micro_batch_size", "micro_batches"),
)


def check_sizes(values: Mapping[str, Any], problem: Problem, *, is_builtin: bool) -> None:
    """A plugin's own settings may mean anything, so only its log is checked."""
    for name in ("log_period_steps", "eval_period_steps"):
        if values[name] and values["steps"] > _MOST_ROWS * max(values[name], values["num_envs"]):
            raise ValueError(
                f"{name} {values[name]} makes more than the limit of {_MOST_ROWS:,} rows "
                f"in {values['steps']:,} steps"
            )
    if not is_builtin:
        return
    size = math.prod(problem.observation_space.shape or ())
    if values.get("head", "scalar") != "scalar":  # its loss compares every pair of atoms
        size = max(size, values["atoms"] ** 2)
    limit = min(_MOST_SAMPLES, _MOST_NUMBERS // size)
    for names in _BATCHES:
        if set(names) <= values.keys() and (count := math.prod(values[x] for x in names)) > limit:
            raise ValueError(
                f"{' times '.join(names)} is {count:,}, and the limit is {limit:,} "
                f"for samples of {size:,} numbers"
            )
