"""Goal-conditioned supervised learning (Ghosh et al., 2021).

Whatever an episode aimed at, it shows how to reach the states that it did reach. For times i < j:

    loss = -log π(a_i | s_i, goal(s_j), h),   h_k = [k ≥ j - i] for k < T, or no h at all

When acting, the goal is the episode's own, and j - i is the number of steps left.
"""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.deep.agent import Context
from fqi.deep.agents.gcsl_evaluation import Attempt, as_trajectories, attempt_goals, goal_columns
from fqi.deep.agents.gcsl_settings import GCSLSettings
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.allowed import among, random_actions
from fqi.deep.bodies import make_row_body
from fqi.deep.buffers.hindsight import Episodes, Hindsight
from fqi.deep.checkpoints import write_agent
from fqi.deep.envs.goals import GoalProblem, load_goal_problem, split
from fqi.deep.formats import TRAJECTORIES
from fqi.deep.hooks import Hooks
from fqi.deep.step import Array, Flags, Step
from fqi.mdp.archive import MAX_UNPACKED_BYTES

SNAPSHOTS = "snapshots"

_SMOOTHING = 0.9


class GCSL:
    Settings = GCSLSettings
    defaults: ClassVar[dict[str, Any]] = {
        "steps": 100_000,
        "arch": "400x300",
        "checkpoint_period_steps": 10_000,
        "eval_period_steps": 2000,
        "eval_episodes": 200,
        "eval_epsilon": 0.0,
    }

    def __init__(self, ctx: Context) -> None:
        self._ctx, settings = ctx, ctx.settings
        self._settings: GCSLSettings = settings
        self._problem = problem = cast(GoalProblem, ctx._problem)
        self._period = settings.update_period_steps or problem.horizon
        self._round = _updates_in_a_round(settings.updates_per_step, self._period)
        (row_size,) = ctx.observation_space.shape or (0,)
        blank = split(np.zeros((1, row_size)), problem.goal_size)
        input_size = self._inputs_for(blank.state, blank.desired, blank.steps_left).shape[1]
        body, width = make_row_body(ctx._arch, problem, input_size)
        self.network = nn.Sequential(body, nn.Linear(width, ctx.num_actions)).to(ctx.device).eval()
        self._optimizer = make_optimizer("adam", self.network.parameters(), settings.lr)
        self._parts: Parts = {"network": self.network, "optimizer": self._optimizer}
        capacity = math.ceil(settings.buffer_size / problem.horizon)
        self._replay = Hindsight(
            capacity, problem.horizon, row_size, settings.validation_share, ctx.rng
        )
        ctx._register(self._replay)
        self._smoothed: dict[str, float] = {}
        self._updates, self._seconds, self._last_evaluation = 0, 0.0, time.perf_counter()

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        ctx, settings = self._ctx, self._settings
        if not greedy and ctx.env_steps < settings.explore_steps:
            return random_actions(ctx.rng, ctx.num_actions, len(observations), allowed)
        epsilon = 0 if greedy else settings.explore_epsilon
        return self._choose(observations, allowed, epsilon, ctx.rng)

    def learn(self, step: Step) -> None:
        self._replay.add(step)
        now, period = self._ctx.env_steps, self._period
        if now >= self._settings.warmup_steps and self._replay.training:
            for _ in range((now // period - (now - len(step.action)) // period) * self._round):
                self._update()

    def get_state(self) -> dict[str, Any]:
        return states_of(self._parts) | {
            "smoothed": dict(self._smoothed),
            "updates": self._updates,
            "seconds": self._seconds + time.perf_counter() - self._last_evaluation,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)
        self._smoothed, self._updates = dict(state["smoothed"]), state["updates"]
        self._seconds = state["seconds"]

    def _inputs_for(self, state: Array, goal: Array, steps: Array) -> Tensor:
        parts = [self._problem.describe(state), self._problem.describe(goal)]
        if self._settings.horizon_code:
            parts.append(np.arange(self._problem.horizon) >= steps[:, None])
        return self._ctx.tensor(np.hstack(parts, dtype=np.float32))

    @torch.no_grad()
    def _choose(
        self, observations: Array, allowed: Flags | None, epsilon: float, rng: np.random.Generator
    ) -> Array:
        seen = split(observations, self._problem.goal_size)
        logits = self.network(self._inputs_for(seen.state, seen.desired, seen.steps_left))
        actions: Array = among(logits, allowed).argmax(1).numpy(force=True)
        if epsilon:
            random = rng.random(len(actions)) < epsilon
            masks = None if allowed is None else allowed[random]
            actions[random] = random_actions(rng, self._ctx.num_actions, random.sum(), masks)
        return actions

    def _loss(self, episodes: Episodes) -> Tensor:
        batch = episodes.sample(self._settings.batch_size, self._ctx.rng)
        now, later = (split(x, self._problem.goal_size) for x in (batch.observation, batch.later))
        logits = self.network(self._inputs_for(now.state, later.achieved, batch.steps))
        action = self._ctx.tensor(batch.action)
        return losses.policy_gradient(logits, action, torch.ones_like(action)).mean()

    def _update(self) -> None:
        self.network.train()
        loss = self._loss(self._replay.training)
        descend(self._optimizer, loss)
        self.network.eval()
        self._updates += 1
        self._ctx.record("updates", self._updates, n=1)
        self._smooth("policy loss", loss.item())
        if self._replay.validation:
            with torch.no_grad():
                self._smooth("validation loss", self._loss(self._replay.validation).item())

    def _smooth(self, name: str, loss: float) -> None:
        self._smoothed[name] = _SMOOTHING * self._smoothed.get(name, loss) + (1 - _SMOOTHING) * loss
        self._ctx.record(name, self._smoothed[name], n=1)

    def _score(self, evaluate: bool) -> dict[str, float]:
        if not evaluate:
            return {}
        ctx, settings = self._ctx, self._settings
        rng = np.random.default_rng(seed := ctx._plan.seed("evaluation"))
        allowed_at = self._problem.allowed_at
        attempts = attempt_goals(
            lambda rows: self._choose(rows, allowed_at(rows), settings.eval_epsilon, rng),
            self._problem,
            settings.eval_episodes,
            seed,
        )
        if ctx._folder and ctx.env_steps:
            self._write_snapshot(ctx._folder / SNAPSHOTS, attempts)
        before, self._last_evaluation = self._last_evaluation, time.perf_counter()
        self._seconds += (epoch := self._last_evaluation - before)
        clock = {
            "timesteps": ctx.env_steps,
            "epoch time (s)": epoch,
            "total time (s)": self._seconds,
        }
        return goal_columns(attempts, self._problem.goal_size) | clock

    _hooks = Hooks(load_problem=lambda it: load_goal_problem(it, it.goal_threshold), score=_score)

    def _write_snapshot(self, folder: Path, attempts: Sequence[Attempt]) -> None:
        env_steps = self._ctx.env_steps
        number = f"-{env_steps:010}" if self._settings.numbered_snapshots else ""
        folder.mkdir(exist_ok=True)
        write_agent(folder / f"policy{number}.pt", self._ctx._plan, env_steps, self.get_state())
        buffer = self._replay.training.as_trajectories(MAX_UNPACKED_BYTES // 2)
        TRAJECTORIES.write(folder / f"buffer{number}.npz", buffer)
        TRAJECTORIES.write(folder / f"evaluation{number}.npz", as_trajectories(attempts))


def _updates_in_a_round(per_step: float, period: int) -> int:
    if updates := math.floor(round(per_step * period, 9)):  # 0.29 * 100 is just below 29
        return updates
    raise ValueError(
        f"{per_step:g} updates per step make none in a round of {period} steps; "
        "raise --updates-per-step or --update-period-steps"
    )
