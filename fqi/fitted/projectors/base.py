"""The interface between the loop and a network with its optimiser."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fqi.fitted.architecture import Parameters
from fqi.mdp import Table
from fqi.mdp.samples import Indices, Numbers


class Batch(NamedTuple):
    """Row i asks for Q(state[i], action[i]) to be target[i]. Each field is (N,)."""

    state: Indices
    action: Indices
    target: Numbers
    weight: Numbers


def batch_of_tables(target: Table, weights: Table) -> Batch:
    """A row for each pair that has weight."""
    state, action = np.divmod(np.flatnonzero(weights), weights.shape[1])
    return Batch(state, action, target[state, action], weights[state, action])


@dataclass
class Monitor:
    """One projection's progress. It outlives refreshes of the weights, which restart nothing.

    After `min_steps`, the projection stops at a loss of at most `atol`, or at one that changed by
    at most `rtol` of the last. The defaults never stop it. A loss that is not finite always does.
    Tolerance in _core/network/mlp.hpp applies the same rule to these fields.
    """

    atol: float = -math.inf
    rtol: float = -math.inf
    min_steps: int = 0
    steps: int = 0
    loss: float = math.nan
    stopped: bool = False

    def record(self, loss: float) -> None:
        """Count a step, whose loss was measured before its update."""
        previous, self.loss = self.loss, loss
        self.steps += 1
        settled = loss <= self.atol or abs(loss - previous) <= self.rtol * previous
        self.stopped = not math.isfinite(loss) or (settled and self.steps >= self.min_steps)


class Projector(Protocol):
    """A Q-function and the means to fit it."""

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        """Take up to `steps` optimiser steps, or until the monitor has stopped.

        Each step is on the whole batch, or on the rows in its line of `draws`, (steps, B).
        """

    def save(self) -> None:
        """Remember the parameters and the optimiser's state."""

    def restore(self) -> None:
        """Go back to what was last saved."""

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
