"""Asynchronous advantage actor-critic (Mnih et al., 2016), with data or gradients sent.

    R = Σ_{i<k} γ^i r_i + γ^k V(s_k)
    A = (R - V) / σ,   loss = mean(A²) - mean(A log π(a)) - ent_wt mean(H(π))

k is n, or less at the end of an episode, and σ is that of `ReturnScale`. Here one learner makes
every step of the optimiser, and a window slides over each environment, so that every sample gets
its n rewards.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep import processes
from fqi.deep.actions import among, best_actions, draw_actions
from fqi.deep.agent import Context
from fqi.deep.agents.actor_critic import (
    ActorCritic,
    ImitationSettings,
    anneal_lr,
    bootstrap_where_cut,
    imitation_loss,
    logged_loss,
    present_ent_wt,
    read_demonstrations,
)
from fqi.deep.agents.optimizing import Parts, load_states, make_optimizer, states_of
from fqi.deep.processes import PROCESSES, Player, Report, Weights, Work, as_arrays
from fqi.deep.replay import N_STEPS
from fqi.deep.step import Array, Flags, Step, step_returns
from fqi.fields import BATCH_SIZES, setting


@dataclass(frozen=True, kw_only=True)
class A3CSettings(ImitationSettings):
    """The defaults are those for images."""

    processes: int = setting(4, "that play, each with --num-envs environments", PROCESSES.integer)
    micro_batch_size: int = setting(32, "samples behind a process's message", BATCH_SIZES.integer)
    micro_batches: int = setting(4, "messages in an update", Interval(1, 10**4).integer)
    n_steps: int = setting(4, "rewards in a return", N_STEPS.integer)
    ent_wt: float = setting(0.01, "the weight of the entropy bonus", NON_NEGATIVE.number)
    max_grad_norm: float = setting(0.1, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    normalize_returns: bool = setting(False, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(False, "the learning rate and --ent-wt fall over the run", switch)
    lr: float = setting(1e-3, "Adam's learning rate", POSITIVE.number)
    optimizer_eps: float = setting(1e-3, "added to Adam's denominator", POSITIVE.number)


class Samples(NamedTuple):
    """What a process of a3c sends. Each array has a row for each sample."""

    observation: Array
    action: Array
    returns: Array
    allowed: Flags | None = None


class Gradient(NamedTuple):
    """What a process of a3c-grad sends."""

    parameters: Weights  # without those that the loss does not depend on
    buffers: Weights  # such as running statistics, which change only where the data is


def loss_of(ctx: Context, network: ActorCritic, samples: Samples) -> Tensor:
    action, returns = ctx.tensor(samples.action), ctx.tensor(samples.returns)
    network.scale.add(returns)
    unit = network.scale.unit
    logits, values = network(ctx.tensor(samples.observation))
    logits = among(logits, samples.allowed)
    advantage = (returns - values) / unit
    terms = {
        "loss_policy": losses.policy_gradient(logits, action, advantage).mean(),
        "loss_value": losses.mse(values / unit, returns / unit).mean(),
    }
    ent_wt = present_ent_wt(ctx)
    return logged_loss(
        ctx, terms, logits, ent_wt=ent_wt, advantage=advantage, values=values, returns=returns
    )


def _samples(ctx: Context, network: nn.Module, player: Player) -> Iterator[Samples]:
    """For each step, the samples of the step that was n steps before."""

    def values_of(observations: Array) -> Array:
        _, values = _evaluate(ctx, network, observations)
        return values

    window: deque[Step] = deque(maxlen=ctx.settings.n_steps)
    while True:
        logits, values = _evaluate(ctx, network, player.observation)
        if len(window) == window.maxlen:
            next_value = np.tile(values, (len(window), 1))  # read only where a return ends
            bootstrap_where_cut(next_value, window, values_of)
            returns = step_returns(window, next_value, discount=ctx.discount, td_lambda=1)
            first = window[0]
            yield Samples(first.observation, first.action, returns[0], first.allowed)
        action = draw_actions(among(logits, player.allowed), ctx.rng)
        window.append(player.step(action))


def play_for_samples(ctx: Context, network: nn.Module, player: Player) -> Iterator[Samples]:
    """Micro-batches, of a whole number of samples from each environment."""
    samples = _samples(ctx, network, player)
    count = math.ceil(ctx.settings.micro_batch_size / ctx.settings.num_envs)
    while True:
        network.eval()
        yield _joined(islice(samples, count))


def play_for_gradients(ctx: Context, network: ActorCritic, player: Player) -> Iterator[Gradient]:
    """The clipped gradient of each micro-batch."""
    for samples in play_for_samples(ctx, network, player):
        yield gradient_of(ctx, network, samples)


def gradient_of(ctx: Context, network: ActorCritic, samples: Samples) -> Gradient:
    network.train().zero_grad()
    torch.autograd.backward(loss_of(ctx, network, samples))
    network.clip(ctx.settings.max_grad_norm)
    found = ((name, x.grad) for name, x in network.named_parameters() if x.grad is not None)
    return Gradient(as_arrays(found), as_arrays(network.named_buffers()))


class A3C:
    """The processes send samples, and the learner descends the loss of several such messages."""

    Settings = A3CSettings
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 8}
    small_defaults: ClassVar[dict[str, Any]] = {
        "steps": 300_000,
        "ent_wt": 1.0,
        "lr": 5e-3,
        "optimizer_eps": 1e-8,
        "normalize_returns": True,
        "anneal": True,
    }
    _work = Work(ActorCritic, play_for_samples)

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.settings: A3CSettings = ctx.settings
        self.network = ActorCritic(ctx).to(ctx.device)
        self._optimizer = make_optimizer(
            "adam", self.network.parameters(), ctx.settings.lr, eps=ctx.settings.optimizer_eps
        )
        self._parts: Parts = {"network": self.network, "optimizer": self._optimizer}
        self._demonstrations = read_demonstrations(ctx)
        self._messages: list[Any] = []

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        logits, _ = _evaluate(self._ctx, self.network.eval(), observations)
        self.network.train()
        if greedy:
            return best_actions(logits, allowed)
        return draw_actions(among(logits, allowed), self._ctx.rng)

    def own_loop(self) -> Iterator[None]:
        return processes.learn_from_processes(
            self._ctx, self._work, receive=self._receive, network_for=lambda process: self.network
        )

    def _receive(self, report: Report) -> None:
        self._messages.append(report.content)
        if len(self._messages) == self.settings.micro_batches:
            self._find_gradient(self._messages)
            self._descend()
            self._messages = []
            self._imitate()

    def _find_gradient(self, messages: list[Any]) -> None:
        torch.autograd.backward(loss_of(self._ctx, self.network, _joined(messages)))

    def _descend(self) -> None:
        self.network.clip(self.settings.max_grad_norm)
        anneal_lr(self._optimizer, self._ctx)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _imitate(self) -> None:
        loss = imitation_loss(self.network, self._demonstrations, self._ctx)
        if loss is not None:
            torch.autograd.backward(loss)
            self._descend()

    def get_state(self) -> dict[str, Any]:
        return states_of(self._parts)

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)


class A3CGrad(A3C):
    """The processes send clipped gradients, and the learner descends the sum of several."""

    defaults: ClassVar[dict[str, Any]] = A3C.defaults | {"micro_batch_size": 64, "micro_batches": 2}
    _work = Work(ActorCritic, play_for_gradients)

    def _find_gradient(self, messages: list[Gradient]) -> None:
        for name, parameter in self.network.named_parameters():
            found = [each.parameters[name] for each in messages if name in each.parameters]
            if found:
                # The fused optimiser needs a gradient that is laid out as its parameter is.
                parameter.grad = torch.empty_like(parameter).copy_(torch.as_tensor(sum(found)))
        processes.load_weights(self.network, messages[-1].buffers)


def _joined(samples: Iterable[Samples]) -> Samples:
    columns = zip(*samples, strict=True)
    return Samples._make(None if each[0] is None else np.concatenate(each) for each in columns)


@torch.no_grad()
def _evaluate(ctx: Context, network: nn.Module, observations: Array) -> tuple[Array, Array]:
    logits, values = network(ctx.tensor(observations))
    return logits.numpy(force=True), values.numpy(force=True)
