"""The interface between the loop and a network with its optimiser."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fqi.fitted.architecture import Parameters
from fqi.fitted.stopping import Monitor
from fqi.mdp import Table


class Projector(Protocol):
    """A Q-function and the means to fit it."""

    def fit(self, target: Table, weights: Table, steps: int, monitor: Monitor) -> None:
        """Take up to `steps` optimiser steps, or until the monitor has stopped."""

    def q(self) -> Table:
        """The network's output on every state."""

    def hidden(self) -> Any:
        """What the last layer takes in, a row per state. It is sparse if it is one-hot."""

    def parameters(self) -> Parameters:
        """A copy of the parameters."""


def feature_matrix(features: NDArray[np.float32] | None, num_states: int) -> Any:
    """The features as a matrix: a sparse identity if they are one-hot."""
    if features is not None:
        return features.astype(np.float64)
    from scipy import sparse

    return sparse.eye_array(num_states, format="csr")
