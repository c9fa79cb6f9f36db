"""Everything that defines one run. The command line's flags and help come from these fields."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, Interval, unknown_name
from fqi.envs import Source
from fqi.mdp import DISCOUNTS, HORIZONS

Check = Callable[[str, Any], Any]
NameOrObject = str | Callable[..., Any]

_MIN_PROJECT_STEPS = 10
_SEEDS, _STEPS = Interval(0, 2**63), Interval(0, 10**9)


def _setting(default: Any, description: str, check: Check | None = None) -> Any:
    return field(default=default, metadata={"help": description, "check": check})


def _one_of(*choices: str) -> Check:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise unknown_name(name, str(value), choices)
        return value

    return check


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one run of fitted Q-iteration. docs/sweeps.md describes each."""

    # A run's folder is named after the settings that differ from these defaults. Changing a
    # default would therefore give an old folder a new meaning.
    env: Source = _setting("grid16randomobs", "a suite name, a .npz file or my.py:make")
    wscheme: NameOrObject = _setting("none", "the weighting scheme: see `fqi list`")
    arch: NameOrObject = _setting("64x64", "hidden widths, tabular, linear or my.py:Net")
    seed: int = _setting(0, "seeds the network and the scheme, not the env", _SEEDS.integer)
    iterations: int = _setting(300, "backups, each followed by a projection", COUNT.integer)
    ent_wt: float = _setting(0.1, "the entropy weight; 0 gives the hard max", NON_NEGATIVE.number)
    discount: float | None = _setting(None, "by default the MDP's own, else 0.95", DISCOUNTS.number)
    horizon: int | None = _setting(None, "by default the MDP's own, else 100", HORIZONS.integer)

    n_steps: int = _setting(1, "backups in each target", COUNT.integer)
    smooth_target_tau: float = _setting(
        1.0, "the target becomes tau * target + (1 - tau) * Q", Interval(0, 1, True).number
    )
    max_q: float = _setting(1e5, "Q is clipped to plus or minus this", POSITIVE.number)
    visitation_discount: float = _setting(
        1.0, "step t of an episode counts this to the power t in the weights", FRACTION.number
    )
    weight_states_only: bool = _setting(False, "spread a state's weight over its actions", _switch)

    optimizer: str = _setting(
        "adam", "adam, sgd, or lstsq (tabular and linear only)", _one_of("adam", "sgd", "lstsq")
    )
    lr: float = _setting(5e-3, "the learning rate", POSITIVE.number)
    stop: str = _setting(
        "tolerance", "what ends a projection early: tolerance or none", _one_of("tolerance", "none")
    )
    min_project_steps: int = _setting(
        _MIN_PROJECT_STEPS, "steps before the stopping rule applies", _STEPS.integer
    )
    max_project_steps: int = _setting(300, "the most steps in a projection", COUNT.integer)
    atol: float = _setting(1e-8, "tolerance: stop at this loss", NON_NEGATIVE.number)
    rtol: float = _setting(1e-5, "tolerance: stop at this relative change", NON_NEGATIVE.number)
    backend: str = _setting(
        "auto", "fused, torch, or auto (fused where it can)", _one_of("auto", "fused", "torch")
    )
    device: str = _setting("cpu", "the torch device, such as cuda")

    log_proj_qstar: bool = _setting(False, "fit a network to Q*, and log the gaps to it", _switch)
    snapshot_every: int = _setting(
        0, "keep Q, target and weights every so many iterations", _STEPS.integer
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, check = getattr(self, setting.name), setting.metadata["check"]
            if check and not (value is None and setting.default is None):
                object.__setattr__(self, setting.name, check(setting.name, value))
        # The default minimum gives way to a lower maximum. One that was asked for is a conflict.
        if self.min_project_steps > max(self.max_project_steps, _MIN_PROJECT_STEPS):
            raise ValueError(
                f"min_project_steps ({self.min_project_steps}) must not exceed "
                f"max_project_steps ({self.max_project_steps})"
            )
