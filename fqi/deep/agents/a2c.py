"""Synchronous advantage actor-critic (Mnih et al., 2016), on T steps of P environments.

    A = (G - V) / σ,   loss = -mean(A log π(a)) + value_wt mean(A²) - ent_wt mean(H(π))

G is the λ-return, and σ its deviation, or 1: see `ReturnScale`. The weights do not change during a
rollout, so the forward passes that chose its actions also serve the update, each with the
trajectory mask that it had.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import FRACTION, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.actions import among, best_actions, draw_actions
from fqi.deep.agent import Context
from fqi.deep.agents.actor_critic import (
    DEMONSTRATIONS,
    ActorCritic,
    ImitationSettings,
    anneal_lr,
    bootstrap_where_cut,
    imitation_loss,
    logged_loss,
    present_ent_wt,
    read_demonstrations,
)
from fqi.deep.agents.optimizing import (
    differentiate,
    load_states,
    make_optimizer,
    states_of,
)
from fqi.deep.bodies import Decoder, newest_frames
from fqi.deep.settings import as_input
from fqi.deep.step import Array, Flags, Step, joined, step_returns
from fqi.deep.trajectories import trajectories_file
from fqi.fields import one_of, setting

_ADAPTIVE = "--optimizer rmsprop or adam", lambda settings: settings.optimizer != "sgd"
_RMSPROP = "--optimizer rmsprop", lambda settings: settings.optimizer == "rmsprop"
_SGD = "--optimizer sgd", lambda settings: settings.optimizer == "sgd"
_LEARNING = "--update step", lambda settings: settings.update == "step"
_UPDATING = "--update step or dry", lambda settings: settings.update != "none"
_PREDICTING = "--predict-frames", lambda settings: settings.predict_frames


@dataclass(frozen=True, kw_only=True)
class A2CSettings(ImitationSettings):
    """The defaults are those for images."""

    n_steps: int = setting(5, "steps of each env in an update", Interval(1, 10**4).integer)
    td_lambda: float = setting(1.0, "λ: 1 gives n-step returns, and less GAE", FRACTION.number)
    value_wt: float = setting(0.5, "the weight of the critic's loss", NON_NEGATIVE.number)
    ent_wt: float = setting(0.01, "the weight of the entropy bonus", NON_NEGATIVE.number)
    max_grad_norm: float = setting(0.5, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    normalize_returns: bool = setting(False, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(False, "the learning rate and --ent-wt fall over the run", switch)

    optimizer: str = setting("rmsprop", "rmsprop, adam or sgd", one_of("rmsprop", "adam", "sgd"))
    lr: float = setting(7e-4, "the learning rate", POSITIVE.number)
    optimizer_eps: float = setting(
        1e-5, "added to the denominator", POSITIVE.number, only_with=_ADAPTIVE
    )
    rmsprop_alpha: float = setting(
        0.99, "the decay of the mean square", FRACTION.number, only_with=_RMSPROP
    )
    momentum: float = setting(0.1, "SGD's momentum", FRACTION.number, only_with=_SGD)

    update: str = setting(
        "step", "step; dry discards each gradient; none only acts", one_of("step", "dry", "none")
    )
    demonstrations: Any = as_input(
        setting(None, DEMONSTRATIONS, only_with=_LEARNING), resolve=trajectories_file
    )
    max_advantage: float = setting(
        0.0,
        "clamp the actor's advantage to this; 0 never",
        NON_NEGATIVE.number,
        only_with=_UPDATING,
    )
    trajectory_mask: bool = setting(
        False, "hide half of the actor's features for an episode at a time", switch
    )
    predict_frames: bool = setting(
        False, "also predict the next frame, and seek its errors", switch, only_with=_UPDATING
    )
    prediction_wt: float = setting(
        1e-4, "the weight of that error in the loss", NON_NEGATIVE.number, only_with=_PREDICTING
    )
    curiosity_wt: float = setting(
        1e-4, "its weight in the actor's advantage", NON_NEGATIVE.number, only_with=_PREDICTING
    )


class Forward(NamedTuple):
    """The network's pass that chose one step's actions, with its graph."""

    features: Tensor  # (P, F)
    logits: Tensor  # (P, A)
    unscaled_values: Tensor  # (P,)


class A2C:
    Settings = A2CSettings
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 16}
    small_defaults: ClassVar[dict[str, Any]] = {
        "steps": 300_000,
        "n_steps": 32,
        "td_lambda": 0.5,
        "ent_wt": 1.0,
        "lr": 5e-3,
        "normalize_returns": True,
        "anneal": True,
    }

    def __init__(self, ctx: Context) -> None:
        settings: A2CSettings = ctx.settings
        self._ctx, self.settings = ctx, settings
        mean_mask = TrajectoryMask.MEAN if settings.trajectory_mask else None
        self.network = ActorCritic(ctx, mean_mask=mean_mask).to(ctx.device)
        width = self.network.actor.in_features
        self._mask = TrajectoryMask(ctx, width) if settings.trajectory_mask else None
        self._parameters = list(self.network.parameters())
        self.predictor: FramePredictor | None = None
        if settings.predict_frames:
            self.predictor = FramePredictor(ctx, width).to(ctx.device)
            self._parameters += self.predictor.parameters()
        self._optimizer = make_optimizer(
            settings.optimizer,
            self._parameters,
            settings.lr,
            eps=settings.optimizer_eps,
            rmsprop_alpha=settings.rmsprop_alpha,
            momentum=settings.momentum,
        )
        self._parts: dict[str, Any] = {"network": self.network, "optimizer": self._optimizer}
        if self.predictor:
            self._parts["predictor"] = self.predictor
        self._dry_gradients = Variance()
        self._demonstrations = read_demonstrations(ctx)
        self._forwards: list[Forward] = []  # of the rollout so far
        self._steps: list[Step] = []

    def act(
        self, observations: Array, *, greedy: bool = False, allowed: Flags | None = None
    ) -> Array:
        if greedy:
            logits, _ = self._evaluate(observations)
            return best_actions(logits, allowed)
        learns = self.settings.update != "none"
        with torch.set_grad_enabled(learns):
            seen = self._ctx.tensor(observations)
            features = self.network.body(seen)
            mask = self._mask.value if self._mask else None
            all_logits, unscaled_values = self.network.heads(seen, features, mask)
            forward = Forward(features, among(all_logits, allowed), unscaled_values)
        if learns:
            self._forwards.append(forward)
        return draw_actions(forward.logits, self._ctx.rng)

    def learn(self, step: Step) -> None:
        if self._mask:
            self._mask.redraw(step.terminated | step.truncated)
        if self.settings.update == "none":
            return
        self._steps.append(step)
        if len(self._steps) < self.settings.n_steps:
            return

        if self.settings.update == "dry":
            self._measure_gradient(self._loss())
        else:
            self._descend(self._loss())
        self._forwards, self._steps = [], []
        imitation = imitation_loss(self.network, self._demonstrations, self._ctx)
        if imitation is not None:
            self._descend(imitation)

    def _loss(self) -> Tensor:
        """Of the rollout. Every tensor here starts with the axes (T, P)."""
        ctx, settings, scale = self._ctx, self.settings, self.network.scale
        logits = torch.stack([forward.logits for forward in self._forwards])
        unscaled_values = torch.stack([forward.unscaled_values for forward in self._forwards])
        action = ctx.tensor([step.action for step in self._steps])

        returns = ctx.tensor(self._returns(scale(unscaled_values).numpy(force=True)))
        if settings.update == "step" or not scale.is_measured:
            scale.add(returns)
        values = scale(unscaled_values)
        advantage = (returns - values) / scale.unit
        if settings.max_advantage:
            advantage = advantage.clamp(-settings.max_advantage, settings.max_advantage)

        terms = {}
        if self.predictor:
            features = [forward.features for forward in self._forwards]
            error = self.predictor.rollout_errors(features, self._steps)
            advantage = advantage + settings.curiosity_wt * error
            terms["loss_prediction"] = settings.prediction_wt * error.mean()
            ctx.record("prediction_error", error.mean())
        terms["loss_policy"] = losses.policy_gradient(logits, action, advantage).mean()
        value_error = losses.mse(values / scale.unit, returns / scale.unit).mean()
        terms["loss_value"] = settings.value_wt * value_error
        ent_wt = present_ent_wt(ctx) if settings.update == "step" else settings.ent_wt
        return logged_loss(
            ctx, terms, logits, ent_wt=ent_wt, advantage=advantage, values=values, returns=returns
        )

    def _returns(self, values: Array) -> Array:
        """The next state's value is the next step's, except where an episode was cut off."""
        steps, discount = self._steps, self._ctx.discount
        next_value = np.concatenate([values[1:], [self._values(steps[-1].next_observation)]])
        bootstrap_where_cut(next_value, steps[:-1], self._values)
        return step_returns(steps, next_value, discount=discount, td_lambda=self.settings.td_lambda)

    def _descend(self, loss: Tensor) -> None:
        self._differentiate(loss)
        anneal_lr(self._optimizer, self._ctx)
        self._optimizer.step()

    def _differentiate(self, loss: Tensor) -> None:
        differentiate(self._optimizer, loss)
        decoder = self.predictor.parameters() if self.predictor else ()
        self.network.clip(self.settings.max_grad_norm, with_actor=decoder)

    def _measure_gradient(self, loss: Tensor) -> None:
        """A dry update. The weights stand still, so all its gradients estimate the same one."""
        self._differentiate(loss)
        gradient = torch.cat([x.grad.flatten() for x in self._parameters if x.grad is not None])
        self._dry_gradients.add(gradient)
        self._ctx.record("grad_norm", gradient.norm())
        if self._dry_gradients.count > 1:
            self._ctx.record("grad_variance", self._dry_gradients.mean_variance(), n=1)

    @torch.no_grad()
    def _evaluate(self, observations: Array) -> tuple[Array, Array]:
        logits, values = self.network.eval()(self._ctx.tensor(observations))
        self.network.train()
        return logits.numpy(force=True), values.numpy(force=True)

    def _values(self, observations: Array) -> Array:
        _, values = self._evaluate(observations)
        return values

    def get_state(self) -> dict[str, Any]:
        return states_of(self._parts)

    def set_state(self, state: Mapping[str, Any]) -> None:
        load_states(self._parts, state)


class TrajectoryMask:
    """Zeros and ones over the actor's features, (P, F). Each row lasts for an episode."""

    MEAN = 0.5

    def __init__(self, ctx: Context, width: int) -> None:
        self._ctx = ctx
        self._kept = np.zeros((ctx.settings.num_envs, width))
        self.redraw(np.ones(len(self._kept), bool))

    def redraw(self, ended: Flags) -> None:
        """`value` becomes a new tensor, as the rollout's gradient still needs the old one."""
        if ended.any():
            self._kept[ended] = self._ctx.rng.random(self._kept[ended].shape) < self.MEAN
            self.value = self._ctx.tensor(self._kept)


class FramePredictor(nn.Module):
    """Decodes the features of s and a one-hot action to the newest frame of s'."""

    def __init__(self, ctx: Context, width: int) -> None:
        super().__init__()
        self._ctx = ctx
        self.decoder = Decoder(width + ctx.num_actions, ctx.plan.problem)

    def forward(self, features: Tensor, action: Tensor, next_observation: Tensor) -> Tensor:
        """The mean squared error of each transition, (B,)."""
        one_hot = nn.functional.one_hot(action, self._ctx.num_actions)
        predicted = self.decoder(torch.cat([features, one_hot], 1))
        frames = newest_frames(next_observation, self._ctx.plan.problem)
        return losses.mse(predicted, frames).flatten(1).mean(1)

    def rollout_errors(self, features: Sequence[Tensor], steps: Sequence[Step]) -> Tensor:
        """(T, P), and 0 where a game ends: a bonus there would pay the actor for ending it."""
        rows = joined(steps, "action", "next_observation", "reset")
        action, next_observation, reset = map(self._ctx.tensor, rows)
        errors: Tensor = self(torch.cat(list(features)), action, next_observation)
        return (errors * ~reset).reshape(len(steps), -1)


class Variance:
    """Of each coordinate of a stream of vectors, by Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self._mean = self._squares = torch.zeros(())

    def add(self, vector: Tensor) -> None:
        self.count += 1
        deviation = vector - self._mean
        self._mean = self._mean + deviation / self.count
        self._squares = self._squares + (deviation * (vector - self._mean)).mean()

    def mean_variance(self) -> Tensor:
        """The mean of the coordinates' unbiased variances."""
        return self._squares / (self.count - 1)
