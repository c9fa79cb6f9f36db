"""The paper's nine claims, each with the effects that decide it.

A check names the range in which the claim puts an effect. It holds if the effect's 95% interval
lies inside that range, and fails if the interval lies outside. A claim holds if all of its checks
do, and fails if any does. These checks were fixed before the studies first ran: to change one after
seeing its verdict is to lose the meaning of its interval.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fqi.analysis.statistics import Estimate
from fqi.studies.effects import Effect, correlation, difference, mean, share, slope

HOLDS, FAILS, INCONCLUSIVE = "holds", "fails", "inconclusive"


@dataclass(frozen=True)
class Check:
    """`among` names a column of the runs' table, which is true for those that count."""

    what: str
    effect: Effect
    above: float = -math.inf
    below: float = math.inf
    among: str | None = None

    def verdict(self, found: Estimate) -> str:
        if self.above < found.low and found.high < self.below:
            return HOLDS
        return FAILS if found.high <= self.above or found.low >= self.below else INCONCLUSIVE


@dataclass(frozen=True)
class Claim:
    statement: str
    study: str
    checks: tuple[Check, ...]


def overall(verdicts: Iterable[str]) -> str:
    """A claim's verdict, from those of its checks."""
    return min(verdicts, key=(FAILS, INCONCLUSIVE, HOLDS).index)


def _gain(setting: str, first: object, second: object) -> Effect:
    return difference("return", setting, first, second)


# With a smaller τ, the short presets would compare too few backups with enough.
_SMOOTHING = _gain("smooth_target_tau", 0.5, 1)

CLAIMS = (
    Claim(
        "Return rises with width, and small networks end far from their best fit",
        "architectures",
        (
            Check("return per doubling of width", slope("return", "width"), 0, among="network"),
            Check("log2 of error over best fit's, narrowest", mean("excess"), 1, among="narrowest"),
        ),
    ),
    Claim(
        "Divergence is rare",
        "architectures",
        (
            Check(
                "share of exact, uniform runs",
                share("status", ["diverged"]),
                below=0.05,
                among="network",
            ),
        ),
    ),
    Claim(
        "More samples give higher return and lower validation loss",
        "samples",
        (
            Check("return per doubling of samples", slope("return", "num_samples"), 0),
            Check("log10 loss per doubling of samples", slope("log_loss", "num_samples"), below=0),
        ),
    ),
    Claim(
        "Replay lowers the on-policy validation loss",
        "replay",
        (
            Check(
                "log10 loss, replay - sampled",
                difference("log_loss", "data", "replay", "sampled"),
                below=0,
            ),
        ),
    ),
    Claim(
        "Too many gradient steps per sample hurt",
        "gradient_steps",
        (Check("return, 8 steps per sample - 1", _gain("max_project_steps", 256, 32), below=0),),
    ),
    Claim(
        "Oracle early stopping beats none",
        "stopping",
        tuple(
            Check(f"return, {rule} - none", _gain("stop", rule, "none"), 0)
            for rule in ("validation", "oracle_return")
        ),
    ),
    Claim(
        "Distribution shift hardly correlates with return",
        "weighting",
        (Check("rank correlation of shift and return", correlation("shift", "return"), -0.3, 0.3),),
    ),
    Claim(
        "Broad weights beat on-policy ones, and return rises with their entropy",
        "weighting",
        (
            *(
                Check(f"return, {broad} - {narrow}", _gain("wscheme", broad, narrow), 0)
                for narrow in ("pi", "pi*")
                for broad in ("uniform", "buffer_infinite", "robust_prioritized")
            ),
            Check("rank correlation of entropy and return", correlation("entropy", "return"), 0),
        ),
    ),
    Claim(
        "Smoothed targets help only small networks",
        "smoothing",
        (
            Check("return, tau 0.5 - 1, narrowest", _SMOOTHING, 0, among="narrowest"),
            Check("return, tau 0.5 - 1, widest", _SMOOTHING, below=0.02, among="widest"),
        ),
    ),
)
