"""What a job does in its folder. The job itself looks after the lock, the status and failures.

From several values per setting to a checked job for each combination.
"""

import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from fqi.files import replacing
from fqi.fitted.catalog import DATA, DATA_SETTINGS
from fqi.fitted.learner import make_learner
from fqi.fitted.parts import Parts
from fqi.fitted.plan import Cache, Plan, make_plan
from fqi.fitted.running import execute
from fqi.fitted.settings import Settings
from fqi.fitted.snapshots import SnapshotFiles
from fqi.logger import DEBUG_FILE, PROGRESS_FILE, Logger, Row
from fqi.mdp.samples import Samples
from fqi.registry import Part
from fqi.run_folder import ARRAYS_FILE, FITTED
from fqi.runs.identity import (
    Description,
    Named,
    describe,
    digest_of,
    join,
    name_features,
    name_mdp,
    name_part,
    place_jobs,
)
from fqi.runs.job import Job
from fqi.runs.sweep import split_product


@dataclass(frozen=True)
class FittedTask:
    """A run of fitted Q-iteration. It always starts from scratch."""

    plan: Plan

    @property
    def backend(self) -> str:
        return self.plan.backend

    @property
    def device(self) -> str:
        return self.plan.settings.device

    @property
    def packages(self) -> list[str]:
        return ["torch"] * (self.backend == "torch")

    @property
    def length(self) -> int:
        return self.plan.settings.iterations

    @property
    def parts(self) -> list[Part]:
        return self.plan.parts

    def position(self, row: Row) -> int:
        return int(row["step"]) + 1

    def run(self, folder: Path, on_row: Callable[[Row], None], *, rerun: bool, cores: int) -> str:
        for name in (PROGRESS_FILE, DEBUG_FILE, ARRAYS_FILE):
            (folder / name).unlink(missing_ok=True)
        plan = replace(self.plan, threads=cores)
        with closing(SnapshotFiles(folder, plan.mdp.rewards.shape)) as snapshots:
            result = execute(plan, Logger(folder), on_row=on_row, on_snapshot=snapshots.add)
            with replacing(folder / ARRAYS_FILE) as file, zipfile.ZipFile(file, "w") as archive:
                for name, array in result._arrays().items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
                snapshots.move_into(archive)
        return result.status


_DEFAULTS = {field.name: field.default for field in fields(Settings)}


def plan_jobs(values: Mapping[str, Sequence[Any]], out: Path) -> list[Job]:
    """A job for each distinct combination. Bad input raises a ValueError, and writes nothing.

    Seeds vary slowest: an interrupted sweep then covers every setting, and cheap and costly runs
    alternate, which steadies the estimate of the time left.
    """
    seeds, others = split_product(values)
    seeds = seeds or [Settings.seed]
    grid = [Settings(seed=seeds[0], **given) for given in others]
    plans = _plans(grid, set(values))  # a seed changes nothing in a plan but its settings
    cache: Cache = {}
    names = [_name_parts(plan, cache) for plan in plans]
    runs = []
    for seed in seeds:
        for plan, named in zip(plans, names, strict=True):
            seeded = replace(plan, settings=replace(plan.settings, seed=seed))
            runs.append(_describe(seeded, named))
    return place_jobs(runs, out)


def _name_parts(plan: Plan, cache: Cache) -> dict[str, Named]:
    """What each setting names. Plans that share a `cache` digest each thing once for each MDP."""
    by_setting = defaultdict(list)
    for part in plan.parts:
        key = plan.mdp, part.kind, part.name
        if key not in cache:
            cache[key] = _name_part(part, plan)
        by_setting[part.kind].append(cache[key])
    if (plan.source_mdp,) not in cache:
        cache[plan.source_mdp,] = name_mdp(plan.settings.env, plan.source_mdp)
    named = {setting: join(several) for setting, several in by_setting.items()}
    return named | {"env": cache[plan.source_mdp,]}


def _name_part(part: Part, plan: Plan) -> Named:
    if part.kind == "features":
        return name_features(part, plan.mdp)
    if isinstance(samples := part.arguments.get("samples"), Samples):
        columns = samples.state, samples.action, samples.reward, samples.next_state, samples.count
        return Named(part.name, digest_of(*(column.tobytes() for column in columns)))
    return name_part(part)


def _describe(plan: Plan, named: Mapping[str, Named]) -> Description:
    given = {name: getattr(plan.settings, name) for name in _DEFAULTS} | {"arch": plan.arch.name}
    return describe(
        FittedTask(plan),
        given,
        kind=FITTED,
        defaults=_DEFAULTS,
        named=named,
        resolved=plan.resolved | {"backend": plan.backend},
        leading=("env", "wscheme", "arch"),
        oracle=plan.oracle,
    )


def _plans(grid: Iterable[Settings], given: set[str]) -> list[Plan]:
    """Checked plans, in which each of the `given` settings that is not read is at its default."""
    cache: Cache = {}
    plans, always_idle = [], set(given)
    for settings in grid:
        plan = make_plan(settings, cache)
        always_idle &= (idle := _idle_settings(plan) & given)
        if idle:  # or one run would be made once for each of their values
            defaults = {name: getattr(Settings, name) for name in idle}
            plan = replace(plan, settings=replace(settings, **defaults))
        _try_parts(plan)
        plans.append(plan)
    _warn_of_idle(sorted(always_idle))
    return plans


def _try_parts(plan: Plan) -> None:
    """Build what only building can check: a part's arguments, and a user's module.

    That is on the CPU, since the runs may be for other machines.
    """
    parts = Parts(plan)
    if parts.loss and plan.loss.is_builtin:  # it checks its arguments when it is called
        from fqi.fitted.projectors.loss import try_loss

        try_loss(parts.loss)
    if plan.arch.module:
        with make_learner(replace(plan, settings=replace(plan.settings, device="cpu")), parts):
            pass


def _idle_settings(plan: Plan) -> set[str]:
    """The settings of sampling that nothing in this run reads. A plugin might read any."""
    if not all(part.is_builtin for part in plan.parts) or "minibatches" in plan.data.arguments:
        return set()
    return {name for name in DATA_SETTINGS if not plan.data.has(name)}


def _warn_of_idle(names: Iterable[str]) -> None:
    for name in names:
        readers = " or ".join(key for key, entry in DATA.builtins.items() if name in entry.traits)
        warnings.warn(f"{name} changes nothing here; it is for --data {readers}", stacklevel=4)
