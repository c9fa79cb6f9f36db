"""Mixing demonstrations in: now and then, a separate step on -log π(a) of their actions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fqi import losses
from fqi.checks import FRACTION
from fqi.deep.agent import Context
from fqi.deep.settings import Settings, as_input
from fqi.deep.trajectories import Trajectories, read_trajectories, trajectories_file
from fqi.fields import BATCH_SIZES, STEPS, setting

DEMONSTRATIONS = "a file of trajectories to imitate"

_DEMO = "--demonstrations", lambda settings: settings.demonstrations is not None


@dataclass(frozen=True, kw_only=True)
class ImitationSettings(Settings):
    demonstrations: Any = as_input(trajectories_file, setting(None, DEMONSTRATIONS))
    demo_batch_size: int = setting(
        16, "actions in an imitation step", BATCH_SIZES.integer, only_with=_DEMO
    )
    demo_prob: float = setting(
        0.5, "the chance of such a step at each update", FRACTION.number, only_with=_DEMO
    )
    demo_steps: int = setting(50_000, "steps for which that holds", STEPS.integer, only_with=_DEMO)
    demo_late_prob: float = setting(0.01, "the chance after them", FRACTION.number, only_with=_DEMO)


def read_demonstrations(ctx: Context) -> Trajectories | None:
    file = ctx._inputs.get("demonstrations")
    return read_trajectories(file, ctx._problem) if file else None


def imitation_loss(network: nn.Module, demos: Trajectories | None, ctx: Context) -> Tensor | None:
    """The loss of an actor-critic on a batch, if chance says that such a step is due."""
    settings = ctx.settings
    early = ctx.env_steps <= settings.demo_steps
    if not demos or ctx.rng.random() >= (settings.demo_prob if early else settings.demo_late_prob):
        return None
    observation, action = map(ctx.tensor, demos.sample(settings.demo_batch_size, ctx.rng))
    loss = losses.policy_gradient(network(observation)[0], action, torch.ones_like(action)).mean()
    ctx.record("demo_loss", loss)
    return loss
