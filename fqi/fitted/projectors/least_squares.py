"""The closed-form projector, in float64: θ_a ← θ_a + (√W_a Φ)⁺ √W_a (Y_a - Φ θ_a).

The pseudo-inverse gives the shortest step to a minimum, so the directions that the weights leave
undetermined stay where they were.
"""

from typing import Any

import numpy as np

from fqi.fitted.architecture import Architecture, Parameters
from fqi.fitted.projectors.base import feature_matrix
from fqi.fitted.stopping import Monitor
from fqi.mdp import MDP, Table


class LeastSquaresProjector:
    """A table or a linear map. One solve counts as one step, and ends the projection."""

    def __init__(self, mdp: MDP, arch: Architecture, rng: np.random.Generator) -> None:
        features = arch.features(mdp)
        self._features = None if features is None else features.astype(np.float64)
        self._theta = arch.draw(mdp, rng)["0.weight"].T.astype(np.float64, order="C")  # (D, A)

    def fit(self, target: Table, weights: Table, steps: int, monitor: Monitor) -> None:
        residual = target - self.q()
        monitor.record(float((weights * residual**2).sum()))
        monitor.stopped = True
        if self._features is None:
            np.copyto(self._theta, target, where=weights > 0)
            return
        for a, root in enumerate(np.sqrt(weights).T):
            design = root[:, None] * self._features
            self._theta[:, a] += np.linalg.lstsq(design, root * residual[:, a])[0]

    def q(self) -> Table:
        return self._theta.copy() if self._features is None else self._features @ self._theta

    def hidden(self) -> Any:
        if self._features is None:
            return feature_matrix(None, len(self._theta))
        return self._features.copy()

    def parameters(self) -> Parameters:
        return {"0.weight": self._theta.T.copy()}
