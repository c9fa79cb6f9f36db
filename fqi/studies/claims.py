"""The paper's nine claims, and how the studies' runs decide them.

1. `measure` turns each run's log into a few numbers.
2. An effect, such as a difference or a slope, turns those into an estimate with a 95% interval.
3. A check names the range in which a claim puts an effect. It holds if the interval lies inside
   that range, and fails if the interval lies outside.
4. `judge` finds that a claim holds if all of its checks do, and fails if any does.

These checks were fixed before the studies first ran: to change one after seeing its verdict is to
lose the meaning of its interval.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fqi.analysis.columns import setting_names
from fqi.analysis.statistics import NO_ESTIMATE, Estimate, estimate
from fqi.run_folder import DONE
from fqi.studies.designs import Preset

HOLDS, FAILS, INCONCLUSIVE = "holds", "fails", "inconclusive"

LAST_ITERATIONS = 50
LOGGED = (  # the columns that `measure` reads
    "returns_normalized",
    "q_error_max",
    "ground_truth_error_max",
    "validation_loss_sampling",
    "weight_entropy_normalized",
    "distributional_shift_tv",
)

_SMALLEST = 1e-12  # of a loss or an error, so that an exact fit has a logarithm


def measure(results: pd.DataFrame, preset: Preset) -> pd.DataFrame:
    """A row per run: its settings, and

    return    the normalised return, as a mean of the last 50 iterations
    excess    log2 of max|Q - Q*| over max|ΠQ* - Q*|, over the same iterations
    log_loss  log10 of the on-policy validation loss, as a mean of the whole run
    entropy   the normalised entropy of the weights, likewise
    shift     the total variation between successive weights, likewise

    A run whose Q overflowed counts by its iterations until then.
    """
    runs = results.drop_duplicates("run").set_index("run")[["status", *setting_names(results)]]
    whole_run = results.groupby("run")
    last_rows = whole_run.tail(LAST_ITERATIONS).groupby("run")
    error = last_rows.q_error_max.mean().clip(_SMALLEST)
    best_fit_error = last_rows.ground_truth_error_max.mean().clip(_SMALLEST)
    measures = {
        "return": last_rows.returns_normalized.mean(),
        "excess": np.log2(error / best_fit_error),
        "log_loss": np.log10(whole_run.validation_loss_sampling.mean().clip(_SMALLEST)),
        "entropy": whole_run.weight_entropy_normalized.mean(),
        "shift": whole_run.distributional_shift_tv.mean(),
        "width": runs.arch.str.extract(r"^(\d+)", expand=False).astype(float),
        "network": runs.arch.isin(preset.networks),
        "narrowest": runs.arch == preset.networks[0],
        "widest": runs.arch == preset.networks[-1],
    }
    return runs.assign(**measures)


# Effects. Runs that share an environment and a seed start from the same random numbers, so each
# such block gives one value, and the blocks are what is resampled.

Effect = Callable[[pd.DataFrame], Estimate]


def mean(column: str) -> Effect:
    """The mean of `column`."""
    return _over_blocks(lambda block: block[column].mean(skipna=False))


def difference(column: str, setting: str, first: object, second: object) -> Effect:
    """`column` where `setting` is `first`, minus where it is `second`."""

    def value_of(block: pd.DataFrame) -> float:
        at_first = block[column][block[setting] == first].mean(skipna=False)
        at_second = block[column][block[setting] == second].mean(skipna=False)
        return float(at_first - at_second)

    return _over_blocks(value_of)


def slope(column: str, setting: str) -> Effect:
    """The least-squares change in `column` for each doubling of `setting`."""

    def value_of(block: pd.DataFrame) -> float:
        x = np.log2(block[setting].to_numpy(float))
        x -= x.mean()
        return float(x @ block[column].to_numpy(float) / (x @ x))

    return _over_blocks(value_of)


def correlation(first: str, second: str) -> Effect:
    """Spearman's. It is 0 in a block where either column does not vary."""

    def value_of(block: pd.DataFrame) -> float:
        if (block[[first, second]].nunique() == 1).any():
            return 0.0
        return float(stats.spearmanr(block[first], block[second]).statistic)

    return _over_blocks(value_of)


def share(column: str, values: Collection[Any]) -> Effect:
    """Of the runs, with Clopper and Pearson's interval: a bootstrap of no events has no width.

    Unlike the others, it takes the runs of a block to be independent.
    """

    def effect(runs: pd.DataFrame) -> Estimate:
        test = stats.binomtest(int(runs[column].isin(values).sum()), len(runs))
        interval = test.proportion_ci()
        return Estimate(float(test.statistic), float(interval.low), float(interval.high))

    return effect


def _over_blocks(value_of: Callable[[pd.DataFrame], float]) -> Effect:
    def effect(runs: pd.DataFrame) -> Estimate:
        blocks = {key: value_of(block) for key, block in runs.groupby(["env", "seed"])}
        return estimate(list(blocks.values()), [env for env, _ in blocks])

    return effect


# Claims


@dataclass(frozen=True)
class Check:
    """The claim that an effect lies `above` one number and `below` another.

    `among` names a column of `measure`, which is true for the runs that count.
    """

    what: str
    effect: Effect
    above: float = -math.inf
    below: float = math.inf
    among: str | None = None

    def estimate(self, runs: pd.DataFrame) -> Estimate:
        """There is none while a run has not ended: to leave it out could bias the effect."""
        if not all_ended(runs):
            return NO_ESTIMATE
        return self.effect(runs[runs[self.among]] if self.among else runs)

    def verdict(self, found: Estimate) -> str:
        if self.above < found.low and found.high < self.below:
            return HOLDS
        if found.high <= self.above or found.low >= self.below:
            return FAILS
        return INCONCLUSIVE

    def describe_range(self) -> str:
        limits = {"above": self.above, "below": self.below}
        return " and ".join(f"{side} {x:g}" for side, x in limits.items() if math.isfinite(x))


@dataclass(frozen=True)
class Claim:
    """One of the paper's findings, with the study and the checks that decide it."""

    statement: str
    study: str
    checks: tuple[Check, ...]


def _gain(setting: str, first: object, second: object) -> Effect:
    return difference("return", setting, first, second)


# With a smaller τ, the short presets would compare too few backups with enough.
_SMOOTHING = _gain("smooth_target_tau", 0.5, 1)

CLAIMS = (
    Claim(
        "Return rises with width, and small networks end far from their best fit",
        "architectures",
        (
            Check(
                "return per doubling of width", slope("return", "width"), above=0, among="network"
            ),
            Check(
                "log2 of error over best fit's, narrowest",
                mean("excess"),
                above=1,
                among="narrowest",
            ),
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
            Check("return per doubling of samples", slope("return", "num_samples"), above=0),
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
            Check(f"return, {rule} - none", _gain("stop", rule, "none"), above=0)
            for rule in ("validation", "oracle_return")
        ),
    ),
    Claim(
        "Distribution shift hardly correlates with return",
        "weighting",
        (
            Check(
                "rank correlation of shift and return",
                correlation("shift", "return"),
                above=-0.3,
                below=0.3,
            ),
        ),
    ),
    Claim(
        "Broad weights beat on-policy ones, and return rises with their entropy",
        "weighting",
        (
            *(
                Check(f"return, {broad} - {narrow}", _gain("wscheme", broad, narrow), above=0)
                for narrow in ("pi", "pi*")
                for broad in ("uniform", "buffer_infinite", "robust_prioritized")
            ),
            Check(
                "rank correlation of entropy and return", correlation("entropy", "return"), above=0
            ),
        ),
    ),
    Claim(
        "Smoothed targets help only small networks",
        "smoothing",
        (
            Check("return, tau 0.5 - 1, narrowest", _SMOOTHING, above=0, among="narrowest"),
            Check("return, tau 0.5 - 1, widest", _SMOOTHING, below=0.02, among="widest"),
        ),
    ),
)


def judge(studies: Mapping[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    """A row for each check of these studies' claims, with the effect on each environment too."""
    for number, claim in enumerate(CLAIMS, start=1):
        if claim.study not in studies:
            continue
        runs = studies[claim.study]
        findings = [(check, check.estimate(runs)) for check in claim.checks]
        verdict = _overall({check.verdict(found) for check, found in findings})
        for check, found in findings:
            row = {
                "claim": number,
                "study": claim.study,
                "statement": claim.statement,
                "check": check.what,
                **asdict(found),
                "claimed": check.describe_range(),
                "check_verdict": check.verdict(found),
                "verdict": verdict,
            }
            for env, env_runs in runs.groupby("env"):
                row[f"on_{env}"] = check.estimate(env_runs).value
            yield row


def all_ended(runs: pd.DataFrame) -> bool:
    return bool(runs.status.isin(DONE).all())


def _overall(verdicts: set[str]) -> str:
    if FAILS in verdicts:
        return FAILS
    return INCONCLUSIVE if INCONCLUSIVE in verdicts else HOLDS
