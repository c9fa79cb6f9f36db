"""Drawing in proportion to priorities (Schaul et al., 2016), on the compiled sum tree.

P(i) = p_i^α / Σ p^α, and a draw's weight is P(i)^-β over the largest such in its batch.

Replay of n-step transitions, with each frame stored once.

One ring holds a slot per observation, from all environments in the order that they came. A slot has
the newest frame, a link to the slot before it, and the transition that starts there:

    reward = Σ_{i<k} γ^i r_i,   discount = γ^k, or 0 if the episode terminated,   next = a slot

k is n, or less at the end of an episode. A slot can be drawn once its k steps are known. The last
observation of a truncated episode takes a slot that is never drawn.

The replay of DQN and SAC, which a switch makes prioritized (Schaul et al., 2016).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fqi import _core
from fqi.checks import COUNT, FRACTION, Interval, plain_array, real_array, switch
from fqi.deep.agent import Context
from fqi.deep.settings import Settings
from fqi.deep.step import Array, Flags, Step
from fqi.fields import BATCH_SIZES, setting

Slots = NDArray[np.int64]


class Priorities:
    """A priority for each of `size` slots. A slot without one is never drawn."""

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
        first, stop, whole = window.start % self._size, window.stop % self._size, self._tree[1]
        before = self._mass_before(first)
        mass = self._mass_before(stop) - before + whole * (stop <= first)
        slots = self._find((before + _spread(mass, count, rng)) % whole)
        slots[(slots - first) % self._size >= len(window)] = first  # rounded over an edge
        return slots

    def weights(self, slots: Slots, beta: float) -> NDArray[np.float64]:
        masses = self.masses[slots]
        return (masses.min() / masses) ** beta  # type: ignore[no-any-return]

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


N_STEPS = Interval(1, 1000)

_NO_SLOT = -1  # a link to the array's last row, which is a blank frame that links to itself


class Batch(NamedTuple):
    """B transitions. A target is reward + discount V(next_observation)."""

    observation: Array
    action: Array
    reward: Array
    discount: Array
    next_observation: Array
    weight: Array  # undoes the bias of prioritized draws
    slot: Slots
    allowed: Flags | None = None  # (B, A), where actions can be forbidden
    next_allowed: Flags | None = None


class Replay:
    """The newest `buffer_size` steps. With a `priority_alpha`, they are drawn by priority."""

    def __init__(
        self,
        ctx: Context,
        buffer_size: int,
        *,
        n_steps: int = 1,
        priority_alpha: float | None = None,
    ) -> None:
        envs, n_steps = ctx.settings.num_envs, N_STEPS.integer("n_steps", n_steps)
        self._rng, self._discount, self._stack = ctx.rng, ctx.discount, ctx.plan.problem.stack
        self._alpha = (
            None if priority_alpha is None else FRACTION.number("priority_alpha", priority_alpha)
        )
        # A step writes up to two slots per environment, and a stack reaches back over several
        # steps. So slots retire this far ahead of the writing, while their frames are still there.
        self._lead = 2 * envs * (self._stack or 1)
        most = min(COUNT.integer("buffer_size", buffer_size), 2 * (ctx.settings.steps + envs))
        self._size = max(most, 2 * envs * (n_steps + 1)) + self._lead
        seen, actions = ctx.observation_space, ctx.action_space
        frame = (seen.shape or ())[1 if self._stack else 0 :]
        self._layout: dict[str, tuple[tuple[int, ...], Any]] = {
            "frame": (frame, seen.dtype),
            "previous": ((), np.int64),
            "action": (actions.shape or (), actions.dtype),
            "reward": ((), np.float64),
            "discount": ((), np.float64),
            "next": ((), np.int64),
            "ready": ((), np.bool_),
        }
        if ctx.plan.problem.forbids:  # so that a blank row allows everything
            self._layout["forbidden"] = ((int(ctx.plan.problem.action_space.n),), np.bool_)  # type: ignore[attr-defined]
        self._arrays: dict[str, Array] = {}  # made at the first step, so planning costs nothing
        self._priorities: Priorities | None = None
        self._current = np.full(envs, _NO_SLOT)  # the slot of what each environment shows now
        self._open = np.full((envs, n_steps), _NO_SLOT)  # the slots that still gather rewards
        self._written = self._ready = 0
        self.steps = 0  # added so far
        slot = sum(math.prod(s) * np.dtype(kind).itemsize for s, kind in self._layout.values())
        self.nbytes = int(self._size * (slot + 32 * (self._alpha is not None)))
        ctx.keep(self)

    def __len__(self) -> int:
        """How many transitions can be drawn."""
        return self._ready

    def add(self, step: Step) -> None:
        """Store a step. Every step of the run must be added, in order."""
        arrays, current = self._arrays or self._allocate(), self._current
        if (fresh := current == _NO_SLOT).any():
            current[fresh] = self._write(step.observation, step.allowed, fresh)
        arrays["action"][current] = step.action
        arrays["reward"][current], arrays["discount"][current] = 0, 1
        self._open[:, 1:], self._open[:, 0] = self._open[:, :-1].copy(), current

        goes_on = ~(step.terminated & step.reset)
        current[goes_on] = self._write(step.next_observation, step.next_allowed, goes_on)
        env, age = np.nonzero(self._open != _NO_SLOT)
        slots = self._open[env, age]
        arrays["reward"][slots] += arrays["discount"][slots] * step.reward[env]
        arrays["discount"][slots] *= (self._discount * ~step.terminated)[env]
        arrays["next"][slots] = current[env]

        closing = (step.terminated | step.truncated)[env] | (age == self._open.shape[1] - 1)
        self._admit(slots[closing])
        self._open[env[closing], age[closing]] = _NO_SLOT
        current[step.reset] = _NO_SLOT
        self.steps += len(current)

    def sample(
        self, batch_size: int, *, priority_beta: float = 1.0, newest: int | None = None
    ) -> Batch:
        """Draw with replacement, from all transitions or from so many of the `newest`.

        `priority_beta` is the exponent of the weights of prioritized draws.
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
        """Set the priorities of a batch's slots, before the next step is added."""
        if not self._priorities:
            raise ValueError("only a replay with a priority_alpha, and steps in it, has priorities")
        self._priorities.update(slots, priorities)

    def get_state(self) -> dict[str, Any]:
        used = min(self._written, self._size)
        state: dict[str, Any] = {"written": self._written, "steps": self.steps, "open": self._open}
        state["arrays"] = {name: array[:used] for name, array in self._arrays.items()}
        if self._priorities:
            state |= {"masses": self._priorities.masses, "highest": self._priorities.highest}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """The episodes that were under way count as truncated."""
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
            first, missing = first - len(ready), missing - int(np.count_nonzero(ready))
        return range(first, self._written)

    def _draw(self, count: int, window: range | None) -> Slots:
        if self._priorities and window:
            return self._priorities.draw_within(window, count, self._rng)
        if self._priorities:
            return self._priorities.draw(count, self._rng)
        window, slots = window or range(min(self._written, self._size)), np.empty(0, np.int64)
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


PRIORITIZED = "--prioritized", lambda settings: settings.prioritized

_LEAST_PRIORITY = 1e-5


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(Settings):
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
    settings = ctx.settings
    alpha = settings.priority_alpha if settings.prioritized else None
    return Replay(ctx, settings.buffer_size, n_steps=settings.n_steps, priority_alpha=alpha)


def draw_batch(replay: Replay, ctx: Context, newest: int | None = None) -> Batch:
    settings = ctx.settings
    progress = ctx.env_steps / (settings.priority_beta_steps or settings.steps)
    beta = ramp(settings.priority_beta, 1, progress)
    return replay.sample(settings.batch_size, priority_beta=beta, newest=newest)


def prioritize(replay: Replay, batch: Batch, errors: Tensor) -> None:
    replay.prioritize(batch.slot, np.abs(errors.numpy(force=True)) + _LEAST_PRIORITY)


def ramp(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(1, progress)
