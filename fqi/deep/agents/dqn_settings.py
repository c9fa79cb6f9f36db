"""DQN's settings. The defaults are those for images."""

from dataclasses import dataclass
from typing import Any

from fqi.checks import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.agents.prioritizing import PRIORITIZED, PrioritySettings
from fqi.deep.buffers.replay import N_STEPS
from fqi.deep.settings import NUMBER, as_input
from fqi.fields import BATCH_SIZES, STEPS, one_of, setting
from fqi.registry import Entry, Registry

_LOSSES = Registry(
    "loss", "fqi.losses", {name: Entry(f"fqi.losses:{name}", name) for name in ("mse", "huber")}
)

_NOISY = "--noisy", lambda settings: settings.noisy
_SCALAR = "--head scalar", lambda settings: settings.head == "scalar"
_DISTRIBUTION = "--head c51 or quantile", lambda settings: settings.head != "scalar"
_C51 = "--head c51", lambda settings: settings.head == "c51"


@dataclass(frozen=True, kw_only=True)
class DQNSettings(PrioritySettings):
    double: bool = setting(False, "the online network picks the next action", switch)
    dueling: bool = setting(False, "Q = V + A - mean A", switch)
    noisy: bool = setting(False, "dense layers with learned noise", switch)
    noisy_sigma: float = setting(
        0.1, "σ₀: the noise starts at σ₀ / √inputs", POSITIVE.number, only_with=_NOISY
    )
    n_steps: int = setting(1, "rewards before the bootstrap", N_STEPS.integer)
    head: str = setting("scalar", "scalar, c51 or quantile", one_of("scalar", "c51", "quantile"))
    loss: Any = as_input(
        _LOSSES.resolve, setting("mse", "mse, huber or my.py:f", only_with=_SCALAR)
    )
    atoms: int = setting(
        51, "atoms or quantiles", Interval(2, 1000).integer, only_with=_DISTRIBUTION
    )
    v_min: float | None = setting(
        None, "the lowest atom; by default below all returns", NUMBER.number, only_with=_C51
    )
    v_max: float | None = setting(None, "the highest atom", NUMBER.number, only_with=_C51)

    priority: str | None = setting(
        None,
        "error for |Q - y|, or loss; by default error for a scalar head, and loss for the others",
        one_of("loss", "error"),
        only_with=PRIORITIZED,
    )

    lr: float = setting(1e-4, "Adam's learning rate", POSITIVE.number)
    optimizer_eps: float = setting(1.5e-4, "added to Adam's denominator", POSITIVE.number)
    max_grad_norm: float = setting(10.0, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    batch_size: int = setting(32, "transitions in an update", BATCH_SIZES.integer)
    buffer_size: int = setting(100_000, "the newest steps to keep", COUNT.integer)
    warmup_steps: int = setting(10_000, "steps before the first update", STEPS.integer)
    update_period_steps: int = setting(4, "steps per update", COUNT.integer)
    target_period_updates: int = setting(1000, "updates per copy to the target", COUNT.integer)
    epsilon_start: float | None = setting(
        None, "the first share of random actions; on images 1, or 0 with --noisy", FRACTION.number
    )
    epsilon_end: float | None = setting(
        None, "the last such share; on images 0.02, or 0 with --noisy", FRACTION.number
    )
    epsilon_steps: int = setting(100_000, "steps from the one to the other", COUNT.integer)
