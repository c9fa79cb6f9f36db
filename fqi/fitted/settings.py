"""Everything that defines one run. The command line's flags and help come from these fields."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, Interval, switch, unknown_name
from fqi.envs import Source
from fqi.mdp import DISCOUNTS, HORIZONS
from fqi.mdp.samples import Samples

Check = Callable[[str, Any], Any]
NameOrObject = str | Callable[..., Any]

_MIN_PROJECT_STEPS = 10
_SEEDS, _STEPS = Interval(0, 2**63), Interval(0, 10**9)
SAMPLE_COUNTS, _BATCH_SIZES = Interval(1, 10**7), Interval(1, 10**6)


def _setting(default: Any, description: str, check: Check | None = None) -> Any:
    return field(default=default, metadata={"help": description, "check": check})


def _one_of(*choices: str) -> Check:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise unknown_name(name, str(value), choices)
        return value

    return check


def _sampling_policy(name: str, value: object) -> object:
    check = _one_of("pi", "pi*", "random", "adversarial")
    return check(name, "pi*" if value == "pi_star" else value)


def _several(name: str, value: object) -> tuple[object, ...] | None:
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(listed) or None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one run of fitted Q-iteration. docs/sweeps.md describes each."""

    # A run's folder is named after the settings that differ from these defaults. Changing a
    # default would therefore give an old folder a new meaning.
    env: Source = _setting("grid16randomobs", "a suite name, a .npz file or my.py:make")
    wscheme: NameOrObject = _setting("none", "the weighting scheme: see `fqi list`")
    arch: NameOrObject = _setting("64x64", "hidden widths, tabular, linear or my.py:Net")
    features: NameOrObject = _setting("own", "the MDP's own, onehot, random, smooth or my.py:f")
    seed: int = _setting(0, "seeds everything but the env and its features", _SEEDS.integer)
    iterations: int = _setting(300, "backups, each followed by a projection", COUNT.integer)
    ent_wt: float = _setting(0.1, "the entropy weight; 0 gives the hard max", NON_NEGATIVE.number)
    discount: float | None = _setting(None, "by default the MDP's own, else 0.95", DISCOUNTS.number)
    horizon: int | None = _setting(None, "by default the MDP's own, else 100", HORIZONS.integer)

    data: NameOrObject | os.PathLike[str] | Samples = _setting(
        "exact", "exact, sampled, replay, offline, a .csv or .npz of transitions, or my.py:f"
    )
    num_samples: int = _setting(32, "new samples in each iteration", SAMPLE_COUNTS.integer)
    sampling_policy: str = _setting("pi", "pi, pi*, random or adversarial", _sampling_policy)
    batch_size: int = _setting(128, "replay: samples in each step", _BATCH_SIZES.integer)
    buffer_size: int | None = _setting(
        None, "replay: the newest samples to keep; by default all", SAMPLE_COUNTS.integer
    )

    operator: NameOrObject = _setting("bellman", "bellman, munchausen, double or my.py:f")
    n_steps: int = _setting(1, "backups in each target", COUNT.integer)
    smooth_target_tau: float = _setting(
        1.0, "the target becomes tau * target + (1 - tau) * Q", Interval(0, 1, True).number
    )
    max_q: float = _setting(1e5, "Q is clipped to plus or minus this", POSITIVE.number)
    visitation_discount: float = _setting(
        1.0, "step t of an episode counts this to the power t in the weights", FRACTION.number
    )
    weight_states_only: bool = _setting(False, "spread a state's weight over its actions", switch)

    loss: NameOrObject = _setting("mse", "mse, huber, cql or my.py:f")
    optimizer: str = _setting(
        "adam", "adam, sgd, or lstsq (tabular and linear only)", _one_of("adam", "sgd", "lstsq")
    )
    lr: float = _setting(5e-3, "the learning rate", POSITIVE.number)
    stop: NameOrObject = _setting(
        "tolerance", "tolerance, none, validation, oracle_return or my.py:f"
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

    diagnostic: NameOrObject | Sequence[NameOrObject] | None = _setting(
        None, "more columns: effective_rank, policy_churn, my.py:f; all go in each run", _several
    )
    log_proj_qstar: bool = _setting(False, "fit a network to Q*, and log the gaps to it", switch)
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
