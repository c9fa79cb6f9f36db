"""Which projector a run gets: a fixed rule on its settings, never a timing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from fqi.fitted.architecture import Architecture, Parameters
from fqi.fitted.projectors.base import Projector
from fqi.fitted.projectors.fused import FusedProjector
from fqi.fitted.projectors.least_squares import LeastSquaresProjector
from fqi.fitted.projectors.scaled import scaled
from fqi.fitted.settings import Settings
from fqi.fitted.slot import Slot
from fqi.registry import Part

if TYPE_CHECKING:
    from fqi.fitted.plan import Plan


def choose_backend(settings: Settings, arch: Architecture, loss: Part) -> str:
    """The backend's name: fused or torch; or numpy for lstsq, which takes no gradient steps."""
    needs_torch = {}
    if settings.device != "cpu":
        needs_torch["device"] = settings.device
    if not is_squared_error(loss):
        needs_torch["loss"] = loss.name
    if settings.optimizer == "lstsq":
        if not arch.is_linear:
            raise ValueError(f"optimizer 'lstsq' needs arch tabular or linear, not {arch.name!r}")
        for name, value in needs_torch.items():
            wanted = "cpu" if name == "device" else "mse"
            raise ValueError(f"optimizer 'lstsq' needs {name} {wanted!r}, not {value!r}")
        return "numpy"
    if arch.module:
        needs_torch["arch"] = arch.name
    if needs_torch and settings.backend == "fused":
        name, value = needs_torch.popitem()
        raise ValueError(f"{name} {value!r} needs backend 'torch' or 'auto', not 'fused'")
    return "torch" if needs_torch or settings.backend == "torch" else "fused"


def is_squared_error(loss: Part) -> bool:
    """Whether it is fqi.losses.mse, by name or in person. Finding out imports nothing."""
    source = loss.source
    location = source if isinstance(source, str) else f"{source.__module__}:{loss.name}"
    return location == "fqi.losses:mse" and not loss.arguments


@contextmanager
def make_projector(
    plan: "Plan",
    rng: np.random.Generator,
    loss: Slot | None = None,
    *,
    unlike: Parameters | None = None,
) -> Iterator[Projector]:
    """A freshly initialised projector. Torch is imported only if it is the backend.

    A user's module never starts from the parameters `unlike`, which are another estimator's.
    """
    mdp, arch, settings, scale = plan.mdp, plan.arch, plan.settings, plan.value_scale
    if plan.backend == "numpy":
        yield scaled(LeastSquaresProjector(mdp, arch, rng), scale)
    elif plan.backend == "fused":
        network = FusedProjector(
            mdp, arch, rng, optimizer=settings.optimizer, lr=settings.lr, threads=plan.threads
        )
        yield scaled(network, scale)
    else:
        from fqi.fitted.projectors.reference import TorchProjector
        from fqi.learning.devices import using_threads

        with using_threads(1):
            reference = TorchProjector(mdp, arch, rng, settings, loss, value_scale=scale)
            if unlike is not None:
                reference.move_away_from(unlike)
            yield scaled(reference, scale)
