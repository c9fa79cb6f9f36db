"""Policy distillation: a new actor minimises KL(expert ‖ student) over a set of states."""

from dataclasses import replace

import torch
from torch import Tensor

from fqi import losses
from fqi.deep.bodies import resolve_arch
from fqi.deep.examining.actors import Actor
from fqi.deep.examining.state_sets import StateSet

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
