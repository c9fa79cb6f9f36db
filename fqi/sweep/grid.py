"""From several values per setting to a checked job for each combination."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fqi.fitted.context import random_stream
from fqi.fitted.plan import Plan, make_plan, solve_env
from fqi.fitted.projectors import make_projector
from fqi.fitted.settings import Settings
from fqi.fitted.weigher import Weigher
from fqi.sweep.job import Job
from fqi.sweep.naming import describe, identify_env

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
    envs = {source: identify_env(source) for source in {str(each.env) for each in grid}}
    solved, jobs = {}, {}
    for settings in grid:
        problem = settings.env, settings.discount, settings.horizon, settings.ent_wt
        if problem not in solved:
            solved[problem] = solve_env(settings)
        plan = make_plan(settings, solved[problem])
        name, params = describe(plan, envs[str(settings.env)])
        if settings.seed == grid[0].seed:
            _try_parts(plan)
        jobs[name] = Job(plan, out / name, params)
    return list(jobs.values())


def _try_parts(plan: Plan) -> None:
    """Build what only building can check: a part's arguments, a user's module, the device."""
    Weigher(plan.scheme)
    if plan.arch.module or plan.settings.device != "cpu":
        rng = random_stream(plan.settings.seed, "network")
        with make_projector(plan.settings, plan.mdp, plan.arch, rng):
            pass
