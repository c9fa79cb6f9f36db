"""DQN's settings. The defaults are those for images.

The range of C51's atoms, which must hold the returns: a target beyond it would be clipped.

On an MDP it is known from the rewards and the discount. Elsewhere it grows with the returns seen.

What a Q-network says of each action: a value, a categorical distribution, or quantiles.

N is the number of outputs per action. In `target`, `following` is the target network's output at
the next state and action, (B, N), and the reward and the discount are (B, 1).

Deep Q-learning (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018).

    y = Σ_{i<k} γ^i r_i + γ^k Q_target(s', a*),   a* = argmax_a Q_target(s', a), or of Q if double
    loss = mean(w head.loss(Q(s, a), y))

Unlike in the papers, the two dueling streams share the last hidden layer, and the target network
has no noise.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.actions import among, random_actions
from fqi.deep.agent import Context
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.bodies import Linear
from fqi.deep.replay import (
    N_STEPS,
    PRIORITIZED,
    Batch,
    PrioritySettings,
    draw_batch,
    make_replay,
    prioritize,
    ramp,
)
from fqi.deep.settings import NUMBER, as_input
from fqi.deep.step import Array, Flags, Step
from fqi.fields import BATCH_SIZES, STEPS, one_of, setting
from fqi.learning.networks import NoisyLinear
from fqi.mdp import MDP
from fqi.mdp.transitions import END
from fqi.registry import Entry, Part, Registry

_LOSSES = Registry(
    "loss", "fqi.losses", {name: Entry(f"fqi.losses:{name}", name) for name in ("mse", "huber")}
)

_NOISY = "--noisy", lambda settings: settings.noisy
_SCALAR = "--head scalar", lambda settings: settings.head == "scalar"
_DISTRIBUTION = "--head c51 or quantile", lambda settings: settings.head != "scalar"
_C51 = "--head c51", lambda settings: settings.head == "c51"


@dataclass(frozen=True, kw_only=True)
class DQNSettings(PrioritySettings):
    double: bool = setting(False, "the online network picks the next action", switch)
    dueling: bool = setting(False, "Q = V + A - mean A", switch)
    noisy: bool = setting(False, "dense layers with learned noise", switch)
    noisy_sigma: float = setting(
        0.1, "σ₀: the noise starts at σ₀ / √inputs", POSITIVE.number, only_with=_NOISY
    )
    n_steps: int = setting(1, "rewards before the bootstrap", N_STEPS.integer)
    head: str = setting("scalar", "scalar, c51 or quantile", one_of("scalar", "c51", "quantile"))
    loss: Any = as_input(
        _LOSSES.resolve, setting("mse", "mse, huber or my.py:f", only_with=_SCALAR)
    )
    atoms: int = setting(
        51, "atoms or quantiles", Interval(2, 1000).integer, only_with=_DISTRIBUTION
    )
    v_min: float | None = setting(
        None, "the lowest atom; by default below all returns", NUMBER.number, only_with=_C51
    )
    v_max: float | None = setting(None, "the highest atom", NUMBER.number, only_with=_C51)

    priority: str | None = setting(
        None,
        "error for |Q - y|, or loss; by default error for a scalar head, and loss for the others",
        one_of("loss", "error"),
        only_with=PRIORITIZED,
    )

    lr: float = setting(1e-4, "Adam's learning rate", POSITIVE.number)
    optimizer_eps: float = setting(1.5e-4, "added to Adam's denominator", POSITIVE.number)
    max_grad_norm: float = setting(10.0, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    batch_size: int = setting(32, "transitions in an update", BATCH_SIZES.integer)
    buffer_size: int = setting(100_000, "the newest steps to keep", COUNT.integer)
    warmup_steps: int = setting(10_000, "steps before the first update", STEPS.integer)
    update_period_steps: int = setting(4, "steps per update", COUNT.integer)
    target_period_updates: int = setting(1000, "updates per copy to the target", COUNT.integer)
    epsilon_start: float | None = setting(
        None, "the first share of random actions; on images 1, or 0 with --noisy", FRACTION.number
    )
    epsilon_end: float | None = setting(
        None, "the last such share; on images 0.02, or 0 with --noisy", FRACTION.number
    )
    epsilon_steps: int = setting(100_000, "steps from the one to the other", COUNT.integer)


_ATARI_RANGE = -10.0, 10.0  # for clipped rewards
_MARGIN = 0.1  # of the range's width, at each end
_LEAST_RANGE = -1e-20, 1e-20  # until a reward is seen, as that may be of any size
_LONGEST_EPISODE = 1000  # steps, after which an episode counts as cut off


class Support:
    """Evenly spaced `atoms`, which `observe` moves in place. An end that a setting gives stays."""

    def __init__(self, ctx: Context) -> None:
        settings = ctx.settings
        self._v_min, self._v_max, self._discount = settings.v_min, settings.v_max, ctx.discount
        self._rewards: list[list[float]] = [[] for _ in range(settings.num_envs)]
        self._grows = False
        if ctx.plan.problem.stack:
            low, high = _ATARI_RANGE
        elif ctx.mdp:
            low, high = _with_margins(*possible_returns(ctx.mdp))
        else:
            self._grows = None in (self._v_min, self._v_max)
            given = [end for end in (self._v_min, self._v_max) if end is not None]
            low, high = _with_margins(min([0, *given]), max([0, *given]))
        self.atoms = self._spread(low, high, settings.atoms).to(ctx.device)

    def observe(self, step: Step) -> None:
        if not self._grows:
            return
        for env, rewards in enumerate(self._rewards):
            rewards.append(float(step.reward[env]))
            if step.terminated[env] or step.truncated[env] or len(rewards) == _LONGEST_EPISODE:
                self._hold(*seen_returns(rewards, self._discount, cut=not step.terminated[env]))
                rewards.clear()

    def _hold(self, least: float, most: float) -> None:
        """Moving the ends moves every Q in one increasing way, so the policy stays as it is."""
        low, high = self.atoms[[0, -1]].tolist()
        if low <= least and most <= high:
            return
        lower, higher = _with_margins(min(least, low), max(most, high))
        if least < low:
            low = lower
        if most > high:
            high = higher
        self.atoms.copy_(self._spread(low, high, len(self.atoms)))

    def _spread(self, low: float, high: float, count: int) -> Tensor:
        low = low if self._v_min is None else self._v_min
        high = high if self._v_max is None else self._v_max
        if low >= high:
            raise ValueError(f"v_min ({low:g}) must be below v_max ({high:g})")
        return torch.linspace(low, high, count)


def possible_returns(mdp: MDP) -> tuple[float, float]:
    """Bounds on 0, and on the return of any action with an optimal policy after it.

    Atoms that spanned a large penalty at every step would be too coarse. So where even the best
    future cannot make up for an action's reward, that action counts only once.
    """
    listed = mdp._listed()
    possible = listed["prob"] > 0
    state, action = listed["state"][possible], listed["action"][possible]
    ends, paid = listed["next_state"][possible] == END, listed["reward"]
    reward = paid[state, action] if paid.ndim == 2 else paid[possible]

    def span(taken: Flags) -> tuple[float, float]:
        """Of a policy that makes only these transitions. One that ends the episode comes once."""
        last, repeated = reward[taken & ends], reward[taken & ~ends]
        if mdp.discount == 1:
            return (
                last.min(initial=0) + mdp.horizon * repeated.min(initial=0),
                last.max(initial=0) + mdp.horizon * repeated.max(initial=0),
            )
        returns = np.concatenate([last, repeated / (1 - mdp.discount)])
        return returns.min(initial=0), returns.max(initial=0)

    allowed = mdp.allowed[state, action]
    _, high = span(allowed)
    assured, _ = span(action == mdp.rewards.argmax(axis=1)[state])
    may_be_optimal = mdp.rewards[state, action] + mdp.discount * high >= assured
    low, _ = span(may_be_optimal)
    after_any_action = reward + mdp.discount * low * ~ends
    return after_any_action[allowed].min(initial=low), high


def seen_returns(rewards: list[float], discount: float, *, cut: bool) -> tuple[float, float]:
    """The least and the most of an episode's returns, from each of its steps on.

    The value goes on past a cut, so there the rewards from that step on are taken to repeat.
    """
    total, remaining, returns = 0.0, 1.0, []
    for reward in reversed(rewards):
        total = reward + discount * total
        remaining *= discount
        returns.append(total / (1 - remaining) if cut and discount < 1 else total)
    return min(returns), max(returns)


def _with_margins(low: float, high: float) -> tuple[float, float]:
    if low == high:
        return _LEAST_RANGE
    margin = _MARGIN * (high - low)
    return low - margin, high + margin


class Head(Protocol):
    size: int

    def q(self, outputs: Tensor) -> Tensor:
        """The mean return: (..., N) to (...)."""

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor: ...

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """(B,), from two of (B, N)."""


class Scalar:
    """Q itself, with y = r + γ Q'."""

    size = 1

    def __init__(self, loss: Part) -> None:
        self._loss = copy.deepcopy(loss.build())  # an instance may serve other runs too
        try:
            prediction = torch.zeros(2, requires_grad=True)
            losses.checked_per_sample(self._loss(prediction, torch.zeros(2)), prediction)
        except Exception as error:
            raise loss.failure(error) from error

    def q(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * following

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self._loss(outputs[:, 0], target[:, 0])  # type: ignore[no-any-return]


class Categorical:
    """C51 (Bellemare et al., 2017): logits over atoms z, and the target r + γ z."""

    def __init__(self, support: Support) -> None:
        self.support, self.atoms, self.size = support, support.atoms, len(support.atoms)

    def q(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.atoms

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        moved = reward + discount * self.atoms
        return losses.categorical_projection(following.softmax(-1), moved, atoms=self.atoms)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(outputs, target)


class Quantiles:
    """QR-DQN (Dabney et al., 2018): equally likely values θ, and the targets r + γ θ'."""

    def __init__(self, size: int) -> None:
        self.size = size

    def q(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * following

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return losses.quantile_huber(outputs, target)


_SMALL_DEFAULTS = {
    "arch": "128x128",
    "lr": 1e-3,
    "batch_size": 64,
    "warmup_steps": 1000,
    "target_period_updates": 25,
    "noisy_sigma": 0.5,
    "epsilon_start": 1.0,  # also with noise, which is too weak in a small network
    "epsilon_end": 0.05,
    "epsilon_steps": 20_000,
}


class QNetwork(nn.Module):
    """From observations to (B, A, N) outputs."""

    def __init__(self, ctx: Context, outputs: int) -> None:
        super().__init__()
        linear: Linear = nn.Linear
        if ctx.settings.noisy:
            linear = partial(NoisyLinear, sigma=ctx.settings.noisy_sigma)
        self._dueling, self._outputs = ctx.settings.dueling, outputs
        self.body, width = ctx.body(linear)
        self.last = linear(width, (ctx.num_actions + self._dueling) * outputs)
        self._mode = True, True

    def set_mode(self, *, fitting: bool, noise: bool) -> None:
        """Exploring needs the noise, but not what a user's layers do in training, as dropout."""
        if self._mode != (fitting, noise):
            self._mode = fitting, noise
            for module in self.train(fitting).modules():
                if isinstance(module, NoisyLinear):
                    module.train(noise)

    def forward(self, observations: Tensor) -> Tensor:
        outputs: Tensor = self.last(self.body(observations)).unflatten(1, (-1, self._outputs))
        if not self._dueling:
            return outputs
        value, advantage = outputs[:, :1], outputs[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)


class DQN:
    Settings = DQNSettings
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 4}
    # These rewards are not clipped, and a clipped gradient would undercount a rare, large one.
    small_defaults: ClassVar[dict[str, Any]] = _SMALL_DEFAULTS | {"max_grad_norm": 0.0}

    def __init__(self, ctx: Context) -> None:
        self._ctx, settings = ctx, ctx.settings
        self.settings: DQNSettings = settings
        self.head = _make_head(ctx)
        self.network = QNetwork(ctx, self.head.size).to(ctx.device)
        self._target = copy.deepcopy(self.network).eval().requires_grad_(False)
        self._optimizer = make_optimizer(
            "adam", self.network.parameters(), settings.lr, eps=settings.optimizer_eps
        )
        self._parts: Parts = {
            "network": self.network,
            "target": self._target,
            "optimizer": self._optimizer,
        }
        self._replay = make_replay(ctx)
        self._updates = 0
        self._priority = settings.priority or ("error" if settings.head == "scalar" else "loss")
        start, end = (0, 0) if settings.noisy else (1, 0.02)
        self._first_epsilon = start if settings.epsilon_start is None else settings.epsilon_start
        self._last_epsilon = end if settings.epsilon_end is None else settings.epsilon_end

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        if greedy:
            return among(self.q_values(observations), allowed).argmax(axis=1)  # type: ignore[no-any-return]
        ctx, settings, count = self._ctx, self.settings, len(observations)
        epsilon = ramp(
            self._first_epsilon, self._last_epsilon, ctx.env_steps / settings.epsilon_steps
        )
        ctx.record("epsilon", epsilon, n=1)
        actions = random_actions(ctx.rng, ctx.num_actions, count, allowed)
        if (exploit := ctx.rng.random(count) >= epsilon).any():
            q = self._q(observations[exploit], noise=True)
            actions[exploit] = among(q, None if allowed is None else allowed[exploit]).argmax(1)
        return actions

    def q_values(self, observations: Array) -> Array:
        """Without noise, (B, A)."""
        return self._q(observations, noise=False)

    def learn(self, step: Step) -> None:
        self._replay.add(step)
        if isinstance(self.head, Categorical):
            self.head.support.observe(step)
        if self._replay.steps < self.settings.warmup_steps or not len(self._replay):
            return
        now, period = self._ctx.env_steps, self.settings.update_period_steps
        for _ in range((now - len(step.action)) // period, now // period):
            self._update()

    def get_state(self) -> dict[str, Any]:
        state = states_of(self._parts) | {"updates": self._updates}
        return state | ({"atoms": self.head.atoms} if isinstance(self.head, Categorical) else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)
        self._updates = state["updates"]
        if isinstance(self.head, Categorical):  # their range may have grown
            self.head.atoms.copy_(state["atoms"])

    def compare(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs at (s, a), their target, and the target network's at (s', a*): all (B, N)."""
        observation, action, reward, discount, next_observation = map(self._ctx.tensor, batch[:5])
        rows = torch.arange(len(action), device=action.device)
        with torch.no_grad():
            following = self._target(next_observation)
            chooser = self.network(next_observation) if self.settings.double else following
            following = following[rows, among(self.head.q(chooser), batch.next_allowed).argmax(1)]
            target = self.head.target(following, reward[:, None], discount[:, None])
        return self.network(observation)[rows, action], target, following

    def _update(self) -> None:
        ctx, settings = self._ctx, self.settings
        batch = draw_batch(self._replay, ctx)
        self.network.set_mode(fitting=True, noise=True)
        outputs, target, following = self.compare(batch)
        per_sample = self.head.loss(outputs, target)
        loss = (ctx.tensor(batch.weight) * per_sample).mean()
        descend(self._optimizer, loss, max_grad_norm=settings.max_grad_norm)

        q = self.head.q(outputs.detach())
        if settings.prioritized:
            priority = per_sample.detach()
            if self._priority == "error":
                reward, discount = ctx.tensor(batch.reward), ctx.tensor(batch.discount)
                priority = q - reward - discount * self.head.q(following)
            prioritize(self._replay, batch, priority)
        self._updates += 1
        if self._updates % settings.target_period_updates == 0:
            self._target.load_state_dict(self.network.state_dict())
        ctx.record("loss_total", loss)
        ctx.record("values", q.mean())
        ctx.record("updates", self._updates, n=1)

    @torch.no_grad()
    def _q(self, observations: Array, *, noise: bool) -> Array:
        self.network.set_mode(fitting=False, noise=noise)
        return self.head.q(self.network(self._ctx.tensor(observations))).numpy(force=True)


class C51(DQN):
    defaults: ClassVar[dict[str, Any]] = DQN.defaults | {"head": "c51", "optimizer_eps": 0.01 / 32}
    small_defaults: ClassVar[dict[str, Any]] = _SMALL_DEFAULTS


class QRDQN(DQN):
    defaults: ClassVar[dict[str, Any]] = C51.defaults | {"head": "quantile", "lr": 5e-5}
    small_defaults: ClassVar[dict[str, Any]] = _SMALL_DEFAULTS


class Rainbow(DQN):
    defaults: ClassVar[dict[str, Any]] = C51.defaults | {
        **dict.fromkeys(("double", "dueling", "noisy", "prioritized"), True),
        "n_steps": 3,
        "optimizer_eps": 0.005 / 32,
    }
    small_defaults: ClassVar[dict[str, Any]] = _SMALL_DEFAULTS


def _make_head(ctx: Context) -> Head:
    settings = ctx.settings
    if settings.head == "scalar":
        return Scalar(ctx.plan.inputs["loss"])
    if settings.head == "quantile":
        return Quantiles(settings.atoms)
    return Categorical(Support(ctx))
