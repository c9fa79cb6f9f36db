"""What a part of the loop gets to see."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fqi import dp
from fqi.fitted.best_fit import project_q_star
from fqi.fitted.plan import Plan
from fqi.fitted.projectors import Projector
from fqi.logger import Logger
from fqi.mdp import Table


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """One of a run's independent generators: what a scheme draws never moves the network."""
    key = ("network", "sampling", "scheme", "best_fit").index(purpose)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(key,)))


def read_only(table: NDArray[Any]) -> Table:
    """The same array, locked, so that no part can change what another sees."""
    table.flags.writeable = False
    return table


class Context:
    """The state of a run. Tables are read-only, (S, A), and 0 at forbidden pairs.

    What is costly is computed when it is first asked for.
    """

    def __init__(self, plan: Plan, projector: Projector, logger: Logger) -> None:
        self._plan, self._projector = plan, projector
        self.mdp = plan.mdp
        self.settings = plan.settings
        self.ent_wt = plan.settings.ent_wt
        self.q_star = plan.oracle.q_star
        self.logger = logger
        self.rng = random_stream(plan.settings.seed, "scheme")
        self.iteration = 0
        self.fit_step = 0  # gradient steps so far in this projection
        self.data_distribution = read_only(plan.mdp.allowed / plan.mdp.allowed.sum())
        self.previous_weights = self.data_distribution  # the previous projection's last
        self.target = read_only(np.zeros_like(self.q_star))

    @cached_property
    def q(self) -> Table:
        """The network's current output, clipped to ±max_q."""
        return read_only(self._output.clip(-self.settings.max_q, self.settings.max_q))

    @cached_property
    def hidden(self) -> Any:
        """The last hidden layer, a row per state. Without one, the features: sparse if one-hot."""
        return self._projector.hidden()

    @cached_property
    def q_star_proj(self) -> Table:
        """ΠQ*: a separate network of the same shape, fitted to Q*."""
        return read_only(project_q_star(self._plan, random_stream(self.settings.seed, "best_fit")))

    def visitation(self, q: ArrayLike) -> Table:
        """The visitation of the policy of `q`, at the run's ent_wt and visitation_discount."""
        policy = dp.soft_policy(self.mdp, q, self.ent_wt)
        return dp.visitation(self.mdp, policy, self.settings.visitation_discount)

    @cached_property
    def _output(self) -> Table:
        return np.where(self.mdp.allowed, self._projector.q(), 0)

    @cached_property
    def _size(self) -> float:
        """max|Q| before clipping, which is not finite if any of Q is not."""
        return float(np.abs(self._output).max())

    def _network_changed(self) -> None:
        for name in ("q", "hidden", "_output", "_size"):
            vars(self).pop(name, None)
