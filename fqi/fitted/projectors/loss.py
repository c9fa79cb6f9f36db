"""Between a loss and the torch projector: what it is given, and what it must return."""

from collections.abc import Callable

import torch
from torch import Tensor

from fqi import losses
from fqi.fitted.slot import Slot
from fqi.registry import parameters_of


def checked_loss(loss: Slot) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function of the prediction, (B,), the target, (B,), and all actions' values, (B, A)."""
    takes_q = "q" in list(parameters_of(getattr(loss.instance, "forward", loss.instance)))[2:]

    def per_sample(prediction: Tensor, target: Tensor, q: Tensor) -> Tensor:
        with loss.blamed():
            answer = loss.instance(prediction, target, **({"q": q} if takes_q else {}))
            return losses.checked_per_sample(answer, prediction)

    return per_sample


def suits_unit_values(loss: Slot) -> bool:
    """Whether it is one of fqi's with no argument given. Their defaults are for rewards near 1."""
    return any(loss.instance is it for it in (losses.huber, losses.cql, losses.square_or_abs))


def try_loss(loss: Slot) -> None:
    """Call the loss on one sample."""
    q = torch.zeros(1, 1, requires_grad=True)
    checked_loss(loss)(q[:, 0], torch.zeros(1), q)
