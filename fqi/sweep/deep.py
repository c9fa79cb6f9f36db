"""Deep runs as the jobs of a sweep. Importing this imports torch."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fqi.deep.keeping import RESUME_FILE, Keeper
from fqi.deep.memory import check_memory
from fqi.deep.plan import Cache, Plan, make_plan
from fqi.deep.running import train, try_agent
from fqi.devices import checked_device
from fqi.envs import ENVIRONMENTS
from fqi.envs.features import FEATURES
from fqi.logger import DEBUG_FILE, EVENTS_FILE, PROGRESS_FILE, Logger, Row
from fqi.registry import Part
from fqi.sweep.grid import combinations
from fqi.sweep.job import Job
from fqi.sweep.naming import Identity, identify, identify_source, name_run


@dataclass(frozen=True)
class DeepTask:
    """A run of an agent. It goes on from its last checkpoint."""

    plan: Plan
    cores: int
    tensorboard: bool
    backend = "torch"

    @property
    def length(self) -> int:
        return int(self.plan.values["steps"])

    def position(self, row: Row) -> int:
        return min(int(row["env_steps"]), self.length)

    def run(self, folder: Path, on_row: Callable[[Row], None], *, rerun: bool) -> str:
        if rerun:
            (folder / RESUME_FILE).unlink(missing_ok=True)
        keeper = Keeper(folder, self.plan)
        for name in (PROGRESS_FILE, DEBUG_FILE, EVENTS_FILE):  # the checkpoint has their rows
            (folder / name).unlink(missing_ok=True)
        logger = Logger(folder, tensorboard=self.tensorboard)
        status = train(self.plan, logger, on_row, cores=self.cores, keeper=keeper).status
        (folder / RESUME_FILE).unlink(missing_ok=True)
        return status


def plan_deep_jobs(
    agent: str,
    values: Mapping[str, Sequence[Any]],
    out: Path,
    *,
    local_cores: int | None,
    tensorboard: bool,
) -> list[Job]:
    """A job for each distinct combination. Bad input raises a ValueError, and writes nothing.

    The runs share `local_cores`. Without those they are for other machines, whose memory and
    devices cannot be checked from here.
    """
    cache: Cache = {}
    identify_env = functools.cache(_identify_env)
    plans, replay_bytes = {}, 0
    for given in (grid := combinations(values)):
        plan = make_plan(agent, given, cache)
        if given.get("seed") == grid[0].get("seed"):
            replay_bytes = max(replay_bytes, try_agent(plan))
        env = identify_env(plan.values["env"], plan.problem.mdp is not None)
        name, params = _describe(plan, env)
        plans[name] = plan, params
    _warn_of_idle([plan for plan, _ in plans.values()], values)
    cores = 1
    if local_cores:
        check_memory(replay_bytes, min(len(plans), local_cores))
        for device in {plan.values["device"] for plan, _ in plans.values()}:
            checked_device(device)
        cores = max(1, local_cores // len(plans))
    return [
        Job(DeepTask(plan, cores, tensorboard), out / name, params)
        for name, (plan, params) in plans.items()
    ]


def _identify_env(source: str, is_tabular: bool) -> Identity:
    return identify_source(source) if is_tabular else identify(ENVIRONMENTS.resolve(source))


def _describe(plan: Plan, env: Identity) -> tuple[str, dict[str, Any]]:
    parts = {"agent": plan.agent, "features": FEATURES.resolve(plan.values["features"])}
    if isinstance(plan.arch, Part):
        parts["arch"] = plan.arch
    named = {name: identify(part) for name, part in (parts | plan.inputs).items()} | {"env": env}
    given = {"agent": plan.agent.name, **plan.values, "arch": plan.arch}
    for name, value in given.items():
        if name not in named and not isinstance(value, str | int | float | None):
            raise ValueError(f"{name} must be a number, a switch or a text, not {value!r}")
    name, params = name_run(given, plan.defaults, named, ("env", "agent"))
    horizon = {"horizon": plan.problem.mdp.horizon} if plan.problem.mdp else {}
    return name, params | horizon | {"discount": plan.problem.discount}


def _warn_of_idle(plans: Sequence[Plan], values: Mapping[str, Any]) -> None:
    idle = [plan.idle for plan in plans]
    for name in sorted(set(values).intersection(*idle)):
        warnings.warn(f"{name} changes nothing here; it is for {idle[0][name]}", stacklevel=3)
