"""The runner: the one loop that trains an agent, and the monitor that watches it.

`train` builds the agent, and then alternates between a step of its loop and a look by the monitor.
The monitor writes the log, evaluates, keeps checkpoints, and decides when the run is over.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fqi.deep.agent import Agent, Context, RunState, built_agent, call_act, choose_actions
from fqi.deep.checkpoints import Checkpointer, is_finite, pack, unpack, write_agent
from fqi.deep.evaluation import exact_columns, mean_score
from fqi.deep.plan import Plan, make_plan
from fqi.deep.trained import Trained
from fqi.files import expand_home
from fqi.learning.devices import checked_device, using_threads
from fqi.logger import Logger, Row
from fqi.system import usable_cores

if TYPE_CHECKING:
    import pandas as pd

_USUAL_ROWS = 100
_LONGEST_LOG_PERIOD_STEPS = 10_000
_GAMES_IN_A_MEAN = 100
_BYTES_BESIDE_BUFFERS = 5 * 10**8  # Python, torch and the networks
_GROUP_LIMITS = {  # by the controller's name in /proc/self/cgroup, which version 2 leaves empty
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


@dataclass(frozen=True, eq=False)
class Result:
    """What a run ended with.

    Attributes:
        status: "finished" or "diverged".
        agent: The trained agent, as `fqi.deep.load` would give it.
    """

    status: str
    agent: Trained
    _plan: Plan = field(repr=False)
    _rows: list[Row] = field(repr=False)

    @cached_property
    def progress(self) -> "pd.DataFrame":
        """The log, with a row for each period."""
        import pandas as pd

        return pd.DataFrame(self._rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent as a checkpoint, which `fqi.deep.load` reads.

        Args:
            path: The file to write.
        """
        env_steps = int(self._rows[-1]["env_steps"])
        write_agent(expand_home(path), self._plan, env_steps, self.agent.get_state())


def run(agent: Any, /, *, logger: Logger | None = None, **settings: Any) -> Result:
    """Train an agent.

    Args:
        agent: A name such as "dqn" or "my.py:Agent", or the class itself.
        logger: Gets each row of the log. Without one, nothing is written or printed.
        **settings: Any fields of the agent's `Settings`.

    Returns:
        The trained agent, its log and its status.

    Example:
        ```python
        result = fqi.deep.run("dqn", env="cliffwalk", steps=2000, double=True)
        print(result.progress.returns_exact.iloc[-1])
        ```
    """
    plan = make_plan(agent, settings)
    return train(plan, logger or Logger(), lambda row: None, cores=usable_cores())


def train(
    plan: Plan,
    logger: Logger,
    on_row: Callable[[Row], None],
    *,
    cores: int,
    checkpointer: Checkpointer | None = None,
) -> Result:
    """Run to the end, resuming if there is a checkpoint for that. Only images use several cores."""
    saved = checkpointer.saved if checkpointer else None
    threads = cores if plan.problem.has_images else 1
    device = checked_device(plan.device)
    state = RunState(env_steps=saved["env_steps"] if saved else 0, folder=logger.snapshot_dir)

    with using_threads(threads), built_agent(plan, device, state) as (agent, ctx):
        check_memory(state.reserved_bytes)
        monitor = Monitor(
            plan, agent, state, logger=logger, checkpointer=checkpointer, on_row=on_row
        )
        if saved:
            monitor.resume(saved)
        else:
            monitor.begin()

        own_loop = getattr(agent, "own_loop", None)
        loop = own_loop() if own_loop else act_and_learn(agent, ctx, threads)
        with closing(loop):
            while monitor.status is None:
                try:
                    next(loop)
                except FloatingPointError:
                    monitor.look(overflowed=True)
                except StopIteration:
                    raise ValueError("own_loop must go on until the runner closes it") from None
                else:
                    monitor.look()
    return Result(monitor.status, Trained(agent, plan.problem), plan, monitor.rows)


def act_and_learn(agent: Agent, ctx: Context, threads: int) -> Generator[None, None, None]:
    """The loop of every agent that has none of its own. It yields after each step."""
    problem, num_envs = ctx.plan.problem, ctx.settings.num_envs
    seed = ctx.plan.seed("envs", ctx.env_steps)
    scores = np.zeros(num_envs)  # of the games under way
    with closing(problem.make(num_envs, seed, threads=threads)) as envs:
        while True:
            actions = choose_actions(agent, problem, envs.observation, envs.allowed, greedy=False)
            step = envs.step(actions)
            scores += step.score
            ctx.count(num_envs, scores[step.reset].tolist())
            scores[step.reset] = 0
            agent.learn(step)
            yield


class Tracker:
    """The unclipped scores of the latest games that the agent has played while it learned."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_GAMES_IN_A_MEAN)
        self._episodes = 0

    def add(self, scores: Sequence[float]) -> None:
        self._latest.extend(scores)
        self._episodes += len(scores)

    @property
    def is_full(self) -> bool:
        return len(self._latest) == _GAMES_IN_A_MEAN

    def has_reached(self, bound: float | None) -> bool:
        """It takes a full window, so that a few lucky games stop no run."""
        if bound is None or not self.is_full:
            return False
        return sum(self._latest) / _GAMES_IN_A_MEAN >= bound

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


class Monitor:
    """Call `look` after each step. `status` is None until the run is over."""

    def __init__(
        self,
        plan: Plan,
        agent: Agent,
        state: RunState,
        *,
        logger: Logger,
        checkpointer: Checkpointer | None,
        on_row: Callable[[Row], None],
    ) -> None:
        self.rows: list[Row] = []
        self.status: str | None = None
        self._plan, self._agent, self._state = plan, agent, state
        self._logger, self._checkpointer, self._on_row = logger, checkpointer, on_row
        self._own_scores = getattr(agent, "own_scores", None)
        self._own_files = getattr(agent, "own_files", None)
        self._settings = plan.settings
        usual = min(math.ceil(self._settings.steps / _USUAL_ROWS), _LONGEST_LOG_PERIOD_STEPS)
        self._log_period_steps = self._settings.log_period_steps or usual
        self._tracker = Tracker()
        self._resumes = 0
        self._steps_at_last_look = state.env_steps
        self._start_clock()

    def begin(self) -> None:
        """An agent that scores itself is also evaluated before its first step."""
        if self._own_scores and self._settings.eval_period_steps:
            self._log(evaluate=True)
            self._on_row(self.rows[-1])

    def resume(self, saved: dict[str, Any]) -> None:
        """Make the log, the agent and its buffers as they were at a checkpoint."""
        runner = saved["runner"]
        self._tracker.set_state(runner["tracker"])
        self._resumes = runner["resumes"] + 1
        self.status = runner["status"]
        for row in runner["rows"]:
            self._write(row)
        if self.rows:
            self._on_row(self.rows[-1])
        self._start_clock()
        if self.status is None:
            self._agent.set_state(saved["state"])
            # No buffer is saved if they were too large. `pop` frees the copies.
            for buffer, content in zip(self._state.buffers, saved.pop("replays"), strict=False):
                buffer.set_state(content)

    def look(self, *, overflowed: bool = False) -> None:
        """Do whatever has come due since the last look."""
        settings, state = self._settings, self._state
        self._tracker.add(state.scores)
        state.scores.clear()
        if overflowed:
            self.status = "diverged"
        elif state.env_steps >= settings.steps or self._tracker.has_reached(settings.stop_return):
            self.status = "finished"

        is_over = self.status is not None
        checkpoint_due = is_over or self._has_passed(settings.checkpoint_period_steps)
        evaluation_due = self.status == "finished" or self._has_passed(settings.eval_period_steps)
        row_due = is_over or evaluation_due or self._has_passed(self._log_period_steps)
        if checkpoint_due:
            self._save_agent()  # first, in case the evaluation fails
        if row_due:
            self._log(evaluate=evaluation_due)
        if self.status and not checkpoint_due:  # the row has shown a divergence
            self._save_agent()
        if self.status or checkpoint_due:
            self._save_run()
        if row_due:
            self._on_row(self.rows[-1])  # last, as a cluster then sends the folder's files home
        self._steps_at_last_look = state.env_steps

    def _has_passed(self, period: int) -> bool:
        return period > 0 and self._state.env_steps // period > self._steps_at_last_look // period

    def _save_agent(self) -> None:
        if self._own_files and self._state.folder:
            self._own_files(self._state.folder)
        if self._checkpointer:
            self._checkpointer.save_periodic(self._agent, self._state.env_steps)

    def _save_run(self) -> None:
        if not self._checkpointer:
            return
        runner = {
            "tracker": self._tracker.get_state(),
            "resumes": self._resumes,
            "rows": self.rows,
            "status": self.status,
        }
        if self.status:
            self._checkpointer.save_ending(self._state.env_steps, runner)
        else:
            self._checkpointer.save_for_resuming(self._agent, self._state, runner)

    def _log(self, *, evaluate: bool) -> None:
        env_steps = self._state.env_steps
        speed = (env_steps - self._steps_at_last_row) / (time.perf_counter() - self._last_row_time)
        row = {"env_steps": env_steps, **self._tracker.columns(), "steps_per_second": speed}
        recorded = self._recorded_means()
        if not (is_finite(recorded) or is_finite(self._agent.get_state())):
            self.status = "diverged"
        if self.status != "diverged":
            try:
                row |= self._scores(evaluate)
            except FloatingPointError:
                self.status = "diverged"
        row |= {"diverged": self.status == "diverged", "resumes": self._resumes}

        taken = sorted(row.keys() & recorded.keys())
        if taken:
            raise ValueError(f"the log already has a column {taken[0]!r}; choose another name")
        self._write(row | recorded)
        if self._checkpointer and self.status != "diverged":
            if self._own_scores:
                score, settled = row.get("returns_eval", math.nan), True
            else:
                score, settled = row["returns"], self._tracker.is_full
            self._checkpointer.save_if_best(self._agent, env_steps, float(score), settled=settled)
        self._start_clock()

    def _recorded_means(self) -> dict[str, float]:
        means = {}
        for name, values in self._state.recorded.items():
            try:
                means[name] = sum(map(float, values)) / len(values)
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"ctx.record({name!r}, ...) takes one number at a time") from None
        return means

    def _scores(self, evaluate: bool) -> dict[str, float]:
        games = self._settings.eval_episodes if evaluate else 0
        if self._own_scores:
            return dict(self._own_scores(games > 0))
        columns = exact_columns(self._agent, self._plan.problem)
        if games:
            epsilon = self._settings.eval_epsilon
            columns["returns_eval"] = mean_score(self._agent, self._plan, games, epsilon)
        return columns

    def _write(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            self._logger.record_tabular(name, value)
        self.rows.append(self._logger.dump_tabular())

    def _start_clock(self) -> None:
        self._steps_at_last_row = self._state.env_steps
        self._last_row_time = time.perf_counter()


def try_agent(plan: Plan) -> int:
    """Try what a run would call only hours later. Return the bytes that its buffers need."""
    plan = replace(plan, values=plan.values | {"device": "cpu"})  # a login node may have no GPU
    state = RunState()
    with built_agent(plan, torch.device("cpu"), state) as (agent, ctx):
        try:
            packed = pack(agent.get_state())
            if not isinstance(packed, dict):
                raise ValueError(f"get_state must return a dict, not {type(packed).__name__}")
            agent.set_state(unpack(packed))
            if not hasattr(agent, "own_scores"):
                ctx.observation_space.seed(0)
                observations = np.array([ctx.observation_space.sample()])
                allowed = np.ones((1, ctx.num_actions), bool) if plan.problem.forbids else None
                call_act(agent, observations, allowed, greedy=True)
        except Exception as error:
            raise plan.agent.failure(error) from error
    return state.reserved_bytes


def check_memory(replay_bytes: int, runs_at_once: int = 1) -> None:
    """Refuse replays that cannot fit the machine, at the start and not hours into the runs."""
    limit = usable_memory()
    needed = replay_bytes + _BYTES_BESIDE_BUFFERS
    if needed > limit:
        problem, fix = "", "lower --buffer-size"
    elif replay_bytes and needed * runs_at_once > limit:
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
    lines = groups.read_text().splitlines() if groups.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller in _GROUP_LIMITS:
            root, name = _GROUP_LIMITS[controller]
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # not visible from here, or "max"
                    limits.append(int(Path(f"{root}{level}", name).read_text()))
    return min(limits)
