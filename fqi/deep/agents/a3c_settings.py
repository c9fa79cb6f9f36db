"""A3C's settings. The defaults are those for images."""

from dataclasses import dataclass
from typing import Any

from fqi.checks import FRACTION, NON_NEGATIVE, POSITIVE, Interval
from fqi.deep.processes import PROCESSES
from fqi.deep.replay import N_STEPS
from fqi.deep.settings import Settings
from fqi.fields import BATCH_SIZES, STEPS, setting

_DEMO = "--demonstrations", lambda settings: settings.demonstrations is not None


@dataclass(frozen=True, kw_only=True)
class A3CSettings(Settings):
    processes: int = setting(4, "that play, each with --num-envs environments", PROCESSES.integer)
    micro_batch_size: int = setting(32, "samples behind a process's message", BATCH_SIZES.integer)
    micro_batches: int = setting(4, "messages in an update", Interval(1, 10**4).integer)
    n_steps: int = setting(4, "rewards in a return", N_STEPS.integer)
    ent_wt: float = setting(0.01, "the weight of the entropy bonus", NON_NEGATIVE.number)
    max_grad_norm: float = setting(0.1, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    lr: float = setting(1e-3, "Adam's learning rate", POSITIVE.number)
    optimizer_eps: float = setting(1e-3, "added to Adam's denominator", POSITIVE.number)

    demonstrations: Any = setting(None, "a file of trajectories to imitate")
    demo_batch_size: int = setting(
        16, "actions in an imitation step", BATCH_SIZES.integer, only_with=_DEMO
    )
    demo_prob: float = setting(
        0.5, "the chance of such a step at each update", FRACTION.number, only_with=_DEMO
    )
    demo_steps: int = setting(50_000, "steps for which that holds", STEPS.integer, only_with=_DEMO)
    demo_late_prob: float = setting(0.01, "the chance after them", FRACTION.number, only_with=_DEMO)
