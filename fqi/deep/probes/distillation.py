"""Two probes that fit a model to a frozen policy π, over a set of states.

Distillation teaches π to a new actor, which may have another architecture:

    loss = KL(π(s) ‖ student(s))

A mask shows what π looks at, as the least of each observation that leaves π as it is:

    loss = KL(π(s) ‖ π(M(s) ⊙ s)) + size_wt Σ M(s)

M is in (0, 1). An image has one value of M per pixel, for all its frames and colours.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi import losses
from fqi.deep.agent import built_agent
from fqi.deep.bodies import Decoder, make_body, newest_frames, resolve_arch
from fqi.deep.probes.actors import Actor, StateSet
from fqi.deep.step import Array

_COMPARED_STATES = 1000
_MASKED_STATES = 200


class Agreement(NamedTuple):
    """How close a student is to its expert."""

    kl: float
    same_action: float  # the share of states in which their greedy actions agree


def new_student(expert: Actor, arch: str | None) -> Actor:
    """An untrained agent with the expert's settings, but perhaps another `arch`."""
    plan = expert.plan
    if arch is not None:
        plan = replace(plan, values=plan.values | {"arch": arch}, arch=resolve_arch(arch))
    with built_agent(plan, expert.device) as (agent, _):
        return Actor(agent, plan)


def distill(expert: Actor, student: Actor, states: StateSet, *, epochs: int, lr: float) -> None:
    """Train the student in place."""

    def loss(observations: Tensor) -> Tensor:
        allowed = expert.allowed_at(observations)
        with torch.no_grad():
            target = expert.logits(observations, allowed)
        return losses.kl_divergence(student.logits(observations, allowed), target)

    with expert.working():
        states.fit(student.network, loss, epochs=epochs, lr=lr)


@torch.no_grad()
def compare(expert: Actor, student: Actor, states: StateSet) -> Agreement:
    """Means over a sample of the states."""
    observations = states.sample(_COMPARED_STATES)
    allowed = expert.allowed_at(observations)
    target = expert.logits(observations, allowed)
    logits = student.logits(observations, allowed)
    kl = losses.kl_divergence(logits, target)
    same_action = target.argmax(1) == logits.argmax(1)
    return Agreement(float(kl.mean()), float(same_action.float().mean()))


class Masks(NamedTuple):
    """Of K states: images (K, H, W, C) and masks (K, H, W, 1), or both (K, D)."""

    frames: Array
    masks: Array
    kl: float  # the mean under these masks
    kl_blank: float  # with everything masked


class MaskPredictor(nn.Module):
    """M: a body like the actor's, and a decoder back to the observation's shape."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.encoder, width = make_body(actor.plan.arch, actor.problem, nn.Linear)
        self.decoder = Decoder(width, actor.problem, channels=1)

    def forward(self, observations: Tensor) -> Tensor:
        return torch.sigmoid(self.decoder(self.encoder(observations)))


def fit_masks(actor: Actor, states: StateSet, *, epochs: int, lr: float, size_wt: float) -> Masks:
    """Learn M, and apply it to a sample of the states."""
    if isinstance(actor.problem.observation_space, spaces.Discrete):
        raise ValueError("its observation is a state's number, which has no parts to mask")
    actor.network.requires_grad_(False)
    scale = _scale_of_floats(actor, states.sample(_MASKED_STATES))

    def kl(observations: Tensor, mask: Tensor) -> Tensor:
        masked = _spread(mask, observations, actor) * (scale * observations)
        allowed = actor.allowed_at(observations)
        return losses.kl_divergence(
            actor.logits(masked, allowed), actor.logits(observations, allowed)
        )

    def loss(observations: Tensor) -> Tensor:
        mask: Tensor = predictor(observations)
        return kl(observations, mask) + size_wt * mask.flatten(1).sum(1)

    with actor.working():
        predictor = MaskPredictor(actor).to(actor.device)
        states.fit(predictor, loss, epochs=epochs, lr=lr)
    with torch.no_grad():
        observations = states.sample(_MASKED_STATES)
        masks = predictor(observations)
        return Masks(
            frames=newest_frames(observations, actor.problem).numpy(force=True),
            masks=masks.numpy(force=True),
            kl=float(kl(observations, masks).mean()),
            kl_blank=float(kl(observations, torch.zeros_like(masks)).mean()),
        )


def _spread(mask: Tensor, observations: Tensor, actor: Actor) -> Tensor:
    """The mask in a shape that multiplies the observations."""
    if not actor.problem.has_images:
        return mask.reshape(observations.shape)
    if actor.problem.has_stacks:
        mask = mask[:, None]
    return mask if mask.ndim == observations.ndim else mask[..., 0]


def _scale_of_floats(actor: Actor, observations: Tensor) -> float:
    """Masked bytes are floats. Some bodies scale those as they do bytes, and some only bytes."""
    expected = actor.logits(observations)
    for scale in (1.0, 1 / 255):
        if torch.allclose(actor.logits(scale * observations), expected, rtol=1e-3, atol=1e-4):
            return scale
    raise ValueError("its network gives other logits for floats, so it cannot take masked ones")
