"""Settings with their names resolved and checked: all that can be wrong before a run starts."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from fqi.envs import load_mdp
from fqi.envs.datasets import dataset_file, read_dataset
from fqi.envs.features import FEATURES
from fqi.fitted.architecture import Architecture, parse_architecture
from fqi.fitted.catalog import DATA, DIAGNOSTICS, LOSSES, OPERATORS, SCHEMES, STOPS
from fqi.fitted.projectors import choose_backend
from fqi.fitted.settings import Settings
from fqi.mdp import MDP
from fqi.mdp.samples import Samples
from fqi.oracle import Oracle
from fqi.registry import Part

Cache = dict[tuple[Any, ...], Any]


@dataclass(frozen=True)
class Plan:
    """What a run needs. It holds none of a run's state."""

    settings: Settings
    mdp: MDP
    oracle: Oracle
    arch: Architecture
    backend: str
    features: Part
    operator: Part
    data: Part
    scheme: Part
    loss: Part
    stop: Part
    diagnostics: tuple[Part, ...]
    threads: int = 1  # of the fused projector and its duel, where they change no bit

    @property
    def parts(self) -> list[Part]:
        """The pluggable parts. The `kind` of each is the name of its setting."""
        single = [self.arch.module, self.features, self.operator, self.data, self.scheme]
        return [part for part in (*single, self.loss, self.stop, *self.diagnostics) if part]


def make_plan(settings: Settings, cache: Cache | None = None) -> Plan:
    """Resolve the settings. Plans that share a `cache` load and solve each MDP and file once."""
    cache = {} if cache is None else cache
    arch, loss = parse_architecture(settings.arch), LOSSES.resolve(settings.loss)
    operator, features = OPERATORS.resolve(settings.operator), FEATURES.resolve(settings.features)
    scheme, stop = SCHEMES.resolve(settings.wscheme), STOPS.resolve(settings.stop)
    diagnostics = tuple(map(DIAGNOSTICS.resolve, settings.diagnostic or ()))  # type: ignore[arg-type]
    backend = choose_backend(settings, arch, loss)
    if operator.has("entropy") and not settings.ent_wt:
        raise ValueError(
            f"operator {operator.name!r} takes the log of a policy, so it needs ent_wt above 0"
        )

    mdp, oracle = _solved_env(settings, features, cache)
    arch.widths(mdp)  # refuses a network that is too large
    data = _data(settings, mdp, cache)
    if settings.n_steps > 1 and not data.has("exact"):
        raise ValueError(
            f"n_steps {settings.n_steps} needs data 'exact': "
            f"a sample of {data.name!r} holds a single transition"
        )
    if (size := np.abs(oracle.q_star).max()) > settings.max_q:
        warnings.warn(
            f"Q* reaches {size:.3g}, but Q is clipped to {settings.max_q:g}; raise --max-q",
            stacklevel=3,
        )
    return Plan(
        settings,
        mdp,
        oracle,
        arch,
        backend,
        features,
        operator,
        data,
        scheme,
        loss,
        stop,
        diagnostics,
    )


def _solved_env(settings: Settings, features: Part, cache: Cache) -> tuple[MDP, Oracle]:
    env = settings.env if isinstance(settings.env, str) else id(settings.env)
    key = env, settings.discount, settings.horizon, settings.ent_wt, features.name
    if key not in cache:
        mdp = load_mdp(
            settings.env, settings.discount, settings.horizon, features=settings.features
        )
        prefix = f"{env}: " if isinstance(env, str) else ""
        try:
            oracle = Oracle(mdp, settings.ent_wt)
        except ValueError as error:
            raise ValueError(f"{prefix}{error}") from None
        for caveat in oracle.caveats:
            warnings.warn(prefix + caveat, stacklevel=4)
        cache[key] = mdp, oracle
    return cache[key]  # type: ignore[no-any-return]


def _data(settings: Settings, mdp: MDP, cache: Cache) -> Part:
    """A source by name, or one that hands out a given data set."""
    if isinstance(settings.data, Samples):
        settings.data._check_against(mdp)
        settings.data._check_possible(mdp)
        name, samples = "samples", settings.data.merged()
    elif dataset_file(settings.data):
        name = str(settings.data)
        if (mdp, name) not in cache:
            cache[mdp, name] = read_dataset(name, mdp).merged()
        samples = cache[mdp, name]
    else:
        return DATA.resolve(settings.data)
    return Part("data", name, "fqi.fitted.sources:given", {"samples": samples}, traits=())
