"""Policy distillation: a new actor minimises KL(expert ‖ student) over a set of states.

What an actor looks at: the least of each observation that leaves its policy as it is.

    loss = KL(π(s) ‖ π(M(s) ⊙ s)) + size_wt Σ M(s)

π is frozen. M is in (0, 1). An image has one value per pixel, for all its frames and colours.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from fqi import losses
from fqi.deep.bodies import Decoder, make_body, newest_frames, resolve_arch
from fqi.deep.probes.actors import Actor, StateSet
from fqi.deep.step import Array

_COMPARED = 1000


def new_student(expert: Actor, arch: str | None) -> Actor:
    """An untrained agent with the expert's settings, but perhaps another `arch`."""
    plan = expert.plan
    if arch is not None:
        plan = replace(plan, values=plan.values | {"arch": arch}, arch=resolve_arch(arch))
    with plan.built(expert.device) as (agent, _):
        return Actor(agent, plan)


def distill(expert: Actor, student: Actor, states: StateSet, *, epochs: int, lr: float) -> None:
    def loss(observations: Tensor) -> Tensor:
        allowed = expert.allowed_at(observations)
        with torch.no_grad():
            target = expert.logits(observations, allowed)
        return losses.kl_divergence(student.logits(observations, allowed), target)

    with expert.working():
        states.fit(student.network, loss, epochs=epochs, lr=lr)


@torch.no_grad()
def compare(expert: Actor, student: Actor, states: StateSet) -> tuple[float, float]:
    """On a sample of the states: the mean KL, and the share with the same greedy action."""
    observations = states.sample(_COMPARED)
    allowed = expert.allowed_at(observations)
    target, logits = expert.logits(observations, allowed), student.logits(observations, allowed)
    agree = target.argmax(1) == logits.argmax(1)
    return float(losses.kl_divergence(logits, target).mean()), float(agree.float().mean())


_EXAMINED = 200


class Masks(NamedTuple):
    """Of K states: images (K, H, W, C) and masks (K, H, W, 1), or both (K, D)."""

    frames: Array
    masks: Array
    kl: float  # the mean under these masks
    kl_blank: float  # with everything masked


class MaskPredictor(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.encoder, width = make_body(actor.plan.arch, actor.problem, nn.Linear)
        self.decoder = Decoder(width, actor.problem, channels=1)

    def forward(self, observations: Tensor) -> Tensor:
        return torch.sigmoid(self.decoder(self.encoder(observations)))


def fit_masks(actor: Actor, states: StateSet, *, epochs: int, lr: float, size_wt: float) -> Masks:
    if isinstance(actor.problem.observation_space, spaces.Discrete):
        raise ValueError("its observation is a state's number, which has no parts to mask")
    actor.network.requires_grad_(False)
    scale = _scale_of_floats(actor, states.sample(_EXAMINED))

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
        masks = predictor(seen := states.sample(_EXAMINED))
        kls = float(kl(seen, masks).mean()), float(kl(seen, 0 * masks).mean())
    frames = newest_frames(seen, actor.problem)
    return Masks(frames.numpy(force=True), masks.numpy(force=True), *kls)


def _spread(mask: Tensor, observations: Tensor, actor: Actor) -> Tensor:
    """The mask in a shape that multiplies the observations."""
    if not actor.problem.has_images:
        return mask.reshape(observations.shape)
    mask = mask[:, None] if actor.problem.has_stacks else mask
    return mask if mask.ndim == observations.ndim else mask[..., 0]


def _scale_of_floats(actor: Actor, observations: Tensor) -> float:
    """Masked bytes are floats. Some bodies scale those as they do bytes, and some only bytes."""
    for scale in (1.0, 1 / 255):
        if torch.allclose(
            actor.logits(scale * observations), actor.logits(observations), 1e-3, 1e-4
        ):
            return scale
    raise ValueError("its network gives other logits for floats, so it cannot take masked ones")
