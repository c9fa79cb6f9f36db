"""Off-policy control with two critics: SAC and SOP, which differ only in their actor.

    y = Σ_{i<k} γ^i r_i + γ^k (min_j Q_j,target(s', a') - α log π(a'|s')),   a' ~ π(·|s')
    loss_j = mean(w (Q_j(s, a) - y)²)

SOP has α = 0. Munchausen (Vieillard et al., 2020) adds a bonus for the action taken, and τ to α.
An episode of K steps is followed by K updates.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi import losses
from fqi.deep.agent import Context
from fqi.deep.agents.actors import Policy, SoftActor, StreamlinedActor
from fqi.deep.agents.optimizing import Parts, descend, load_states, make_optimizer, states_of
from fqi.deep.agents.prioritizing import draw_batch, make_replay, prioritize
from fqi.deep.agents.recency import Recency
from fqi.deep.agents.twin_q_settings import TwinQSettings
from fqi.deep.bodies import Flat, make_row_body
from fqi.deep.buffers.replay import Batch
from fqi.deep.step import Array, Step

_AFTER_A_BODY = "256"


def munchausen_bonus(log_prob: Tensor, *, scale: float, tau: float) -> Tensor:
    """scale clip(τ log π(a|s), -1, 0)."""
    return scale * (tau * log_prob).clamp(-1, 0)


class Critic(nn.Module):
    """Q(s, a), (B,). The action joins an observation of floats, or else a body's features."""

    def __init__(self, ctx: Context, action_size: int) -> None:
        super().__init__()
        seen = ctx.observation_space
        if isinstance(ctx._arch, str) and ctx._arch != "cnn" and np.dtype(seen.dtype).kind == "f":
            arch, width = ctx._arch, math.prod(seen.shape or ())
            self.body: nn.Module = Flat(ctx._problem)
        else:
            arch, (self.body, width) = _AFTER_A_BODY, ctx.body()
        self.joint, width = make_row_body(arch, ctx._problem, width + action_size)
        self.last = nn.Linear(width, 1)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        features = self.body(observations).reshape(len(actions), -1)
        return self.last(self.joint(torch.cat([features, actions], 1)))[:, 0]  # type: ignore[no-any-return]


class Twins(nn.ModuleList):
    """Both critics' values, (2, B)."""

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return torch.stack([critic(observations, actions) for critic in self])


class SAC:
    Settings = TwinQSettings
    defaults: ClassVar[dict[str, Any]] = {"env": "gym:Pendulum-v1", "eval_period_steps": 5000}
    small_defaults: ClassVar[dict[str, Any]] = {
        "steps": 20_000,
        "arch": "256x256",
        "warmup_steps": 1000,
    }

    def __init__(self, ctx: Context) -> None:
        self._ctx, settings = ctx, ctx.settings
        self._settings: TwinQSettings = settings
        self._action_shape = _action_shape(ctx)
        size, kind = math.prod(self._action_shape), _ACTORS[settings.actor]
        self.network = self._actor = kind(ctx, size).to(ctx.device).eval()
        self._critics = Twins([Critic(ctx, size), Critic(ctx, size)]).to(ctx.device)
        self._targets = copy.deepcopy(self._critics).eval().requires_grad_(False)
        self._actor_optimizer, self._critic_optimizer = (
            make_optimizer("adam", [x for x in net.parameters() if x.requires_grad], settings.lr)
            for net in (self._actor, self._critics)
        )
        self._parts: Parts = {
            "actor": self._actor,
            "critics": self._critics,
            "targets": self._targets,
            "actor_optimizer": self._actor_optimizer,
            "critic_optimizer": self._critic_optimizer,
        }
        self._replay = make_replay(ctx)
        self._recency = Recency(settings)
        self._lengths, self._scores = np.zeros(settings.num_envs, int), np.zeros(settings.num_envs)
        self._updates = 0

    @torch.no_grad()
    def act(self, observations: Array, *, greedy: bool = False) -> Array:
        ctx, shape = self._ctx, (len(observations), *self._action_shape)
        if not greedy and ctx.env_steps < self._settings.warmup_steps:
            return ctx.rng.uniform(-1, 1, shape)
        policy: Policy = self._actor(ctx.tensor(observations))
        return (policy.greedy() if greedy else policy.draw()[0]).numpy(force=True).reshape(shape)

    def learn(self, step: Step) -> None:
        self._replay.add(step)
        self._lengths += 1
        self._scores += step.score
        for env in np.flatnonzero(step.reset):
            self._recency.add_score(float(self._scores[env]))
            if self._replay.steps >= self._settings.warmup_steps:
                self._learn_after_episode(int(self._lengths[env]))
            self._lengths[env] = self._scores[env] = 0
        now, epoch = self._ctx.env_steps, self._settings.ere_epoch_steps
        for _ in range((now - len(step.action)) // epoch, now // epoch):
            self._recency.end_epoch()

    def get_state(self) -> dict[str, Any]:
        state = states_of(self._parts)
        return state | {"recency": self._recency.get_state(), "updates": self._updates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)
        self._recency.set_state(state["recency"])
        self._updates = state["updates"]

    def _learn_after_episode(self, updates: int) -> None:
        ctx, settings = self._ctx, self._settings
        self._actor.train()
        logs = [
            self._update(draw_batch(self._replay, ctx, window))
            for window in (self._recency.windows(updates) if settings.ere else [None] * updates)
        ]
        self._actor.eval()
        self._updates += updates
        columns = {name: sum(log[name] for log in logs) / updates for name in logs[0]}
        columns |= {"updates": self._updates} | ({"eta": self._recency.eta} if settings.ere else {})
        for name, value in columns.items():
            ctx.record(name, value, n=1)

    def _update(self, batch: Batch) -> dict[str, Tensor | float]:
        observation, weight = self._ctx.tensor(batch.observation), self._ctx.tensor(batch.weight)
        action = self._ctx.tensor(batch.action).reshape(len(observation), -1)
        policy = self._actor(observation)
        target, q = self._target(batch, policy, action), self._critics(observation, action)
        errors = losses.mse(q, target.expand_as(q))
        q_losses = (weight * errors).mean(1)
        descend(self._critic_optimizer, q_losses.sum())
        loss, logged = self._actor.loss(policy, lambda a: self._critics(observation, a).amin(0))
        descend(self._actor_optimizer, loss)
        _follow(self._targets, self._critics, self._settings.target_rate)
        if self._settings.prioritized:
            prioritize(self._replay, batch, (q - target).abs().mean(0))
        logged["q1_loss"], logged["q2_loss"] = q_losses.detach()
        return logged | {"target": target.mean(), "values": q.detach().mean()}

    @torch.no_grad()
    def _target(self, batch: Batch, policy: Policy, action: Tensor) -> Tensor:
        """y, (B,). `policy` is that in the batch's states, and `action` what was taken there."""
        reward, discount, next_observation = map(self._ctx.tensor, batch[2:5])
        settings, ent_wt = self._settings, self._actor.ent_wt
        if settings.munchausen:
            scale, tau = settings.munchausen_scale, settings.munchausen_tau
            reward = reward + munchausen_bonus(policy.log_prob(action), scale=scale, tau=tau)
            ent_wt = ent_wt + tau
        next_action, log_prob = self._actor(next_observation).draw()
        value: Tensor = self._targets(next_observation, next_action).amin(0) - ent_wt * log_prob
        return reward + discount * value


class SOP(SAC):
    defaults: ClassVar[dict[str, Any]] = SAC.defaults | {"actor": "sop"}


_ACTORS: dict[str, type[SoftActor | StreamlinedActor]] = {"sac": SoftActor, "sop": StreamlinedActor}


def _action_shape(ctx: Context) -> tuple[int, ...]:
    space = ctx.action_space
    if not (isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"):
        raise ValueError(f"it needs a Box of real actions, but {ctx.settings.env} has {space}")
    return space.shape


@torch.no_grad()
def _follow(target: nn.Module, online: nn.Module, rate: float) -> None:
    """Polyak averaging. Buffers, such as the statistics in a user's body, are copied."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, rate)
    for stale, fresh in zip(target.buffers(), online.buffers(), strict=True):
        stale.copy_(fresh)
