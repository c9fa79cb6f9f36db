"""The settings of prioritized replay, for the agents that have it."""

from dataclasses import dataclass

from fqi.checks import COUNT, FRACTION, switch
from fqi.deep.settings import Settings
from fqi.fields import setting

PRIORITIZED = "--prioritized", lambda settings: settings.prioritized


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(Settings):
    prioritized: bool = setting(False, "replay by priority", switch)
    priority_alpha: float = setting(
        0.6, "the exponent of priorities", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta: float = setting(
        0.4, "the first exponent of the weights", FRACTION.number, only_with=PRIORITIZED
    )
    priority_beta_steps: int = setting(
        100_000, "steps in which that rises to 1", COUNT.integer, only_with=PRIORITIZED
    )
