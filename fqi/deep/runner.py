"""The scores of the games that the agent plays while it learns.

All that goes on beside the learning: the log, evaluations, checkpoints and the stop.

The runner: it owns the environments, and the agent only acts and learns.

Refusing a replay that cannot fit, at the start and not hours into the run.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fqi.deep.agent import Agent, Context
from fqi.deep.checkpoints import Keeper, is_finite, pack, unpack, write_agent
from fqi.deep.evaluation import ask, choose_actions, evaluation, exact_columns, games
from fqi.deep.hooks import Advance, hooks_of
from fqi.deep.plan import Plan, make_plan
from fqi.deep.step import Step
from fqi.deep.trained import Trained
from fqi.files import expand_home
from fqi.learning.devices import checked_device, using_threads
from fqi.logger import Logger, Row
from fqi.system import usable_cores

_WINDOW = 100


class Tracker:
    """Counts whole games by their unclipped score, however many end in one step."""

    def __init__(self, num_envs: int) -> None:
        self._under_way = np.zeros(num_envs)
        self._latest: deque[float] = deque(maxlen=_WINDOW)
        self._episodes = 0

    def add(self, step: Step) -> None:
        self._under_way += step.score
        if step.reset.any():
            self.add_games(self._under_way[step.reset].tolist())
            self._under_way[step.reset] = 0

    def add_games(self, scores: Sequence[float]) -> None:
        self._latest.extend(scores)
        self._episodes += len(scores)

    @property
    def is_full(self) -> bool:
        return len(self._latest) == _WINDOW

    def has_reached(self, bound: float | None) -> bool:
        """It takes a full window, so that a few lucky games stop no run."""
        return bound is not None and self.is_full and sum(self._latest) / _WINDOW >= bound

    def columns(self) -> dict[str, float]:
        scores = np.array(self._latest or [math.nan])
        return {
            "episodes": self._episodes,
            "returns": scores.mean(),
            "returns_min": scores.min(),
            "returns_median": np.median(scores),
            "returns_max": scores.max(),
        }

    def get_state(self) -> dict[str, Any]:
        return {"latest": list(self._latest), "episodes": self._episodes}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._latest.extend(state["latest"])
        self._episodes = state["episodes"]


_ROWS, _LONGEST_LOG_PERIOD = 100, 10_000


class Monitor:
    """Call `look` after each step. `status` is None until the run is over."""

    def __init__(
        self,
        plan: Plan,
        learner: tuple[Agent, Context],
        logger: Logger,
        keeper: Keeper | None,
        on_row: Callable[[Row], None],
    ) -> None:
        self._plan, self._logger, self._keeper, self._on_row = plan, logger, keeper, on_row
        self._agent, self._ctx = learner
        self._hooks = hooks_of(self._agent)
        self._settings = settings = self._ctx.settings
        usual = min(math.ceil(settings.steps / _ROWS), _LONGEST_LOG_PERIOD)
        self._log_period = settings.log_period_steps or usual
        self.tracker = Tracker(settings.num_envs)
        self.rows: list[Row] = []
        self.status: str | None = None
        self._resumes = 0
        self._last_look = self._ctx.env_steps
        self._last_row = self._ctx.env_steps, time.perf_counter()

    def resume(self, state: Mapping[str, Any]) -> None:
        """Write the log again, as it was at the checkpoint."""
        self.tracker.set_state(state["tracker"])
        self._resumes, self.status = state["resumes"] + 1, state["status"]
        for row in state["rows"]:
            self._write(row)
        if self.rows:
            self._on_row(self.rows[-1])
        self._last_row = self._ctx.env_steps, time.perf_counter()

    def begin(self) -> None:
        """An agent that scores itself is also evaluated before its first step."""
        if self._hooks.score and self._settings.eval_period_steps:
            self._log(evaluate=True)
            self._on_row(self.rows[-1])

    def look(self, *, overflowed: bool = False) -> None:
        settings, env_steps = self._settings, self._ctx.env_steps
        if overflowed:
            self.status = "diverged"
        elif env_steps >= settings.steps or self.tracker.has_reached(settings.stop_return):
            self.status = "finished"
        if kept := self.status or self._passed(settings.checkpoint_period_steps):
            self._keep_agent()  # first, in case the evaluation fails
        evaluate = self.status == "finished" or self._passed(settings.eval_period_steps)
        if logs := self.status or evaluate or self._passed(self._log_period):
            self._log(evaluate=evaluate)
        if self.status and not kept:  # the row has shown a divergence
            self._keep_agent()
        if self.status or kept:
            self._keep_run()
        if logs:
            self._on_row(self.rows[-1])  # last, as a cluster then sends the folder's files home
        self._last_look = env_steps

    def _keep_agent(self) -> None:
        if self._hooks.save and self._ctx._folder:
            self._hooks.save(self._agent, self._ctx._folder)
        if self._keeper:
            self._keeper.keep(self._agent, self._ctx.env_steps)

    def _keep_run(self) -> None:
        state = {"tracker": self.tracker.get_state(), "resumes": self._resumes}
        state |= {"rows": self.rows, "status": self.status}
        if self._keeper and self.status:
            self._keeper.keep_ending(self._ctx.env_steps, state)
        elif self._keeper:
            self._keeper.keep_for_resuming(self._agent, self._ctx, state)

    def _passed(self, period: int) -> bool:
        return period > 0 and self._ctx.env_steps // period > self._last_look // period

    def _log(self, *, evaluate: bool) -> None:
        env_steps, (steps_before, start) = self._ctx.env_steps, self._last_row
        speed = (env_steps - steps_before) / (time.perf_counter() - start)
        row = {"env_steps": env_steps, **self.tracker.columns(), "steps_per_second": speed}
        recorded = self._recorded()
        if not (is_finite(recorded) or is_finite(self._agent.get_state())):
            self.status = "diverged"
        try:
            row |= {} if self.status == "diverged" else self._scores(evaluate)
        except FloatingPointError:
            self.status = "diverged"
        row |= {"diverged": self.status == "diverged", "resumes": self._resumes}
        for name in row.keys() & recorded.keys():
            raise ValueError(f"the log already has a column {name!r}; choose another name")
        self._write(row | recorded)
        if self._keeper and self.status != "diverged":
            own = self._hooks.score is not None
            score = float(row.get("returns_eval", math.nan) if own else row["returns"])
            settled = own or self.tracker.is_full
            self._keeper.keep_if_best(self._agent, env_steps, score, settled=settled)
        self._last_row = env_steps, time.perf_counter()

    def _recorded(self) -> dict[str, float]:
        means = {}
        for name, values in self._ctx._recorded.items():
            try:
                means[name] = sum(map(float, values)) / len(values)
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"ctx.record({name!r}, ...) takes one number at a time") from None
        return means

    def _scores(self, evaluate: bool) -> Mapping[str, float]:
        count = self._settings.eval_episodes if evaluate else 0
        if self._hooks.score:
            return self._hooks.score(self._agent, count > 0)
        columns = exact_columns(self._agent, self._plan.problem)
        if count:
            with evaluation(self._agent, self._plan, self._settings.eval_epsilon) as (steps, _):
                columns["returns_eval"] = sum(step.score[0] for step in games(steps, count)) / count
        return columns

    def _write(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            self._logger.record_tabular(name, value)
        self.rows.append(self._logger.dump_tabular())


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


_GROUP_LIMITS = {  # by the controller's name in /proc/self/cgroup, which version 2 leaves empty
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}
_REST_OF_A_RUN = 5 * 10**8  # Python, torch and the networks


def check_memory(replay_bytes: int, runs_at_once: int = 1) -> None:
    """Raise a ValueError unless so many runs, with a replay of this size each, fit the machine."""
    limit = usable_memory()
    if replay_bytes + _REST_OF_A_RUN > limit:
        problem, fix = "", "lower --buffer-size"
    elif replay_bytes and (replay_bytes + _REST_OF_A_RUN) * runs_at_once > limit:
        problem, fix = f" in each of {runs_at_once} runs", "lower --buffer-size or --workers"
    else:
        return
    raise ValueError(
        f"the replay needs {replay_bytes / 1e9:,.1f} GB{problem}, and this machine has "
        f"{limit / 1e9:,.1f} GB for everything; {fix}"
    )


def usable_memory() -> int:
    """The machine's bytes, or those of the container or Slurm job if they are fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _GROUP_LIMITS:
            root, name = _GROUP_LIMITS[controller]
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # not visible from here, or "max"
                    limits.append(int(Path(f"{root}{level}", name).read_text()))
    return min(limits)
