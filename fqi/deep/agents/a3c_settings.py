"""A3C's settings. The defaults are those for images."""

from dataclasses import dataclass

from fqi.checks import NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.agents.imitation import ImitationSettings
from fqi.deep.buffers.replay import N_STEPS
from fqi.deep.runner.processes import PROCESSES
from fqi.fields import BATCH_SIZES, setting


@dataclass(frozen=True, kw_only=True)
class A3CSettings(ImitationSettings):
    processes: int = setting(4, "that play, each with --num-envs environments", PROCESSES.integer)
    micro_batch_size: int = setting(32, "samples behind a process's message", BATCH_SIZES.integer)
    micro_batches: int = setting(4, "messages in an update", Interval(1, 10**4).integer)
    n_steps: int = setting(4, "rewards in a return", N_STEPS.integer)
    ent_wt: float = setting(0.01, "the weight of the entropy bonus", NON_NEGATIVE.number)
    max_grad_norm: float = setting(0.1, "clip the gradient to this; 0 never", NON_NEGATIVE.number)
    normalize_returns: bool = setting(False, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(False, "the learning rate and --ent-wt fall over the run", switch)
    lr: float = setting(1e-3, "Adam's learning rate", POSITIVE.number)
    optimizer_eps: float = setting(1e-3, "added to Adam's denominator", POSITIVE.number)
