"""An actor that seeks control over its next state, and ignores the reward.

An inverse model q(a | s, s') has the error e = -log q. The mean of v = -e - log π(a) is a lower
bound on the information that s' holds about a. With u the average of v from a step on,

    loss = -mean((u - mean(u)) log π(a)) + mean(e)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fqi import losses
from fqi.checks import NON_NEGATIVE, POSITIVE, Interval
from fqi.deep.actions import among, best_actions, draw_actions, joined_allowed
from fqi.deep.agent import Context
from fqi.deep.agents.optimizing import (
    Parts,
    clip,
    differentiate,
    load_states,
    make_optimizer,
    states_of,
)
from fqi.deep.settings import Settings
from fqi.deep.step import Array, Flags, Step, joined
from fqi.fields import one_of, setting
from fqi.learning.returns import lambda_returns

_RMSPROP_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class EmpowermentSettings(Settings):
    utility: str = setting(
        "information", "information, error or reversal", one_of("information", "error", "reversal")
    )
    n_steps: int = setting(5, "steps of each env in an update", Interval(1, 10**4).integer)
    lr: float = setting(7e-4, "RMSprop's learning rate", POSITIVE.number)
    max_grad_norm: float = setting(0.5, "clip each gradient to this; 0 never", NON_NEGATIVE.number)


def average_onwards(values: Array, discount: float, ended: Flags) -> Array:
    """The discounted sum to the end of the episode or the rollout, over its number of terms."""
    ones, zeros = np.ones(np.shape(values)), np.zeros(np.shape(values))
    total = lambda_returns(values, discount * ones, zeros, ended=ended, td_lambda=1)
    terms = lambda_returns(ones, ones, zeros, ended=ended, td_lambda=1)
    return total / terms


class InverseModel(nn.Module):
    """The logits of q(a | s, s'), and of q(a | s', s)."""

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        self.body, width = ctx.body()
        hidden = nn.Linear(2 * width, width)
        self.head = nn.Sequential(hidden, nn.ReLU(), nn.Linear(width, ctx.num_actions))

    def forward(self, observation: Tensor, next_observation: Tensor) -> tuple[Tensor, Tensor]:
        before, after = self.body(observation), self.body(next_observation)
        return self.head(torch.cat([before, after], 1)), self.head(torch.cat([after, before], 1))


class Empowerment:
    Settings = EmpowermentSettings
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 16}

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.settings: EmpowermentSettings = ctx.settings
        body, width = ctx.body()
        self.network = nn.Sequential(body, nn.Linear(width, ctx.num_actions))
        self._inverse = InverseModel(ctx)
        self._networks = nn.ModuleDict({"actor": self.network, "inverse": self._inverse})
        parameters = self._networks.to(ctx.device).parameters()
        self._optimizer = make_optimizer("rmsprop", parameters, ctx.settings.lr, eps=_RMSPROP_EPS)
        self._parts: Parts = {"networks": self._networks, "optimizer": self._optimizer}
        self._logits: list[Tensor] = []
        self._steps: list[Step] = []

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        with torch.set_grad_enabled(not greedy):
            logits = self.network.train(not greedy)(self._ctx.tensor(observations))
            logits = among(logits, allowed)
        if greedy:
            return best_actions(logits, allowed)
        self._logits.append(logits)
        return draw_actions(logits, self._ctx.rng)

    def learn(self, step: Step) -> None:
        self._steps.append(step)
        if len(self._steps) == self.settings.n_steps:
            differentiate(self._optimizer, self._loss())
            for network in self._networks.values():
                clip(network.parameters(), self.settings.max_grad_norm)
            self._optimizer.step()
            self._logits, self._steps = [], []

    def _loss(self) -> Tensor:
        ctx, logits = self._ctx, torch.cat(self._logits)
        rows = joined(self._steps, "observation", "action", "next_observation")
        observation, action, next_observation = map(ctx.tensor, rows)
        allowed = joined_allowed(self._steps)
        inverse, reversed_inverse = self._inverse(observation, next_observation)
        error = cross_entropy(among(inverse, allowed), action, reduction="none")
        reversed_error = cross_entropy(among(reversed_inverse, allowed), action, reduction="none")
        surprise = cross_entropy(logits, action, reduction="none")
        utility = ctx.tensor(self._utility(torch.stack([error, reversed_error, surprise])))
        loss = losses.policy_gradient(logits, action, utility - utility.mean()).mean()
        ctx.record("loss_policy", loss)
        ctx.record("inverse_error", error.mean())
        ctx.record("empowerment", (surprise - error).mean())
        ctx.record("entropy", losses.entropy(logits).mean())
        return loss + error.mean()

    def _utility(self, terms: Tensor) -> Array:
        """u for each transition. Its surprise is -log π(a)."""
        ended = np.array([step.terminated | step.truncated for step in self._steps])
        error, reversed_error, surprise = terms.numpy(force=True).reshape(3, *ended.shape)
        if self.settings.utility == "information":
            return average_onwards(surprise - error, self._ctx.discount, ended).ravel()
        mean_error = average_onwards(error, self._ctx.discount, ended)
        if self.settings.utility == "error":
            return np.ravel(surprise - mean_error)
        return np.ravel(surprise + (reversed_error - mean_error) / 2)

    def get_state(self) -> dict[str, Any]:
        return states_of(self._parts)

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)
