"""The settings of the elastic actor-critic."""

from dataclasses import dataclass

from fqi.checks import COUNT, NON_NEGATIVE, POSITIVE, Interval, switch
from fqi.deep.runner.processes import PROCESSES
from fqi.deep.settings import Settings
from fqi.fields import BATCH_SIZES, one_of, setting


@dataclass(frozen=True, kw_only=True)
class ElasticSettings(Settings):
    processes: int = setting(3, "that learn, each with its networks and replay", PROCESSES.integer)
    optimizer: str = setting("adam", "adam or sgd", one_of("adam", "sgd"))
    lr: float = setting(3e-4, "the learning rate", POSITIVE.number)
    ent_wt: float = setting(0.1, "the weight of the entropy bonus", NON_NEGATIVE.number)
    normalize_returns: bool = setting(True, "measure errors in the returns' deviation", switch)
    anneal: bool = setting(True, "the learning rate and --ent-wt fall over the run", switch)
    batch_size: int = setting(64, "transitions in an update", BATCH_SIZES.integer)
    buffer_size: int = setting(2000, "transitions in each process's replay", COUNT.integer)

    coupling_period_steps: int = setting(
        8, "steps of each env between a process's couplings", Interval(1, 10**4).integer
    )
    elasticity: float = setting(
        1000.0, "the strength of a coupling; 0 is none", NON_NEGATIVE.number
    )
    distance: str = setting(
        "weights", "weights, or between the outputs: max or kl", one_of("weights", "max", "kl")
    )

    residual_gradient: bool = setting(False, "the critic also differentiates V(s')", switch)
    uncorrected_replay: bool = setting(False, "the actor uses no importance weights", switch)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size <= self.batch_size:
            raise ValueError(
                f"buffer_size ({self.buffer_size}) must exceed batch_size ({self.batch_size}), "
                "or nothing would be learned"
            )
