"""All that goes on beside the learning: the log, evaluations, checkpoints and the stop."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from fqi.deep.agent import Agent, Context
from fqi.deep.checkpoints import Keeper, is_finite
from fqi.deep.hooks import hooks_of
from fqi.deep.plan import Plan
from fqi.deep.runner.playing import evaluation, games
from fqi.deep.runner.scoring import exact_columns
from fqi.deep.runner.tracking import Tracker
from fqi.logger import Logger, Row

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
