"""From several values per setting to a checked job for each combination."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fqi.fitted.catalog import DATA, DATA_SETTINGS
from fqi.fitted.learner import make_learner
from fqi.fitted.parts import Parts
from fqi.fitted.plan import Cache, Plan, dataset_file, make_plan
from fqi.fitted.settings import Settings
from fqi.sweep.job import Job
from fqi.sweep.naming import describe, identify_source
from fqi.sweep.tasks import FittedTask

MAX_RUNS = 100_000


def plan_jobs(values: Mapping[str, Sequence[Any]], out: Path) -> list[Job]:
    """A job for each distinct combination. Bad input raises a ValueError, and writes nothing."""
    grid = [Settings(**given) for given in combinations(values)]
    cache: Cache = {}
    identify = functools.cache(identify_source)
    jobs, always_idle = {}, set(values)
    for settings in grid:
        plan = make_plan(settings, cache)
        always_idle &= (idle := _idle_settings(plan) & values.keys())
        if idle:  # or one run would be made once for each of their values
            plan = replace(
                plan, settings=replace(settings, **{x: getattr(Settings, x) for x in idle})
            )
        files = {"env": identify(str(settings.env))}
        if dataset_file(settings.data):
            files["data"] = identify(str(settings.data))
        name, params = describe(plan, files)
        if settings.seed == grid[0].seed:
            _try_parts(plan)
        jobs[name] = Job(FittedTask(plan), out / name, params)
    _warn_of_idle(sorted(always_idle))
    return list(jobs.values())


def combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Each way to take one value of every setting.

    Seeds vary slowest: an interrupted sweep then covers every setting, and cheap and costly runs
    alternate, which steadies the estimate of the time left.
    """
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise ValueError(f"these settings make {count:,} runs, and the limit is {MAX_RUNS:,}")
    names = sorted(values, key=lambda name: name != "seed")
    product = itertools.product(*(values[name] for name in names))
    return [dict(zip(names, each, strict=True)) for each in product]


def _try_parts(plan: Plan) -> None:
    """Build what only building can check: a part's arguments, a user's module, the device."""
    parts = Parts(plan)
    if parts.loss and plan.loss.is_builtin:  # it checks its arguments when it is called
        from fqi.fitted.projectors.loss import try_loss

        try_loss(parts.loss)
    if plan.arch.module or plan.settings.device != "cpu":
        with make_learner(plan, parts):
            pass


def _idle_settings(plan: Plan) -> set[str]:
    """The settings of sampling that nothing in this run reads. A plugin might read any."""
    if not all(part.is_builtin for part in plan.parts) or "minibatches" in plan.data.arguments:
        return set()
    return {name for name in DATA_SETTINGS if not plan.data.has(name)}


def _warn_of_idle(names: Iterable[str]) -> None:
    for name in names:
        readers = " or ".join(key for key, entry in DATA.builtins.items() if name in entry.traits)
        warnings.warn(f"{name} changes nothing here; it is for --data {readers}", stacklevel=3)
