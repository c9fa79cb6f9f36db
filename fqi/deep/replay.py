"""Replay of n-step transitions, uniform or by priority, with each frame stored once.

One ring holds a slot per observation, from all environments in the order that they came. A slot has
the newest frame, a link to the slot before it, and the transition that starts there:

    reward = Σ_{i<k} γ^i r_i,   discount = γ^k, or 0 if the episode terminated,   next = a slot

k is n, or less at the end of an episode. A slot can be drawn once its k steps are known. The last
observation of a truncated episode takes a slot that is never drawn.

With priorities p (Schaul et al., 2016), slot i is drawn with P(i) = p_i^α / Σ p^α, and its weight
is P(i)^-β over the largest such in its batch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fqi import _core
from fqi.checks import COUNT, FRACTION, Interval, plain_array, real_array, switch
from fqi.deep.agent import Context
from fqi.deep.settings import Settings
from fqi.deep.step import Array, Flags, Step
from fqi.fields import BATCH_SIZES, setting

Slots = NDArray[np.int64]


N_STEPS = Interval(1, 1000)

_NO_SLOT = -1  # a link to the array's last row, which is a blank frame that links to itself
_LEAST_PRIORITY = 1e-5
_PRIORITY_BYTES = 32  # of the sum tree for each slot, at most


class Batch(NamedTuple):
    """B transitions. A target is reward + discount V(next_observation).

    Attributes:
        observation: What the agent acted on.
        action: What it did.
        reward: The discounted sum of the next `n_steps` rewards, or of those up to an end.
        discount: γ to the number of those rewards, or 0 if the episode terminated.
        next_observation: What came after them.
        weight: The factor on each sample's loss that undoes the bias of prioritized draws.
        slot: What `Replay.prioritize` knows each transition by.
        allowed: A (B, A) mask of the actions at `observation`, or None if none is ever forbidden.
        next_allowed: The same at `next_observation`.
    """

    observation: Array
    action: Array
    reward: Array
    discount: Array
    next_observation: Array
    weight: Array
    slot: Slots
    allowed: Flags | None = None
    next_allowed: Flags | None = None


class Replay:
    """The newest steps of a run, from which batches of transitions are drawn.

    One that an agent makes in its `__init__` is checked against the memory, and saved for resuming.

    Args:
        ctx: The agent's context.
        buffer_size: How many steps to keep.
        n_steps: How many rewards a transition adds up before it bootstraps.
        priority_alpha: The exponent of the priorities. With None, draws are uniform.

    Attributes:
        steps: How many steps were added. Count a warm-up by this, as a large replay starts
            empty on resuming.
        nbytes: Its size in memory when it is full.

    Example:
        ```python
        self.replay = fqi.deep.Replay(ctx, 100_000, n_steps=3)  # in __init__
        self.replay.add(step)  # in learn
        if len(self.replay) >= 1000:
            batch = self.replay.sample(32)
        ```
    """

    def __init__(
        self,
        ctx: Context,
        buffer_size: int,
        *,
        n_steps: int = 1,
        priority_alpha: float | None = None,
    ) -> None:
        buffer_size = COUNT.integer("buffer_size", buffer_size)
        n_steps = N_STEPS.integer("n_steps", n_steps)
        if priority_alpha is not None:
            priority_alpha = FRACTION.number("priority_alpha", priority_alpha)
        envs, problem = ctx.settings.num_envs, ctx.plan.problem
        self._rng, self._discount = ctx.rng, ctx.discount
        self._stack, self._alpha = problem.stack, priority_alpha

        # A step writes up to two slots per environment, and a stack reaches back over several
        # steps. So slots retire this far ahead of the writing, while their frames are still there.
        self._lead = 2 * envs * (self._stack or 1)
        most = min(buffer_size, 2 * (ctx.settings.steps + envs))
        self._size = max(most, 2 * envs * (n_steps + 1)) + self._lead

        seen, actions = ctx.observation_space, ctx.action_space
        frame = seen.shape or ()
        if self._stack:
            frame = frame[1:]
        self._layout: dict[str, tuple[tuple[int, ...], Any]] = {
            "frame": (frame, seen.dtype),
            "previous": ((), np.int64),
            "action": (actions.shape or (), actions.dtype),
            "reward": ((), np.float64),
            "discount": ((), np.float64),
            "next": ((), np.int64),
            "ready": ((), np.bool_),
        }
        if problem.forbids and isinstance(problem.action_space, spaces.Discrete):
            # What is forbidden is stored, so that a blank row allows everything.
            self._layout["forbidden"] = ((int(problem.action_space.n),), np.bool_)

        self._arrays: dict[str, Array] = {}  # made at the first step, so planning costs nothing
        self._priorities: Priorities | None = None
        self._current = np.full(envs, _NO_SLOT)  # the slot of what each environment shows now
        self._open = np.full((envs, n_steps), _NO_SLOT)  # the slots that still gather rewards
        self._written = self._ready = 0
        self.steps = 0

        slot_bytes = sum(
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self._layout.values()
        )
        if priority_alpha is not None:
            slot_bytes += _PRIORITY_BYTES
        self.nbytes = int(self._size * slot_bytes)
        ctx.keep(self)

    def __len__(self) -> int:
        """How many transitions can be drawn."""
        return self._ready

    def add(self, step: Step) -> None:
        """Store a step.

        Args:
            step: What `learn` was given. Every step of the run must be added, in order.
        """
        arrays = self._arrays or self._allocate()
        current = self._current

        # Open a transition at each environment's observation.
        fresh = current == _NO_SLOT
        if fresh.any():
            current[fresh] = self._write(step.observation, step.allowed, fresh)
        arrays["action"][current] = step.action
        arrays["reward"][current] = 0
        arrays["discount"][current] = 1
        self._open[:, 1:] = self._open[:, :-1].copy()
        self._open[:, 0] = current

        # Extend every open transition by this step.
        goes_on = ~(step.terminated & step.reset)
        current[goes_on] = self._write(step.next_observation, step.next_allowed, goes_on)
        env, age = np.nonzero(self._open != _NO_SLOT)
        slots = self._open[env, age]
        arrays["reward"][slots] += arrays["discount"][slots] * step.reward[env]
        arrays["discount"][slots] *= (self._discount * ~step.terminated)[env]
        arrays["next"][slots] = current[env]

        # Close those that have their n rewards, or whose episode has ended.
        closing = (step.terminated | step.truncated)[env] | (age == self._open.shape[1] - 1)
        self._admit(slots[closing])
        self._open[env[closing], age[closing]] = _NO_SLOT
        current[step.reset] = _NO_SLOT
        self.steps += len(current)

    def sample(
        self, batch_size: int, *, priority_beta: float = 1.0, newest: int | None = None
    ) -> Batch:
        """Draw transitions, with replacement.

        Args:
            batch_size: How many to draw.
            priority_beta: The exponent of the weights of prioritized draws.
            newest: Draw only from so many of the newest transitions.

        Returns:
            Arrays with a row for each transition.
        """
        count = BATCH_SIZES.integer("batch_size", batch_size)
        beta = FRACTION.number("priority_beta", priority_beta)
        if not self._ready:
            raise ValueError("the replay holds no transition yet")
        window = None if newest is None else self._window(COUNT.integer("newest", newest))
        arrays, slots = self._arrays, self._draw(count, window)
        weight = self._priorities.weights(slots, beta) if self._priorities else np.ones(count)
        return Batch(
            observation=self._observations(slots),
            action=arrays["action"][slots],
            reward=arrays["reward"][slots],
            discount=arrays["discount"][slots],
            next_observation=self._observations(arrays["next"][slots]),
            weight=weight,
            slot=slots,
            allowed=self._allowed(slots),
            next_allowed=self._allowed(arrays["next"][slots]),
        )

    def prioritize(self, slots: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of a batch, before the next step is added.

        Args:
            slots: The batch's `slot`.
            priorities: A positive number for each, such as the size of its error.
        """
        if not self._priorities:
            raise ValueError("only a replay with a priority_alpha, and steps in it, has priorities")
        self._priorities.update(slots, priorities)

    def get_state(self) -> dict[str, Any]:
        """Give the contents. The runner saves them, so an agent's own state needs none of it.

        Returns:
            Views of the stored arrays, and counters.
        """
        used = min(self._written, self._size)
        state: dict[str, Any] = {"written": self._written, "steps": self.steps, "open": self._open}
        state["arrays"] = {name: array[:used] for name, array in self._arrays.items()}
        if self._priorities:
            state |= {"masses": self._priorities.masses, "highest": self._priorities.highest}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take up saved contents. The episodes that were under way count as truncated.

        Args:
            state: What `get_state` gave.
        """
        arrays = self._allocate()
        for name, saved in state["arrays"].items():
            arrays[name][: len(saved)] = saved
        self._written, self.steps = state["written"], state["steps"]
        self._ready = int(arrays["ready"].sum())
        if self._priorities and "masses" in state:
            self._priorities.set_masses(np.arange(self._size), state["masses"])
            self._priorities.highest = state["highest"]
        self._admit(state["open"][state["open"] != _NO_SLOT])

    def _allocate(self) -> dict[str, Array]:
        for name, (shape, kind) in self._layout.items():
            self._arrays[name] = np.zeros((self._size + 1, *shape), kind)
        self._arrays["previous"][_NO_SLOT] = _NO_SLOT
        if self._alpha is not None:
            self._priorities = Priorities(self._size, self._alpha)
        return self._arrays

    def _write(self, observations: Array, allowed: Flags | None, envs: Array) -> Slots:
        """Give these environments' observations a slot each, linked to their current ones."""
        arrays, links = self._arrays, self._current[envs]
        slots: Slots = np.arange(self._written, self._written + len(links)) % self._size
        self._written += len(slots)
        retired = (slots + self._lead) % self._size
        self._ready -= int(np.count_nonzero(arrays["ready"][retired]))
        arrays["ready"][retired] = False
        if self._priorities:
            self._priorities.clear(retired)
        arrays["frame"][slots] = observations[envs, -1] if self._stack else observations[envs]
        arrays["previous"][slots] = links
        if allowed is not None:
            arrays["forbidden"][slots] = ~allowed[envs]
        return slots

    def _admit(self, slots: Slots) -> None:
        self._arrays["ready"][slots] = True
        self._ready += len(slots)
        if self._priorities:
            self._priorities.admit(slots)

    def _window(self, missing: int) -> range | None:
        """The fewest newest slots, modulo the size, with so many transitions; None for all."""
        if missing >= self._ready:
            return None
        first = self._written
        while missing:
            stop = (first - 1) % self._size + 1
            ready = self._arrays["ready"][max(0, stop - missing) : stop]
            first -= len(ready)
            missing -= int(np.count_nonzero(ready))
        return range(first, self._written)

    def _draw(self, count: int, window: range | None) -> Slots:
        if self._priorities and window:
            return self._priorities.draw_within(window, count, self._rng)
        if self._priorities:
            return self._priorities.draw(count, self._rng)
        window = window or range(min(self._written, self._size))
        slots = np.empty(0, np.int64)
        while len(slots) < count:
            tried = self._rng.integers(window.start, window.stop, 2 * count) % self._size
            slots = np.concatenate([slots, tried[self._arrays["ready"][tried]]])
        return slots[:count]

    def _allowed(self, slots: Slots) -> Flags | None:
        return ~self._arrays["forbidden"][slots] if "forbidden" in self._arrays else None

    def _observations(self, slots: Slots) -> Array:
        """Before an episode's first frame, a stack is blank, as ale-py's is."""
        if not self._stack:
            return self._arrays["frame"][slots]
        history = [slots]
        for _ in range(self._stack - 1):
            history.append(self._arrays["previous"][history[-1]])
        return self._arrays["frame"][np.stack(history[::-1], axis=1)]


class Priorities:
    """A priority for each of `size` slots, in a sum tree. A slot without one is never drawn."""

    def __init__(self, size: int, alpha: float) -> None:
        self._size, self._alpha = size, alpha
        self._first_leaf = 1 << (size - 1).bit_length()
        self._tree = np.zeros(2 * self._first_leaf)
        self.highest = 1.0

    @property
    def masses(self) -> NDArray[np.float64]:
        """p^α of each slot."""
        return self._tree[self._first_leaf :][: self._size]

    def update(self, slots: ArrayLike, priorities: ArrayLike) -> None:
        """Set priorities. One that is not finite raises a FloatingPointError."""
        slots, priorities = plain_array("slots", slots), real_array("priorities", priorities)
        if slots.size and slots.dtype.kind not in "iu":
            raise ValueError(f"slots must be integers, as in a batch, not {slots.dtype}")
        if not np.isfinite(priorities).all():
            raise FloatingPointError("a priority is not finite")
        if not (priorities > 0).all():
            raise ValueError(f"priorities must be above 0, not {priorities.min()}")
        self.set_masses(slots, priorities**self._alpha)
        self.highest = float(priorities.max(initial=self.highest))

    def admit(self, slots: Slots) -> None:
        """Give new items the highest priority so far."""
        self.set_masses(slots, np.full(len(slots), self.highest**self._alpha))

    def clear(self, slots: Slots) -> None:
        self.set_masses(slots, np.zeros(len(slots)))

    def set_masses(self, slots: ArrayLike, masses: ArrayLike) -> None:
        slots, masses = np.array(slots, np.int64), np.array(masses, np.float64)
        if slots.ndim != 1 or slots.shape != masses.shape:
            raise ValueError(f"slots have shape {slots.shape}, but priorities {masses.shape}")
        if slots.size and not 0 <= slots.min() <= slots.max() < self._size:
            raise ValueError(f"slots must be from 0 to {self._size - 1}")
        _core.sumtree.assign(self._tree, slots, masses)

    def draw(self, count: int, rng: np.random.Generator) -> Slots:
        """One draw from each of `count` equal parts of the whole mass."""
        return self._find(_spread(self._tree[1], count, rng))

    def draw_within(self, window: range, count: int, rng: np.random.Generator) -> Slots:
        """The same among these slots, modulo the size. The first of them must have a priority."""
        first, stop = window.start % self._size, window.stop % self._size
        whole, before = self._tree[1], self._mass_before(first)
        mass = self._mass_before(stop) - before
        if stop <= first:  # the window wraps around the ring
            mass += whole
        slots = self._find((before + _spread(mass, count, rng)) % whole)
        slots[(slots - first) % self._size >= len(window)] = first  # rounded over an edge
        return slots

    def weights(self, slots: Slots, beta: float) -> NDArray[np.float64]:
        masses = self.masses[slots]
        return np.asarray((masses.min() / masses) ** beta)

    def _find(self, masses: NDArray[np.float64]) -> Slots:
        slots = np.empty(len(masses), np.int64)
        _core.sumtree.find(self._tree, masses, slots)
        return slots

    def _mass_before(self, slot: int) -> float:
        """On the way from a leaf to the root, each right child has a sibling that comes before."""
        leaf = self._first_leaf + slot
        path = leaf >> np.arange(leaf.bit_length() - 1)
        return float(self._tree[path[path % 2 == 1] - 1].sum())


def _spread(mass: float, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    return (np.arange(count) + rng.random(count)) * (mass / count)


PRIORITIZED = "--prioritized", lambda settings: settings.prioritized


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(Settings):
    """The switch of DQN and SAC that makes their replay prioritized."""

    prioritized: bool = setting(False, "replay by priority", switch)
    priority_alpha: float = setting(
        0.6, "the exponent of priorities", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta: float = setting(
        0.4, "the first exponent of the weights", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta_steps: int | None = setting(
        None, "steps in which that rises to 1; by default all", COUNT.integer, only_with=PRIORITIZED
    )


def make_replay(ctx: Context) -> Replay:
    """The replay of an agent that has these settings."""
    settings = ctx.settings
    alpha = settings.priority_alpha if settings.prioritized else None
    return Replay(ctx, settings.buffer_size, n_steps=settings.n_steps, priority_alpha=alpha)


def draw_batch(replay: Replay, ctx: Context, newest: int | None = None) -> Batch:
    """Its next batch. β rises to 1 over the run."""
    settings = ctx.settings
    progress = ctx.env_steps / (settings.priority_beta_steps or settings.steps)
    beta = ramp(settings.priority_beta, 1, progress)
    return replay.sample(settings.batch_size, priority_beta=beta, newest=newest)


def prioritize(replay: Replay, batch: Batch, errors: Tensor) -> None:
    replay.prioritize(batch.slot, np.abs(errors.numpy(force=True)) + _LEAST_PRIORITY)


def ramp(start: float, end: float, progress: float) -> float:
    """A straight line while `progress` goes from 0 to 1, and `end` after that."""
    return start + (end - start) * min(1, progress)
