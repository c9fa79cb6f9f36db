"""The elastic coupling of a local network to a master, by their weights or by their outputs.

The weights move by a share e of their difference, as in EASGD (Zhang et al., 2015). With a distance
d between the outputs,

    g = ∇_local d,   e = min(strength / d, d / (2 ‖g‖²)),   local -= e g,   master += e g

To first order, the cap on e lets the two meet, and never pass each other.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fqi import losses

Distance = Callable[[Tensor, Tensor], Tensor]  # of the local outputs and the master's

_SAME = 1e-8  # a distance below which there is nothing to pull


class Coupling(NamedTuple):
    distance: float  # d, before the pull
    pull: float  # e


def largest_difference(local: Tensor, master: Tensor) -> Tensor:
    return (master - local).abs().max()


def largest_policy_difference(local: Tensor, master: Tensor) -> Tensor:
    """Of the probabilities that these logits give."""
    return largest_difference(local.softmax(-1), master.softmax(-1))


def policy_divergence(local: Tensor, master: Tensor) -> Tensor:
    """Σ p_master log(p_master / p_local) over the batch. In float32, rounding would exceed 1e-8."""
    return losses.kl_divergence(local.double(), master.double()).sum()


@torch.no_grad()
def couple_weights(local: nn.Module, master: nn.Module, strength: float) -> Coupling:
    """e is the strength, and at most the half at which they meet. d is Euclidean."""
    pairs = list(zip(local.parameters(), master.parameters(), strict=True))
    d = math.sqrt(sum((own - other).double().square().sum().item() for own, other in pairs))
    if not math.isfinite(d):
        return Coupling(d, 0.0)
    e = min(strength, 0.5)
    for own, other in pairs:
        move = e * (own - other)
        own.sub_(move)
        other.add_(move)
    return Coupling(d, e)


def couple(
    local: nn.Module, master: nn.Module, inputs: Tensor, distance: Distance, strength: float
) -> Coupling:
    """Pull the two together, unless they agree or anything is not finite."""
    with torch.no_grad():
        anchor = master(inputs)
    local.zero_grad()
    (measured := distance(local(inputs), anchor)).backward()  # type: ignore[no-untyped-call]
    pairs = zip(local.parameters(), master.parameters(), strict=True)
    moving = [(own, other, own.grad) for own, other in pairs if own.grad is not None]
    d, square = measured.item(), sum(g.double().square().sum().item() for *_, g in moving)
    if not (math.isfinite(d + square + strength) and d >= _SAME and square > 0):
        return Coupling(d, 0.0)
    e = min(strength / d, d / (2 * square))
    with torch.no_grad():
        for own, other, g in moving:
            own.sub_(e * g)
            other.add_(e * g)
    return Coupling(d, e)
