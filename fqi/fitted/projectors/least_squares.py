"""The closed-form projector, in float64: θ_a ← θ_a + (√W_a Φ)⁺ √W_a (Y_a - Φ θ_a).

The pseudo-inverse gives the shortest step to a minimum, so the directions that the weights leave
undetermined stay where they were.
"""

from typing import Any

import numpy as np

from fqi.fitted.architecture import Architecture, Parameters
from fqi.fitted.projectors.base import Batch, Monitor, feature_matrix
from fqi.mdp import MDP, Table
from fqi.mdp.samples import Indices


class LeastSquaresProjector:
    """A table or a linear map. One solve, on the whole batch, is one step and the last."""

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
