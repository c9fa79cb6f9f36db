"""Projectors: a network with its optimiser, which minimises Σ w loss(Q_θ(s,a), y).

The parameters and the optimiser's state carry over between calls. The fused and the closed-form
projector are here. The reference, which takes any module and loss, is in torch_projector.py.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fqi import _core
from fqi.learning.widths import check_arch_name, check_size, parse_widths
from fqi.mdp import MDP, Table
from fqi.mdp.samples import Indices, Numbers
from fqi.registry import Part, Registry

# A torch state dict in NumPy: "0.weight" (outputs, inputs), "0.bias", "2.weight", ...
Parameters = dict[str, NDArray[Any]]

NETWORKS = Registry("arch", "fqi.networks", {})


@dataclass(frozen=True)
class Architecture:
    """A table, a linear map, a ReLU MLP, or a user's torch module."""

    name: str
    hidden: tuple[int, ...] = ()
    module: Part | None = None

    @property
    def is_linear(self) -> bool:
        return not self.hidden and not self.module

    def features(self, mdp: MDP) -> NDArray[np.float32] | None:
        """The network's input, (S, D); None if it is one-hot."""
        return None if self.name == "tabular" else mdp.features

    def widths(self, mdp: MDP) -> list[int]:
        """The sizes of the layers, from the features to the actions."""
        features = self.features(mdp)
        inputs = mdp.num_states if features is None else features.shape[1]
        widths = [inputs, *self.hidden, mdp.num_actions]
        check_size(self.name, widths)
        return widths

    def draw(self, mdp: MDP, rng: np.random.Generator) -> Parameters:
        """Uniform on ±1/√(fan-in), as in torch. Only an MLP has biases."""
        parameters: Parameters = {}
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths(mdp))):
            shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
            for name in shapes if self.hidden else ["weight"]:
                values = rng.uniform(-1, 1, shapes[name]) / np.sqrt(inputs)
                parameters[f"{2 * layer}.{name}"] = values.astype(np.float32)
        return parameters


def scale_output(parameters: Parameters, scale: float) -> Parameters:
    """The parameters of a built-in network whose output is `scale` times as large."""
    last_layer = list(parameters)[-1].partition(".")[0]
    return {
        name: scale * array if name.startswith(f"{last_layer}.") else array
        for name, array in parameters.items()
    }


def parse_architecture(wanted: object) -> Architecture:
    """Read "tabular", "linear" or hidden widths such as "64x64". Anything else is a module."""
    if isinstance(wanted, str):
        name = wanted.strip()
        if name in ("tabular", "linear"):
            return Architecture(name)
        if hidden := parse_widths(name):
            return Architecture("x".join(map(str, hidden)), hidden)
        check_arch_name(name, ["tabular", "linear"], NETWORKS)
    part = NETWORKS.resolve(wanted)
    return Architecture(part.name, module=part)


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
    Tolerance in the kernel applies the same rule to these fields.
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

    module: Any = None  # the torch module, where there is one

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        """Take up to `steps` optimiser steps, or until the monitor has stopped.

        Each step is on the whole batch, or on the rows in its line of `draws`, (steps, B).
        """

    def save(self) -> None:
        """Remember the parameters and the optimiser's state."""

    def restore(self) -> None:
        """Go back to what was last saved."""

    def q(self) -> Table:
        """The network's output on every state, as a new array."""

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


class FusedProjector(Projector):
    """A float32 table, linear map or ReLU MLP, under squared error, with Adam or SGD.

    The kernel does the forward pass, the backward pass and the update, many steps to a call.
    """

    def __init__(
        self,
        mdp: MDP,
        arch: Architecture,
        rng: np.random.Generator,
        *,
        optimizer: str,
        lr: float,
        threads: int = 1,
    ) -> None:
        self._shape = mdp.num_states, mdp.num_actions
        self._features, self._widths = arch.features(mdp), arch.widths(mdp)
        self._network = _core.mlp.FusedNetwork(
            self._features, self._widths, adam=optimizer == "adam", lr=lr, threads=threads
        )
        parameters = arch.draw(mdp, rng)
        for layer, matrix, views in self._blank_layers():
            for name, view in views.items():
                view[...] = parameters[name]
            self._network.write_layer(layer, matrix)

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        self._network.fit(batch, steps, monitor, draws)

    def save(self) -> None:
        self._network.save()

    def restore(self) -> None:
        self._network.restore()

    def q(self) -> Table:
        return self._output(len(self._widths) - 2)

    def hidden(self) -> Any:
        if len(self._widths) == 2:
            return feature_matrix(self._features, self._shape[0])
        return self._output(len(self._widths) - 3)

    def parameters(self) -> Parameters:
        parameters: Parameters = {}
        for layer, matrix, views in self._blank_layers():
            self._network.read_layer(layer, matrix)
            parameters |= {name: view.copy() for name, view in views.items()}
        return parameters

    def _output(self, layer: int) -> NDArray[np.float64]:
        out = np.empty((self._shape[0], self._widths[layer + 1]))
        self._network.evaluate(layer, out)
        return out

    def _blank_layers(self) -> Iterator[tuple[int, NDArray[np.float32], Parameters]]:
        """Each layer's matrix as the kernel has it, with views of it under torch's names."""
        for layer, (inputs, outputs) in enumerate(pairwise(self._widths)):
            matrix = np.zeros((1 + inputs, outputs), dtype=np.float32)
            views: Parameters = {f"{2 * layer}.weight": matrix[1:].T}
            if len(self._widths) > 2:
                views[f"{2 * layer}.bias"] = matrix[0]
            yield layer, matrix, views


class LeastSquaresProjector(Projector):
    """A table or a linear map, in float64: θ_a ← θ_a + (√W_a Φ)⁺ √W_a (Y_a - Φ θ_a).

    One solve, on the whole batch, is one step and the last. The pseudo-inverse gives the shortest
    step to a minimum, so the directions that the weights leave undetermined stay where they were.
    """

    def __init__(self, mdp: MDP, arch: Architecture, rng: np.random.Generator) -> None:
        features = arch.features(mdp)
        self._features = None if features is None else features.astype(np.float64)
        self._theta = arch.draw(mdp, rng)["0.weight"].T.astype(np.float64, order="C")  # (D, A)
        self._saved = self._theta.copy()

    def fit(self, batch: Batch, steps: int, monitor: Monitor, draws: Indices | None = None) -> None:
        q = self.q()
        monitor.record(float(batch.weight @ (batch.target - q[batch.state, batch.action]) ** 2))
        monitor.stopped = True
        # The samples of a pair act as one, at their weighted mean.
        pair = batch.state * q.shape[1] + batch.action
        weights = np.bincount(pair, batch.weight, q.size)
        within_pair = batch.weight / np.where(weights > 0, weights, 1)[pair]
        target = np.bincount(pair, within_pair * batch.target, q.size).reshape(q.shape)
        weights = weights.reshape(q.shape)
        if self._features is None:
            np.copyto(self._theta, target, where=weights > 0)
            return
        for a, root in enumerate(np.sqrt(weights).T):
            design = root[:, None] * self._features
            self._theta[:, a] += np.linalg.lstsq(design, root * (target[:, a] - q[:, a]))[0]

    def save(self) -> None:
        self._saved = self._theta.copy()

    def restore(self) -> None:
        self._theta = self._saved.copy()

    def q(self) -> Table:
        return self._theta.copy() if self._features is None else self._features @ self._theta

    def hidden(self) -> Any:
        if self._features is None:
            return feature_matrix(None, len(self._theta))
        return self._features.copy()

    def parameters(self) -> Parameters:
        return {"0.weight": self._theta.T.copy()}


class ScaledProjector(Projector):
    """A projector that works in units of `value_scale`: Q = scale · network(s).

    Adam moves a parameter by about its learning rate in each step, whatever the size of the error.
    In these units the same steps, first parameters and tolerances suit rewards of any size. Targets
    and Q are in the MDP's units. The monitor's loss and the parameters are not.
    """

    def __init__(self, network: Projector, scale: float) -> None:
        self._network, self._scale = network, scale
        self.module = network.module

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
