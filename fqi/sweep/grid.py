"""From several values per setting to a checked job for each combination."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fqi.fitted.catalog import DATA, DATA_SETTINGS
from fqi.fitted.learner import make_learner
from fqi.fitted.parts import Parts
from fqi.fitted.plan import Cache, Plan, dataset_file, make_plan
from fqi.fitted.settings import Settings
from fqi.registry import Part
from fqi.sweep.job import Job
from fqi.sweep.naming import describe, identify_source

MAX_RUNS = 100_000


def plan_jobs(values: Mapping[str, Sequence[Any]], out: Path) -> list[Job]:
    """A job for each distinct combination. Bad input raises a ValueError, and writes nothing.

    Seeds vary slowest: an interrupted sweep then covers every setting, and cheap and costly runs
    alternate, which steadies the estimate of the time left.
    """
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise ValueError(f"these settings make {count:,} runs, and the limit is {MAX_RUNS:,}")
    names = sorted(values, key=lambda name: name != "seed")
    grid = [
        Settings(**dict(zip(names, combination, strict=True)))
        for combination in itertools.product(*(values[name] for name in names))
    ]
    cache: Cache = {}
    identify = functools.cache(identify_source)
    jobs = {}
    for settings in grid:
        plan = make_plan(settings, cache)
        files = {"env": identify(str(settings.env))}
        if dataset_file(settings.data):
            files["data"] = identify(str(settings.data))
        name, params = describe(plan, files)
        if settings.seed == grid[0].seed:
            _try_parts(plan)
        jobs[name] = Job(plan, out / name, params)
    _warn_of_idle_settings(values, [job.plan.data for job in jobs.values()])
    return list(jobs.values())


def _try_parts(plan: Plan) -> None:
    """Build what only building can check: a part's arguments, a user's module, the device."""
    parts = Parts(plan)
    if parts.loss and plan.loss.is_builtin:  # it checks its arguments when it is called
        from fqi.fitted.projectors.reference import try_loss

        try_loss(parts.loss)
    if plan.arch.module or plan.settings.device != "cpu":
        with make_learner(plan, parts):
            pass


def _warn_of_idle_settings(given: Iterable[str], sources: Sequence[Part]) -> None:
    if any(not part.is_builtin or "minibatches" in part.arguments for part in sources):
        return
    for name in given:
        if name in DATA_SETTINGS and not any(part.has(name) for part in sources):
            readers = [key for key, entry in DATA.builtins.items() if name in entry.traits]
            message = f"{name} changes nothing here; it is for --data {' or '.join(readers)}"
            warnings.warn(message, stacklevel=3)
