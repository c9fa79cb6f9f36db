"""Deep Q-learning (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018).

    y = Σ_{i<k} γ^i r_i + γ^k Q_target(s', a*),   a* = argmax_a Q_target(s', a), or of Q if double
    loss = mean(w head.loss(Q(s, a), y))

Unlike in the papers, the two dueling streams share the last hidden layer, and the target network
has no noise.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fqi.deep.agent import Context
from fqi.deep.agents.dqn_settings import DQNSettings
from fqi.deep.agents.heads import Categorical, Head, Quantiles, Scalar
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.agents.prioritizing import draw_batch, make_replay, prioritize, ramp
from fqi.deep.agents.support import Support
from fqi.deep.allowed import among, random_actions
from fqi.deep.bodies import Linear
from fqi.deep.buffers.replay import Batch
from fqi.deep.step import Array, Flags, Step
from fqi.learning.networks import NoisyLinear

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
        self._settings: DQNSettings = settings
        self._head = _make_head(ctx)
        self.network = QNetwork(ctx, self._head.size).to(ctx.device)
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
        ctx, settings, count = self._ctx, self._settings, len(observations)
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
        if isinstance(self._head, Categorical):
            self._head.support.observe(step)
        if self._replay.steps < self._settings.warmup_steps or not len(self._replay):
            return
        now, period = self._ctx.env_steps, self._settings.update_period_steps
        for _ in range((now - len(step.action)) // period, now // period):
            self._update()

    def get_state(self) -> dict[str, Any]:
        state = states_of(self._parts) | {"updates": self._updates}
        return state | ({"atoms": self._head.atoms} if isinstance(self._head, Categorical) else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)
        self._updates = state["updates"]
        if isinstance(self._head, Categorical):  # their range may have grown
            self._head.atoms.copy_(state["atoms"])

    def _compare(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs at (s, a), their target, and the target network's at (s', a*): all (B, N)."""
        observation, action, reward, discount, next_observation = map(self._ctx.tensor, batch[:5])
        rows = torch.arange(len(action), device=action.device)
        with torch.no_grad():
            following = self._target(next_observation)
            chooser = self.network(next_observation) if self._settings.double else following
            following = following[rows, among(self._head.q(chooser), batch.next_allowed).argmax(1)]
            target = self._head.target(following, reward[:, None], discount[:, None])
        return self.network(observation)[rows, action], target, following

    def _update(self) -> None:
        ctx, settings = self._ctx, self._settings
        batch = draw_batch(self._replay, ctx)
        self.network.set_mode(fitting=True, noise=True)
        outputs, target, following = self._compare(batch)
        per_sample = self._head.loss(outputs, target)
        loss = (ctx.tensor(batch.weight) * per_sample).mean()
        descend(self._optimizer, loss, max_grad_norm=settings.max_grad_norm)

        q = self._head.q(outputs.detach())
        if settings.prioritized:
            priority = per_sample.detach()
            if self._priority == "error":
                reward, discount = ctx.tensor(batch.reward), ctx.tensor(batch.discount)
                priority = q - reward - discount * self._head.q(following)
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
        return self._head.q(self.network(self._ctx.tensor(observations))).numpy(force=True)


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
        return Scalar(ctx._inputs["loss"])
    if settings.head == "quantile":
        return Quantiles(settings.atoms)
    return Categorical(Support(ctx))
