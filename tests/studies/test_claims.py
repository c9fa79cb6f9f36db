"""The claims' tests, on made-up runs in which each effect is known."""

import numpy as np
import pandas as pd
import pytest

from fqi.analysis.statistics import Estimate
from fqi.studies import PRESETS, STUDIES, claims
from fqi.studies.claims import Check, judge, measure

PRESET = PRESETS["medium"]


def world(study, sign):
    """A run for each of the study's settings. With sign 1, the paper is right in everything."""
    # Seven seeds are about the fewest that can show a share of divergence to be below 5%.
    grid = {"env": ["a", "b"], "seed": range(7), "ent_wt": [0, 0.1], "arch": ["64x64"]}
    grid |= {"wscheme": ["none"], "data": ["exact"], "stop": ["none"], "num_samples": [32]}
    grid |= {"max_project_steps": [100], "smooth_target_tau": [1]} | STUDIES[study](PRESET)
    runs = pd.MultiIndex.from_product(grid.values(), names=grid).to_frame(index=False)
    rng, narrow = np.random.default_rng(0), runs.arch == "4x4"
    broad = ~runs.wscheme.isin(["pi", "pi*"])
    gain = (
        np.log(runs.num_samples / runs.max_project_steps)
        + (runs.stop != "none")
        + 3 * broad
        + (runs.arch != "4x4")
        + (runs.smooth_target_tau < 1) * np.where(narrow, 1, -0.5)
    )
    returns = sign * gain + rng.normal(0, 0.1, len(runs))
    runs.insert(0, "run", runs.index.astype(str))
    runs.insert(1, "status", "finished" if sign > 0 else "diverged")
    runs = runs.assign(
        step=0,
        returns_normalized=returns,
        q_error_max=4.0**sign * rng.uniform(0.9, 1.1, len(runs)),
        ground_truth_error_max=1.0,
        validation_loss_sampling=(runs.num_samples * (1 + (runs.data == "replay")))
        ** (-1.0 * sign),
        weight_entropy_normalized=broad + rng.normal(0, 0.1, len(runs)),
        distributional_shift_tv=rng.random(len(runs)) if sign > 0 else returns,
    )
    runs["validation_loss_sampling"] *= rng.uniform(0.9, 1.1, len(runs))
    return measure(runs, PRESET)


@pytest.mark.filterwarnings("ignore::scipy.stats.DegenerateDataWarning")
@pytest.mark.parametrize(("sign", "verdict"), [(1, "holds"), (-1, "fails")])
def test_every_check_follows_the_data(sign, verdict):
    rows = pd.DataFrame(judge({study: world(study, sign) for study in STUDIES}))
    assert list(rows.claim.unique()) == list(range(1, 10))
    assert set(rows.verdict) == set(rows.check_verdict) == {verdict}


def test_a_run_that_did_not_end_leaves_its_claims_undecided():
    runs = world("stopping", 1)
    runs.loc["3", "status"] = "failed"
    assert {row["verdict"] for row in judge({"stopping": runs})} == {"inconclusive"}


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (-0.2, 0.2, "holds"),
        (0.2, 0.4, "inconclusive"),
        (-1, 1, "inconclusive"),
        (0.31, 0.4, "fails"),
        (-0.9, -0.4, "fails"),
        (np.nan, np.nan, "inconclusive"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, verdict):
    check = Check("", claims.mean("x"), above=-0.3, below=0.3)
    assert check.verdict(Estimate((low + high) / 2, low, high)) == verdict


def test_effects_are_paired_within_an_environment_and_a_seed():
    runs = pd.MultiIndex.from_product([["a", "b"], range(3), [1, 2, 8]], names=["env", "seed", "n"])
    runs = runs.to_frame(index=False)
    runs["y"] = 1000 * runs.seed + (runs.env == "a") * 99 + 0.5 * np.log2(runs.n)
    for effect, expected in (
        (claims.slope("y", "n"), 0.5),
        (claims.difference("y", "n", 8, 2), 1),
        (claims.correlation("y", "n"), 1),
    ):
        found = effect(runs)
        assert [found.low, found.value, found.high] == pytest.approx([expected] * 3)


def test_no_divergence_in_a_few_runs_proves_little():
    found = claims.share("status", ["diverged"])(pd.DataFrame({"status": ["finished"] * 10}))
    assert (found.value, found.high) == (0, pytest.approx(1 - 0.025**0.1))


def test_measures_cover_the_last_fifty_iterations_or_the_whole_run():
    step = np.arange(100)
    log = pd.DataFrame({"run": "r", "status": "diverged", "arch": "16x16", "step": step})
    log = log.assign(q_error_max=8.0, ground_truth_error_max=2.0, validation_loss_sampling=100.0)
    log = log.assign(weight_entropy_normalized=step, distributional_shift_tv=step)
    run = measure(log.assign(returns_normalized=np.where(step < 99, step, np.nan)), PRESET).iloc[0]
    assert list(run[["return", "excess", "log_loss", "entropy", "width"]]) == [74, 2, 2, 49.5, 16]
