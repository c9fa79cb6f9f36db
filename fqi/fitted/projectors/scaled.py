"""A projector that works in units of `value_scale`: Q = scale · network(s).

Adam moves a parameter by about its learning rate in each step, whatever the size of the error. In
these units the same steps, first parameters and tolerances suit rewards of any size.
"""

from typing import Any

import numpy as np

from fqi.fitted.architecture import Parameters
from fqi.fitted.projectors.base import Batch, Monitor, Projector
from fqi.mdp import Table
from fqi.mdp.samples import Indices, Numbers


class ScaledProjector:
    """Targets and Q are in the MDP's units. The monitor's loss and the parameters are not."""

    def __init__(self, network: Projector, scale: float) -> None:
        self._network, self._scale = network, scale
        self.module = getattr(network, "module", None)

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        target = _without_noise(batch.target / self._scale)
        self._network.fit(batch._replace(target=target), steps, monitor, draws)

    def save(self) -> None:
        self._network.save()

    def restore(self) -> None:
        self._network.restore()

    def q(self) -> Table:
        return self._scale * self._network.q()

    def hidden(self) -> Any:
        return self._network.hidden()

    def parameters(self) -> Parameters:
        return self._network.parameters()


def _without_noise(target: Numbers) -> Numbers:
    """Rounded to 40 bits, which drops what the change of units did to the last few.

    γ times a float32 often lies exactly between two float32 numbers. Those last bits would then
    pick one, and training would blow that up into another run for each scale of the rewards.
    """
    mantissa, exponent = np.frexp(target)
    rounded: Numbers = np.ldexp(np.rint(mantissa * 2.0**40), exponent - 40)
    return rounded


def scaled(network: Projector, scale: float) -> Projector:
    """The network itself, if the scale is 1."""
    return network if scale == 1 else ScaledProjector(network, scale)
