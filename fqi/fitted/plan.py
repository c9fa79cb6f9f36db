"""Settings with their names resolved and checked: all that can be wrong before a run starts."""

import warnings
from dataclasses import dataclass

import numpy as np

from fqi.envs import load_mdp
from fqi.fitted.architecture import Architecture, parse_architecture
from fqi.fitted.catalog import SCHEMES
from fqi.fitted.projectors import choose_backend
from fqi.fitted.settings import Settings
from fqi.mdp import MDP
from fqi.oracle import Oracle
from fqi.registry import Part


@dataclass(frozen=True)
class Plan:
    """What a run needs. It holds none of a run's state."""

    settings: Settings
    mdp: MDP
    oracle: Oracle
    scheme: Part
    arch: Architecture
    backend: str

    @property
    def parts(self) -> dict[str, Part]:
        """The pluggable parts, by the name of their setting."""
        return {"wscheme": self.scheme} | ({"arch": self.arch.module} if self.arch.module else {})


def make_plan(settings: Settings, solved: tuple[MDP, Oracle] | None = None) -> Plan:
    """Resolve the settings. `solved` saves repeating `solve_env` for them."""
    scheme, arch = SCHEMES.resolve(settings.wscheme), parse_architecture(settings.arch)
    backend = choose_backend(settings, arch)
    mdp, oracle = solved or solve_env(settings)
    arch.widths(mdp)  # refuses a network that is too large
    if (size := np.abs(oracle.q_star).max()) > settings.max_q:
        warnings.warn(
            f"Q* reaches {size:.3g}, but Q is clipped to {settings.max_q:g}; raise --max-q",
            stacklevel=3,
        )
    return Plan(settings, mdp, oracle, scheme, arch, backend)


def solve_env(settings: Settings) -> tuple[MDP, Oracle]:
    """The MDP and its exact answers. They depend on env, discount, horizon and ent_wt alone."""
    mdp = load_mdp(settings.env, settings.discount, settings.horizon)
    prefix = f"{settings.env}: " if isinstance(settings.env, str) else ""
    try:
        oracle = Oracle(mdp, settings.ent_wt)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None
    for caveat in oracle.caveats:
        warnings.warn(prefix + caveat, stacklevel=4)
    return mdp, oracle
