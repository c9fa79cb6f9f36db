"""The runner: it owns the environments, and the agent only acts and learns."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fqi.cores import usable_cores
from fqi.deep.agent import Agent, Context
from fqi.deep.buffers.memory import check_memory
from fqi.deep.checkpoints import Keeper, pack, unpack, write_agent
from fqi.deep.hooks import Advance, hooks_of
from fqi.deep.plan import Plan, make_plan
from fqi.deep.runner.monitoring import Monitor
from fqi.deep.runner.playing import ask, choose_actions
from fqi.deep.runner.tracking import Tracker
from fqi.deep.trained import Trained
from fqi.files import expand_home
from fqi.learning.devices import checked_device, using_threads
from fqi.logger import Logger, Row

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Result:
    """What a run ended with. `status` is "finished" or "diverged"."""

    status: str
    agent: Trained
    _plan: Plan = field(repr=False)
    _rows: list[Row] = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent as a checkpoint."""
        env_steps = int(self._rows[-1]["env_steps"])
        write_agent(expand_home(path), self._plan, env_steps, self.agent.get_state())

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
    saved = keeper.saved if keeper else None
    threads, device = cores if plan.problem.has_images else 1, checked_device(plan.device)
    first_step = saved["env_steps"] if saved else 0
    with using_threads(threads), plan.built(device, first_step) as (agent, ctx):
        check_memory(ctx._reserved_bytes)
        ctx._folder = logger.snapshot_dir
        monitor = Monitor(plan, (agent, ctx), logger, keeper, on_row)
        if saved:
            _resume(agent, ctx, monitor, saved)
        else:
            monitor.begin()
        if not monitor.status:
            drive, tracker = hooks_of(agent).drive, monitor.tracker
            with drive(agent, tracker) if drive else _stepping(agent, ctx, tracker, threads) as go:
                _run_to_the_end(go, monitor)
    return Result(str(monitor.status), Trained(agent, plan.problem), plan, monitor.rows)


def try_agent(plan: Plan) -> int:
    """Try what a run would call only hours later. Return the bytes that its buffers need."""
    plan = replace(plan, values=plan.values | {"device": "cpu"})  # a login node may have no GPU
    with plan.built(torch.device("cpu")) as (agent, ctx):
        try:
            if not isinstance(state := pack(agent.get_state()), dict):
                raise ValueError(f"get_state must return a dict, not {type(state).__name__}")
            agent.set_state(unpack(state))
            seen = plan.problem.observation_space
            seen.seed(0)
            if not hooks_of(agent).score:
                allowed = np.ones((1, ctx.num_actions), bool) if plan.problem.forbids else None
                ask(agent, np.array([seen.sample()]), allowed, greedy=True)
        except Exception as error:
            raise plan.agent.failure(error) from error
        return ctx._reserved_bytes


def _resume(agent: Agent, ctx: Context, monitor: Monitor, saved: dict[str, Any]) -> None:
    monitor.resume(saved["runner"])
    if not monitor.status:
        agent.set_state(saved["state"])
        # None is saved if they were too large. `pop` frees the copies.
        for replay, state in zip(ctx._replays, saved.pop("replays"), strict=False):
            replay._set_state(state)


def _run_to_the_end(advance: Advance, monitor: Monitor) -> None:
    while monitor.status is None:
        try:
            advance()
        except FloatingPointError:
            monitor.look(overflowed=True)
        else:
            monitor.look()


@contextmanager
def _stepping(agent: Agent, ctx: Context, tracker: Tracker, threads: int) -> Iterator[Advance]:
    count, seed = ctx.settings.num_envs, ctx._plan.seed("envs", ctx.env_steps)

    def advance() -> None:
        actions = choose_actions(agent, ctx._problem, envs.observation, envs.allowed, greedy=False)
        step = envs.step(actions)
        ctx.env_steps += count
        tracker.add(step)
        agent.learn(step)

    with closing(ctx._problem.make(count, seed, threads=threads)) as envs:
        yield advance
