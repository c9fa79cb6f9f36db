"""The checkpoints in a run's folder: periodic ones, the best one, and the one to resume from."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fqi.deep.agent import Agent, Context
from fqi.deep.plan import Plan
from fqi.deep.storage.checkpoints import read_checkpoint
from fqi.deep.storage.finding import BEST, CHECKPOINTS, PERIODIC, checkpoints_of, is_whole
from fqi.deep.storage.restoring import write_agent

RESUME_FILE = "resume.pt"

_LARGEST_SAVED_REPLAY = 10**9


class Keeper:
    """`saved` is what an earlier attempt left to resume from, if it left anything."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._resume_file = folder / CHECKPOINTS, folder / RESUME_FILE
        self._plan = plan
        self.saved = self._read_saved()
        self._folder.mkdir(exist_ok=True)
        for path in [*self._kept(PERIODIC), *self._kept(BEST)]:
            if self.saved is None or not is_whole(path):
                path.unlink()
        best = map(read_checkpoint, self._kept(BEST))
        self._best = max((it["returns"] for it in best if it["settled"]), default=-math.inf)

    def keep(self, agent: Agent, env_steps: int, **more: Any) -> None:
        self._write(self._folder / f"step-{env_steps:010}.pt", agent, env_steps, **more)
        for older in self._kept(PERIODIC)[: -self._plan.values["kept_checkpoints"]]:
            older.unlink()

    def keep_if_best(self, agent: Agent, env_steps: int, returns: float, *, settled: bool) -> None:
        """The new best is whole before the old one goes. A mean of few games sets no record."""
        if returns > self._best:
            path = self._folder / f"best-{returns:+.3f}-step-{env_steps}.pt"
            self._write(path, agent, env_steps, returns=returns, settled=settled)
            self._best = returns if settled else -math.inf
            for older in set(self._kept(BEST)) - {path}:
                older.unlink()

    def keep_for_resuming(self, agent: Agent, ctx: Context, runner: Mapping[str, Any]) -> None:
        """The periodic checkpoint gets the log too, so that it can stand in for this one."""
        fits = sum(replay._nbytes for replay in ctx._replays) <= _LARGEST_SAVED_REPLAY
        replays = [replay._get_state() for replay in ctx._replays] if fits else []
        self._write(self._resume_file, agent, ctx.env_steps, runner=runner, replays=replays)
        self.keep(agent, ctx.env_steps, runner=runner, replays=[])

    def keep_ending(self, env_steps: int, runner: Mapping[str, Any]) -> None:
        """Only the log, in case the process dies before the run is recorded as done."""
        write_agent(self._resume_file, self._plan, env_steps, {}, runner=runner)

    def _write(self, path: Path, agent: Agent, env_steps: int, **more: Any) -> None:
        write_agent(path, self._plan, env_steps, agent.get_state(), **more)

    def _kept(self, kind: re.Pattern[str]) -> list[Path]:
        return checkpoints_of(self._folder, kind)

    def _read_saved(self) -> dict[str, Any] | None:
        if not self._resume_file.exists():
            return None
        if not is_whole(self._resume_file):
            for path in filter(is_whole, reversed(self._kept(PERIODIC))):
                if "runner" in (saved := read_checkpoint(path)):
                    return saved
        try:
            if "runner" not in (saved := read_checkpoint(self._resume_file)):
                raise ValueError(f"{self._resume_file}: it is a checkpoint without a run's log")
        except ValueError as error:
            raise ValueError(f"{error}; delete it to start this run again") from None
        return saved
