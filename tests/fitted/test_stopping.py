"""Rules that keep the best step, and users' own rules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import random_problem

PROBLEM = random_problem(3, ends=True, forbids=True)
MDP = PROBLEM.mdp(features=np.random.default_rng(0).normal(size=(11, 4)))


def run(**settings):
    small = {"env": MDP, "arch": "16", "iterations": 1, "max_project_steps": 80, "lr": 0.03}
    return fqi.run(fqi.Settings(**small | {"ent_wt": 0.1, "value_scale": 1} | settings))


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize("operator", ["bellman", "double"])
@pytest.mark.parametrize("stop", ["validation", "oracle_return"])
def test_the_best_step_is_kept(stop, operator, backend):
    shared = {
        "data": "sampled",
        "num_samples": 8,
        "wscheme": "uniform",
        "operator": operator,
        "backend": backend,
    }
    tables, scores = {}, {}

    def score_each_step(ctx):
        tables[ctx.fit_step] = ctx.q
        if stop == "validation":
            scores[ctx.fit_step] = -np.square(ctx.q - ctx.target).sum()
        else:
            scores[ctx.fit_step] = PROBLEM.expected_return(PROBLEM.policy(ctx.q, 0.1))

    run(**shared, stop=score_each_step)
    assert list(scores) == list(range(10, 81))
    best, result = max(scores, key=scores.get), run(**shared, stop=stop)
    assert best < 80
    assert result.progress[["validation_stop_step", "fit_steps"]].iloc[0].tolist() == [best, 80]
    assert_array_equal(result.q, tables[best])  # which was computed from the restored parameters


@pytest.mark.parametrize("stop", ["validation", "oracle_return"])
def test_each_projection_starts_afresh_and_learning_goes_on(stop):
    result = run(stop=stop, arch="tabular", iterations=60, ent_wt=0, lr=0.02)
    assert result.progress.validation_stop_step.notna().all()
    assert result.progress.returns_normalized.iloc[-1] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("wscheme", ["none", "robust_prioritized"])
def test_validation_beats_no_stopping_when_samples_are_few(wscheme):
    def loss(stop, seed):
        few = {"data": "sampled", "num_samples": 6, "wscheme": wscheme, "iterations": 5}
        return run(stop=stop, seed=seed, **few).progress.validation_loss_sampling.mean()

    assert np.mean([loss("validation", i) / loss("none", i) for i in range(5)]) < 0.9


@pytest.mark.parametrize(
    ("every", "least", "steps"),
    [
        (1, 0, [1, 2, 3]),
        (1, 5, [5, 6, 7]),
        (4, 8, [8, 12, 16]),
        (50, 10, [50, 80]),
        (None, 10, [80]),
    ],
)
def test_a_rule_is_asked_at_its_period_and_at_the_last_step(every, least, steps):
    asked = []

    def third_time(ctx):
        asked.append(ctx.fit_step)
        return len(asked) == 3

    third_time.every = every
    result = run(stop=third_time, min_project_steps=least, wscheme="online")
    assert (asked, result.progress.fit_steps[0]) == (steps, steps[-1])


def test_a_users_rule_on_the_loss_equals_the_compiled_one():
    compiled, own = run(atol=0.01, rtol=0), run(stop=lambda ctx: ctx.loss <= 0.01)
    assert 10 < own.progress.fit_steps[0] == compiled.progress.fit_steps[0] < 80
    assert_allclose(own.q, compiled.q)
