"""The shape of the Q-function, and the parameters that every projector starts from."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fqi.mdp import MDP
from fqi.registry import Part, Registry
from fqi.widths import check_arch_name, check_size, parse_widths

# A torch state dict in NumPy: "0.weight" (outputs, inputs), "0.bias", "2.weight", ...
Parameters = dict[str, NDArray[Any]]

NETWORKS = Registry("arch", "fqi.learning.networks", {})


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
