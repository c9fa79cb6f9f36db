"""Which projector a run gets: a fixed rule on its settings, never a timing."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fqi.fitted.architecture import Architecture
from fqi.fitted.projectors.base import Projector
from fqi.fitted.projectors.fused import FusedProjector
from fqi.fitted.projectors.least_squares import LeastSquaresProjector
from fqi.fitted.settings import Settings
from fqi.mdp import MDP


def choose_backend(settings: Settings, arch: Architecture) -> str:
    """ "fused" or "torch"; or "numpy" for lstsq, which takes no gradient steps."""
    if settings.optimizer == "lstsq":
        if not arch.is_linear:
            raise ValueError(f"optimizer 'lstsq' needs arch tabular or linear, not {arch.name!r}")
        if settings.device != "cpu":
            raise ValueError(f"optimizer 'lstsq' runs on device 'cpu', not {settings.device!r}")
        return "numpy"
    needs_torch = {"arch": arch.module and arch.name, "device": settings.device}
    needs_torch = {name: x for name, x in needs_torch.items() if x and x != "cpu"}
    if needs_torch and settings.backend == "fused":
        name, value = needs_torch.popitem()
        raise ValueError(f"{name} {value!r} needs backend 'torch' or 'auto', not 'fused'")
    return "torch" if needs_torch or settings.backend == "torch" else "fused"


@contextmanager
def make_projector(
    settings: Settings, mdp: MDP, arch: Architecture, rng: np.random.Generator
) -> Iterator[Projector]:
    """A freshly initialised projector. Torch is imported only if it is the backend."""
    backend = choose_backend(settings, arch)
    if backend == "numpy":
        yield LeastSquaresProjector(mdp, arch, rng)
    elif backend == "fused":
        yield FusedProjector(mdp, arch, rng, optimizer=settings.optimizer, lr=settings.lr)
    else:
        from fqi.fitted.projectors.reference import TorchProjector, one_thread

        with one_thread():
            yield TorchProjector(
                mdp, arch, rng, optimizer=settings.optimizer, lr=settings.lr, device=settings.device
            )
