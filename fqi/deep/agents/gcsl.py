"""Goal-conditioned supervised learning (Ghosh et al., 2021).

Whatever an episode aimed at, it shows how to reach the states that it did reach. For times i < j:

    loss = -log π(a_i | s_i, goal(s_j), h),   h_k = [k ≥ j - i] for k < T, or no h at all

When acting, the goal is the episode's own, and j - i is the number of steps left. After the agent
come its buffer of whole episodes, and its evaluation on goals.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import COUNT, FRACTION, POSITIVE, Interval, switch
from fqi.deep.actions import best_actions, random_actions
from fqi.deep.agent import Context
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.bodies import make_row_body
from fqi.deep.checkpoints import write_agent
from fqi.deep.envs.goals import GoalProblem, split
from fqi.deep.envs.vector import Adapted, Env
from fqi.deep.formats import TRAJECTORIES
from fqi.deep.plan import GOAL_THRESHOLD
from fqi.deep.settings import Settings, unread
from fqi.deep.step import Array, Flags, Step, periods_ended
from fqi.fields import BATCH_SIZES, STEPS, setting
from fqi.mdp.archive import MAX_UNPACKED_BYTES

_RATIOS = Interval(0, 1000, exclude_low=True)


@dataclass(frozen=True, kw_only=True)
class GCSLSettings(Settings):
    env: Any = setting("grid16onehot", "a grid, or a goal environment: gym:ID or my.py:make")
    frame_stack: int = unread("frame_stack")
    frame_skip: int = unread("frame_skip")
    color: bool = unread("color")
    sticky: float = unread("sticky")
    life_loss: bool = unread("life_loss")

    goal_threshold: float = setting(
        GOAL_THRESHOLD, "a success ends nearer than this", POSITIVE.number
    )
    horizon_code: bool = setting(False, "the policy also sees how many steps are left", switch)
    explore_steps: int = setting(10_000, "steps with uniform actions", STEPS.integer)
    explore_epsilon: float = setting(0.0, "the share of random actions after them", FRACTION.number)

    lr: float = setting(5e-4, "Adam's learning rate", POSITIVE.number)
    batch_size: int = setting(256, "relabelled actions in an update", BATCH_SIZES.integer)
    buffer_size: int = setting(10**6, "steps to keep, as whole episodes", COUNT.integer)
    validation_share: float = setting(
        0.2, "the share of episodes that are held out", Interval(0, 0.9).number
    )
    warmup_steps: int = setting(1000, "steps before the first update", STEPS.integer)
    update_period_steps: int | None = setting(
        None, "steps between rounds of updates; by default the horizon", COUNT.integer
    )
    updates_per_step: float = setting(
        1.0, "a round has this many for each of its steps", _RATIOS.number
    )
    numbered_snapshots: bool = setting(False, "keep the snapshot of every evaluation", switch)


SNAPSHOTS = "snapshots"

_SMOOTHING = 0.9  # of the logged losses
_EPISODES_AT_ONCE = 25  # in an evaluation, so that the network sees batches


class GCSL:
    Settings = GCSLSettings
    goal_conditioned = True
    defaults: ClassVar[dict[str, Any]] = {
        "steps": 100_000,
        "arch": "400x300",
        "checkpoint_period_steps": 10_000,
        "eval_period_steps": 2000,
        "eval_episodes": 200,
        "eval_epsilon": 0.0,
    }

    def __init__(self, ctx: Context) -> None:
        settings: GCSLSettings = ctx.settings
        self._ctx, self.settings = ctx, settings
        self._problem = problem = cast(GoalProblem, ctx.plan.problem)
        self._period_steps = settings.update_period_steps or problem.horizon
        self._updates_per_period = _updates_in_a_round(
            settings.updates_per_step, self._period_steps
        )
        (row_size,) = ctx.observation_space.shape or (0,)
        blank = split(np.zeros((1, row_size)), problem.goal_size)
        input_size = self._inputs_for(blank.state, blank.desired, blank.steps_left).shape[1]
        body, width = make_row_body(ctx.plan.arch, problem, input_size)
        self.network = nn.Sequential(body, nn.Linear(width, ctx.num_actions)).to(ctx.device).eval()
        self._optimizer = make_optimizer("adam", self.network.parameters(), settings.lr)
        self._parts: Parts = {"network": self.network, "optimizer": self._optimizer}
        capacity = math.ceil(settings.buffer_size / problem.horizon)
        self._replay = Hindsight(
            capacity, problem.horizon, row_size, settings.validation_share, ctx.rng
        )
        ctx.keep(self._replay)
        self._smoothed: dict[str, float] = {}
        self._updates = 0
        self._seconds = 0.0  # up to the last evaluation
        self._last_evaluation = time.perf_counter()

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        ctx, settings = self._ctx, self.settings
        if not greedy and ctx.env_steps < settings.explore_steps:
            return random_actions(ctx.rng, ctx.num_actions, len(observations), allowed)
        epsilon = 0 if greedy else settings.explore_epsilon
        return self._choose(observations, allowed, epsilon, ctx.rng)

    def learn(self, step: Step) -> None:
        self._replay.add(step)
        env_steps = self._ctx.env_steps
        if env_steps >= self.settings.warmup_steps and self._replay.training:
            periods = periods_ended(step, env_steps, self._period_steps)
            for _ in range(periods * self._updates_per_period):
                self._update()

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

    def _loss(self, episodes: "Episodes") -> Tensor:
        batch = episodes.sample(self.settings.batch_size, self._ctx.rng)
        now = split(batch.observation, self._problem.goal_size)
        later = split(batch.later, self._problem.goal_size)
        logits = self.network(self._inputs_for(now.state, later.achieved, batch.steps))
        action = self._ctx.tensor(batch.action)
        return losses.policy_gradient(logits, action, torch.ones_like(action)).mean()

    def _inputs_for(self, state: Array, goal: Array, steps: Array) -> Tensor:
        parts = [self._problem.describe(state), self._problem.describe(goal)]
        if self.settings.horizon_code:
            parts.append(np.arange(self._problem.horizon) >= steps[:, None])
        return self._ctx.tensor(np.hstack(parts, dtype=np.float32))

    @torch.no_grad()
    def _choose(
        self, observations: Array, allowed: Flags | None, epsilon: float, rng: np.random.Generator
    ) -> Array:
        seen = split(observations, self._problem.goal_size)
        logits = self.network(self._inputs_for(seen.state, seen.desired, seen.steps_left))
        actions = best_actions(logits, allowed)
        if epsilon:
            random = rng.random(len(actions)) < epsilon
            masks = None if allowed is None else allowed[random]
            actions[random] = random_actions(rng, self._ctx.num_actions, random.sum(), masks)
        return actions

    def _smooth(self, name: str, loss: float) -> None:
        self._smoothed[name] = _SMOOTHING * self._smoothed.get(name, loss) + (1 - _SMOOTHING) * loss
        self._ctx.record(name, self._smoothed[name], n=1)

    def own_scores(self, evaluate: bool) -> dict[str, float]:
        if not evaluate:
            return {}
        ctx, settings = self._ctx, self.settings
        seed = ctx.plan.seed("evaluation")
        rng = np.random.default_rng(seed)
        allowed_at = self._problem.allowed_at
        attempts = attempt_goals(
            lambda rows: self._choose(rows, allowed_at(rows), settings.eval_epsilon, rng),
            self._problem,
            settings.eval_episodes,
            seed,
        )
        if ctx.folder and ctx.env_steps:
            self._write_snapshot(ctx.folder / SNAPSHOTS, attempts)

        now = time.perf_counter()
        epoch = now - self._last_evaluation
        self._last_evaluation = now
        self._seconds += epoch
        clock = {
            "timesteps": ctx.env_steps,
            "epoch time (s)": epoch,
            "total time (s)": self._seconds,
        }
        return goal_columns(attempts, self._problem.goal_size) | clock

    def _write_snapshot(self, folder: Path, attempts: Sequence["Attempt"]) -> None:
        env_steps = self._ctx.env_steps
        number = f"-{env_steps:010}" if self.settings.numbered_snapshots else ""
        folder.mkdir(exist_ok=True)
        write_agent(folder / f"policy{number}.pt", self._ctx.plan, env_steps, self.get_state())
        buffer = self._replay.training.as_trajectories(MAX_UNPACKED_BYTES // 2)
        TRAJECTORIES.write(folder / f"buffer{number}.npz", buffer)
        TRAJECTORIES.write(folder / f"evaluation{number}.npz", as_trajectories(attempts))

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


def _updates_in_a_round(per_step: float, period: int) -> int:
    if updates := math.floor(round(per_step * period, 9)):  # 0.29 * 100 is just below 29
        return updates
    raise ValueError(
        f"{per_step:g} updates per step make none in a round of {period} steps; "
        "raise --updates-per-step or --update-period-steps"
    )


class Relabelled(NamedTuple):
    """B actions, each with the observation that it answered, and one that came `steps` later."""

    observation: Array
    action: Array
    later: Array
    steps: Array


class Episodes:
    """The newest `capacity` episodes of up to T steps, each with its T + 1 observations."""

    def __init__(self, capacity: int, horizon: int, width: int) -> None:
        self._capacity, self._horizon, self._width = capacity, horizon, width
        self.nbytes = capacity * (horizon + 1) * (4 * width + 4)
        self._arrays: dict[str, Array] = {}  # made at the first episode, so planning costs nothing
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, observations: Array, actions: Array) -> None:
        arrays = self._arrays or self._allocate()
        slot = self._added % self._capacity
        arrays["observations"][slot, : len(observations)] = observations
        arrays["actions"][slot, : len(actions)] = actions
        arrays["lengths"][slot] = len(actions)
        self._added += 1

    def sample(self, count: int, rng: np.random.Generator) -> Relabelled:
        """An episode, and then any of its pairs of times i < j, with equal probability."""
        episode = rng.integers(len(self), size=count)
        seen, length = self._arrays["observations"], self._arrays["lengths"][episode]
        one, other = rng.integers(length + 1), rng.integers(length)
        other[other >= one] += 1  # so that the two differ
        i, j = np.sort([one, other], axis=0)
        action = self._arrays["actions"][episode, i].astype(np.int64)
        return Relabelled(seen[episode, i], action, seen[episode, j], j - i)

    def as_trajectories(self, most_bytes: int) -> dict[str, Array]:
        """The arrays of a file of trajectories: the newest episodes that fit, oldest first."""
        count = min(len(self), most_bytes * self._capacity // self.nbytes)
        slots = np.arange(self._added - count, self._added) % self._capacity
        arrays = {name: array[slots] for name, array in (self._arrays or self._allocate()).items()}
        steps_left = arrays["lengths"][:, None] - np.arange(self._horizon + 1)
        arrays["observations"] = arrays["observations"][steps_left >= 0]
        return arrays | {"actions": arrays["actions"][steps_left[:, :-1] > 0]}

    def get_state(self) -> dict[str, Any]:
        used = {name: array[: len(self)] for name, array in self._arrays.items()}
        return {"added": self._added, "arrays": used}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._added = state["added"]
        arrays = self._allocate()
        for name, saved in state["arrays"].items():
            arrays[name][: len(saved)] = saved

    def _allocate(self) -> dict[str, Array]:
        capacity, horizon = self._capacity, self._horizon
        self._arrays = {
            "observations": np.zeros((capacity, horizon + 1, self._width), np.float32),
            "actions": np.zeros((capacity, horizon), np.int32),
            "lengths": np.zeros(capacity, np.int32),
        }
        return self._arrays


class Hindsight:
    """Gathers steps into episodes, and sets a `share` of those aside for validation."""

    def __init__(
        self, capacity: int, horizon: int, width: int, share: float, rng: np.random.Generator
    ) -> None:
        self.training = Episodes(capacity, horizon, width)
        self.validation = Episodes(max(1, round(share * capacity)), horizon, width)
        self.nbytes = self.training.nbytes + self.validation.nbytes
        self._share, self._rng = share, rng
        self._under_way: dict[int, tuple[list[Array], list[int]]] = {}  # by environment

    def add(self, step: Step) -> None:
        for env, action in enumerate(step.action):
            seen, actions = self._under_way.setdefault(env, ([step.observation[env]], []))
            seen.append(step.next_observation[env])
            actions.append(action)
            if step.reset[env]:
                episodes = self.validation if self._rng.random() < self._share else self.training
                episodes.add(np.array(seen), np.array(actions))
                del self._under_way[env]

    def get_state(self) -> dict[str, Any]:
        return {"training": self.training.get_state(), "validation": self.validation.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.training.set_state(state["training"])
        self.validation.set_state(state["validation"])


Act = Callable[[Array], Array]


class Attempt(NamedTuple):
    """One episode, as lists with an entry for each step. It has one more observation."""

    observations: list[Array]
    actions: list[int]
    rewards: list[float]
    last_info: dict[str, Any]


def attempt_goals(act: Act, problem: GoalProblem, count: int, seed: int) -> list[Attempt]:
    """Episode i has the seed + i, so every evaluation of a run meets the same goals."""
    with ExitStack() as stack:
        envs = [
            stack.enter_context(closing(Adapted(problem.make_one(False), problem.horizon)))
            for _ in range(min(count, _EPISODES_AT_ONCE))
        ]
        attempts: list[Attempt] = []
        for first in range(0, count, _EPISODES_AT_ONCE):
            attempts += _attempt_once(act, envs[: count - first], seed + first)
        return attempts


def goal_columns(attempts: Sequence[Attempt], goal_size: int) -> dict[str, float]:
    """Each number in the last steps' `info` gets a column too."""
    ends = split(np.array([attempt.observations[-1] for attempt in attempts]), goal_size)
    success = fmean(attempt.rewards[-1] for attempt in attempts)
    diagnostics: dict[str, list[float]] = {}
    for attempt in attempts:
        for name, value in attempt.last_info.items():
            if isinstance(value, Real | np.bool_):
                diagnostics.setdefault(f"Eval info {name}", []).append(float(value))
    return {
        "returns_eval": success,
        "Eval num episodes": len(attempts),
        "Eval avg final dist": fmean(ends.distance()),
        "Eval success ratio": success,
    } | {name: fmean(values) for name, values in diagnostics.items()}


def as_trajectories(attempts: Sequence[Attempt]) -> dict[str, Array]:
    names = "observations", "actions", "rewards"
    arrays = {name: np.concatenate([getattr(each, name) for each in attempts]) for name in names}
    return arrays | {"lengths": np.array([len(attempt.actions) for attempt in attempts])}


def _attempt_once(act: Act, envs: Sequence[Env], seed: int) -> list[Attempt]:
    attempts = [Attempt([env.reset(seed=seed + i)[0]], [], [], {}) for i, env in enumerate(envs)]
    under_way = dict(enumerate(attempts))
    while under_way:
        actions = act(np.array([attempt.observations[-1] for attempt in under_way.values()]))
        for (i, attempt), action in zip(list(under_way.items()), actions, strict=True):
            observation, reward, terminated, truncated, info = envs[i].step(action)
            attempt.observations.append(observation)
            attempt.actions.append(action)
            attempt.rewards.append(float(reward))
            if terminated or truncated:
                under_way.pop(i).last_info.update(info)
    return attempts
