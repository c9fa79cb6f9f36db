"""The kinds of effect that claims are about.

Each takes a table with a row per run. Runs that share an environment and a seed start from the same
random numbers, so each such block gives one value, and the blocks are what is resampled.

The paper's nine claims, each with the effects that decide it.

A check names the range in which the claim puts an effect. It holds if the effect's 95% interval
lies inside that range, and fails if the interval lies outside. A claim holds if all of its checks
do, and fails if any does. These checks were fixed before the studies first ran: to change one after
seeing its verdict is to lose the meaning of its interval.

From the measures of the studies' runs to each claim's verdict.

From the logs of a study's runs to the few numbers per run that its claims are about.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fqi.analysis.columns import setting_names
from fqi.analysis.statistics import Estimate, estimate
from fqi.run_folder import DONE
from fqi.studies.designs import Preset

Effect = Callable[[pd.DataFrame], Estimate]


def mean(column: str) -> Effect:
    return _over_blocks(lambda block: block[column].mean(skipna=False))


def difference(column: str, setting: str, first: object, second: object) -> Effect:
    """`column` where `setting` is `first`, minus where it is `second`."""

    def of(block: pd.DataFrame) -> float:
        at = [block[column][block[setting] == x].mean(skipna=False) for x in (first, second)]
        return float(at[0] - at[1])

    return _over_blocks(of)


def slope(column: str, setting: str) -> Effect:
    """The least-squares change in `column` for each doubling of `setting`."""

    def of(block: pd.DataFrame) -> float:
        x = np.log2(block[setting].to_numpy(float))
        x -= x.mean()
        return float(x @ block[column].to_numpy(float) / (x @ x))

    return _over_blocks(of)


def correlation(first: str, second: str) -> Effect:
    """Spearman's. It is 0 in a block where either column does not vary."""

    def of(block: pd.DataFrame) -> float:
        if (block[[first, second]].nunique() == 1).any():
            return 0.0
        return float(stats.spearmanr(block[first], block[second]).statistic)

    return _over_blocks(of)


def share(column: str, values: Collection[Any]) -> Effect:
    """Of the runs, with Clopper and Pearson's interval: a bootstrap of no events has no width.

    Unlike the others, it takes the runs of a block to be independent.
    """

    def effect(runs: pd.DataFrame) -> Estimate:
        test = stats.binomtest(int(runs[column].isin(values).sum()), len(runs))
        return Estimate(float(test.statistic), *map(float, test.proportion_ci()))

    return effect


def _over_blocks(value_of: Callable[[pd.DataFrame], float]) -> Effect:
    def effect(runs: pd.DataFrame) -> Estimate:
        blocks = {key: value_of(block) for key, block in runs.groupby(["env", "seed"])}
        return estimate(list(blocks.values()), [env for env, _ in blocks])

    return effect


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


def judge(studies: Mapping[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    """A row for each check of these studies' claims, with the effect on each environment too.

    A study with a run that did not end decides nothing: to leave the run out could bias it.
    """
    for number, claim in enumerate(CLAIMS, 1):
        if (runs := studies.get(claim.study)) is None:
            continue
        found = [_estimate(check, runs) for check in claim.checks]
        verdicts = [check.verdict(it) for check, it in zip(claim.checks, found, strict=True)]
        about = {"claim": number, "study": claim.study, "statement": claim.statement}
        for check, it, verdict in zip(claim.checks, found, verdicts, strict=True):
            effect = {"check": check.what, "value": it.value, "low": it.low, "high": it.high}
            each = {f"on_{env}": _estimate(check, part).value for env, part in runs.groupby("env")}
            outcome = {"check_verdict": verdict, "verdict": overall(verdicts)}
            yield about | effect | {"claimed": _claimed(check)} | outcome | each


def _estimate(check: Check, runs: pd.DataFrame) -> Estimate:
    if not is_whole(runs):
        return Estimate(math.nan, math.nan, math.nan)
    return check.effect(runs[runs[check.among]] if check.among else runs)


def is_whole(runs: pd.DataFrame) -> bool:
    return bool(runs.status.isin(DONE).all())


def _claimed(check: Check) -> str:
    limits = {"above": check.above, "below": check.below}
    return " and ".join(f"{side} {x:g}" for side, x in limits.items() if math.isfinite(x))


LAST_ITERATIONS = 50
LOGGED = (
    *("returns_normalized", "q_error_max", "ground_truth_error_max", "validation_loss_sampling"),
    *("weight_entropy_normalized", "distributional_shift_tv"),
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

    def mean(column: str, rows: pd.DataFrame = results) -> pd.Series:
        return rows.groupby("run")[column].mean()

    last = results.groupby("run").tail(LAST_ITERATIONS)
    runs = results.drop_duplicates("run").set_index("run")[["status", *setting_names(results)]]
    error, best = (mean(x, last).clip(_SMALLEST) for x in ("q_error_max", "ground_truth_error_max"))
    return runs.assign(
        **{"return": mean("returns_normalized", last)},
        excess=np.log2(error / best),
        log_loss=np.log10(mean("validation_loss_sampling").clip(_SMALLEST)),
        entropy=mean("weight_entropy_normalized"),
        shift=mean("distributional_shift_tv"),
        width=runs.arch.str.extract(r"^(\d+)", expand=False).astype(float),
        network=runs.arch.isin(preset.networks),
        narrowest=runs.arch == preset.networks[0],
        widest=runs.arch == preset.networks[-1],
    )
