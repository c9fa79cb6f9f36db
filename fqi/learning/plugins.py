"""A user's loss and network, which fitted Q-iteration and the deep agents take in the same forms.

loss:     f(prediction, target), or f(prediction, target, q), with a value for each sample
network:  f(num_features, num_actions), a module from (B, D) features to (B, A) values
body:     f(observation_space), a module from observations to (B, F) features, which gets a head
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fqi.registry import parameters_of

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def checked_loss(function: Callable[..., Any]) -> Loss:
    """The loss as a function of the prediction, (B,), the target, (B,), and Q(s,·), (B, A)."""
    parameters = list(parameters_of(getattr(function, "forward", function)))
    takes_q = "q" in parameters[2:]
    return partial(_per_sample, function, takes_q)  # unlike a closure, this pickles with an agent


def _per_sample(
    function: Callable[..., Any], takes_q: bool, prediction: Tensor, target: Tensor, q: Tensor
) -> Tensor:
    answer = function(prediction, target, q=q) if takes_q else function(prediction, target)
    if not isinstance(answer, Tensor) or answer.shape != prediction.shape:
        got = tuple(answer.shape) if isinstance(answer, Tensor) else type(answer).__name__
        raise ValueError(f"it must return a tensor with one value per sample, not {got}")
    if not answer.requires_grad:
        raise ValueError("its result has no gradient; compute it in torch throughout")
    return answer


def is_body(maker: Callable[..., Any]) -> bool:
    """Whether a class or function takes an observation space, and not two sizes."""
    if isinstance(maker, nn.Module):
        return False
    positional = [
        parameter
        for parameter in parameters_of(maker).values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if len(positional) < 2:
        return len(positional) == 1
    first, second = positional[:2]
    if re.search("space|obs", first.name) and not re.search("dim|size|num|n_", first.name):
        return True
    return second.default is not second.empty and not re.search("act|out", second.name)
