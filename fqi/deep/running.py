"""The runner: it owns the environments, and the agent only acts and learns."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from fqi.cores import usable_cores
from fqi.deep.agent import Agent, Context
from fqi.deep.checkpoints import pack
from fqi.deep.keeping import Keeper, replay_of
from fqi.deep.memory import check_memory
from fqi.deep.monitoring import Monitor
from fqi.deep.plan import Plan, make_plan
from fqi.deep.playing import checked_actions
from fqi.deep.step import Environments
from fqi.devices import checked_device, using_threads
from fqi.logger import Logger, Row

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Result:
    """What a run ended with. `status` is "finished" or "diverged"."""

    status: str
    agent: Any
    _rows: list[Row] = field(repr=False)

    @cached_property
    def progress(self) -> "pd.DataFrame":
        """The log."""
        import pandas as pd

        return pd.DataFrame(self._rows)


def run(agent: Any, /, *, logger: Logger | None = None, **settings: Any) -> Result:
    """Train an agent, given by name or as a class. Only the `logger` writes or prints anything."""
    plan = make_plan(agent, settings)
    return train(plan, logger or Logger(), lambda row: None, cores=usable_cores())


def train(
    plan: Plan,
    logger: Logger,
    on_row: Callable[[Row], None],
    *,
    cores: int,
    keeper: Keeper | None = None,
) -> Result:
    """Run to the end, from the keeper's checkpoint if it has one. Only images use several cores."""
    settings, saved = plan.settings, keeper and keeper.saved
    threads, first_step = (
        cores if plan.problem.has_images else 1,
        saved["env_steps"] if saved else 0,
    )
    device = checked_device(settings.device)
    with using_threads(threads), plan.built(device, first_step) as (agent, ctx):
        if (replay := replay_of(agent)) is not None:
            check_memory(replay.nbytes)
        envs = plan.problem.make(settings.num_envs, plan.seed("envs", first_step), threads=threads)
        with closing(envs):
            monitor = Monitor(plan, (agent, ctx), logger, keeper, on_row)
            if saved:
                agent.set_state(saved["state"])
                if replay is not None and saved["replay"]:
                    replay._set_state(saved.pop("replay"))
                monitor.resume(saved["runner"])
            status = _interact(agent, ctx, envs, monitor)
    return Result(status, agent, monitor.rows)


def try_agent(plan: Plan) -> int:
    """Build the agent, for what only that can check. Return the bytes that its replay needs."""
    with plan.built(torch.device("cpu")) as (agent, _):
        try:
            if not isinstance(state := pack(agent.get_state()), dict):
                raise ValueError(f"get_state must return a dict, not {type(state).__name__}")
        except Exception as error:
            raise plan.agent.failure(error) from error
        return 0 if (replay := replay_of(agent)) is None else replay.nbytes


def _interact(agent: Agent, ctx: Context, envs: Environments, monitor: Monitor) -> str:
    count = ctx.settings.num_envs
    while monitor.status is None:
        try:
            step = envs.step(checked_actions(agent.act(envs.observation), ctx.action_space, count))
            ctx.env_steps += count
            monitor.tracker.add(step)
            agent.learn(step)
        except FloatingPointError:
            monitor.look(overflowed=True)
        else:
            monitor.look()
    return monitor.status
