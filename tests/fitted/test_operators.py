"""Each operator and loss against its definition, and the property that it exists for."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import xlogy

import fqi
from fqi.fitted.operators import Double
from fqi.fitted.result import ArrayWriter

from dense import random_problem
from examples import from_rows, watch

PROBLEM = random_problem(3, ends=True, forbids=True)
MDP = PROBLEM.mdp(features=np.random.default_rng(0).normal(size=(11, 4)))
BANDIT = from_rows([(0, 0, -1, 1), (0, 1, -1, 1)], [[0, 1]])
SOLVED = {"env": MDP, "arch": "tabular", "optimizer": "lstsq"}


def run(**settings):
    return fqi.run(fqi.Settings(**SOLVED | settings))


@pytest.mark.parametrize(
    ("operator", "clip"), [("munchausen(clip=1)", 1), ("munchausen", 1.25)], ids=["given", "unit"]
)
def test_munchausens_target(operator, clip):
    settings = SOLVED | {"operator": operator, "ent_wt": 0.3, "value_scale": 1.25}
    seen = watch("previous_q", "target", **settings, iterations=3)[-1]
    q, policy = seen.previous_q, PROBLEM.policy(seen.previous_q, 0.3)
    scaled_log = 0.3 * np.log(np.where(MDP.allowed, policy, 1))
    assert scaled_log.min() < -clip
    v = (policy * (q - scaled_log)).sum(axis=1)
    expected = PROBLEM.R + 0.9 * scaled_log.clip(-clip, 0) + 0.9 * PROBLEM.P @ v
    assert_allclose(seen.target[MDP.allowed], expected[MDP.allowed])


def test_munchausen_widens_the_action_gap_and_finds_a_colder_q_star():
    result = run(operator="munchausen(clip=None)", ent_wt=0.5, iterations=400)
    assert result.progress.iloc[-1][["q_error_max", "propagated_error_rms"]].max() < 1e-8
    cold = PROBLEM.q_star(0.05)
    gaps, cold_gaps = (q - PROBLEM.values(q, 0)[:, None] for q in (result.q, cold))
    assert_allclose(gaps[MDP.allowed], 10 * cold_gaps[MDP.allowed], atol=1e-7)


def test_munchausens_wide_gaps_are_no_divergence():
    result = run(env="cliffwalk", operator="munchausen(clip=None, scale=0.95)", ent_wt=0.03)
    assert np.abs(result.q).max() > 10 * fqi.solve(fqi.load_mdp("cliffwalk"), 0.03).q.max()
    assert result.status == "finished"


@pytest.mark.parametrize("ent_wt", [0, 0.3])
def test_doubles_target(ent_wt):
    tables = []

    class Spy(Double):
        def __call__(self, ctx, q, other):
            tables.append(q)
            return super().__call__(ctx, q, other)

    result = run(operator=Spy, ent_wt=ent_wt, iterations=1)
    targets = []
    for q, other in (tables, tables[::-1]):
        policy = PROBLEM.policy(q, ent_wt)
        v = (policy * other - ent_wt * xlogy(policy, policy)).sum(axis=1)
        targets.append(np.where(MDP.allowed, PROBLEM.R + 0.9 * PROBLEM.P @ v, 0))
    assert np.abs(targets[0] - targets[1]).max() > 0.01
    assert_allclose(result.q, np.mean(targets, axis=0))


@pytest.mark.filterwarnings("ignore:.*returns_normalized is nan")
@pytest.mark.parametrize("data", ["sampled", "replay", "offline(steps=600)"])
def test_double_q_removes_the_overestimation_of_a_noisy_choice(data):
    """State 0 leads to 1, whose ten actions lead at random to states that pay ±1. V* is 0."""
    outcomes = {0: [1], 1: [2, 3], 2: [-1], 3: [-1]}
    moves = [(s, a, n, 1 / len(outcomes[s])) for s, a in np.ndindex(4, 10) for n in outcomes[s]]
    mdp = from_rows(moves, np.outer([0, 0, 1, -1], np.ones(10)), initial=[1, 0, 0, 0])
    shared = {
        "env": mdp,
        "data": data,
        "ent_wt": 0,
        "sampling_policy": "random",
        "num_samples": 200,
    }
    plain, double = (
        np.mean([run(**shared, operator=name, iterations=4, seed=i).q[0] for i in range(30)])
        for name in ("bellman", "double")
    )
    assert plain > 0.2
    assert abs(double) < plain / 3


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_double_exports_the_mean_of_its_networks(backend):
    result = run(operator="double", arch="5", optimizer="adam", backend=backend, iterations=2)
    q = result.network(torch.tensor(MDP.features)).detach().numpy()
    assert_allclose(q[MDP.allowed], result.q[MDP.allowed], atol=1e-5)
    ArrayWriter(Path()).write(file := io.BytesIO(), result)
    file.seek(0)
    saved = {name.removeprefix("network.") for name in np.load(file) if "network." in name}
    assert saved == set(result.network.state_dict())


def test_double_with_one_sample_gives_it_to_both():
    result = run(
        env=BANDIT,
        operator="double",
        data=fqi.Samples([0], [1], [7], [-1]),
        iterations=1,
    )
    assert result.q[0, 1] == 7


def test_cql_lowers_q_on_unseen_actions():
    shared = {
        "arch": "16",
        "optimizer": "adam",
        "iterations": 10,
        "max_project_steps": 40,
        "ent_wt": 0,
        "data": "offline(recipe='expert', steps=500)",
    }
    plain, conservative = (
        watch("q", "data_distribution", **SOLVED | shared, loss=loss)[-1]
        for loss in ("mse", "cql(c=1)")
    )
    mu = plain.data_distribution
    unseen = MDP.allowed & (mu == 0) & mu.any(axis=1, keepdims=True)
    assert conservative.q[unseen].mean() < plain.q[unseen].mean() - 0.5
    greedy = PROBLEM.policy(conservative.q, 0)
    assert not greedy[unseen].any()


def test_cql_ignores_forbidden_actions():
    """With one allowed action, the penalty is 0."""
    mdp = from_rows([(0, 0, 1, 1), (0, 1, 0, 1), (1, 1, -1, 1)], [[1, 1], [-np.inf, 2]])
    shared = {
        "env": mdp,
        "optimizer": "sgd",
        "lr": 0.1,
        "backend": "torch",
        "iterations": 1,
        "stop": "none",
        "max_project_steps": 20,
    }
    plain, conservative = (run(**shared, loss=loss).q for loss in ("mse", "cql"))
    assert_array_equal(plain[1], conservative[1])
    assert (plain[0] != conservative[0]).all()


def test_huber_resists_an_outlier():
    """Nine errors of q balance one that is capped at δ, so q = δ / 9."""
    samples = fqi.Samples([0, 0], [0, 0], [0, 1000], [-1, -1], count=[9, 1])
    shared = {
        "env": BANDIT,
        "data": samples,
        "optimizer": "sgd",
        "lr": 0.4,
        "iterations": 1,
        "stop": "none",
        "max_project_steps": 60,
    }
    fits = [run(**shared, loss=loss).q[0, 0] for loss in ("mse", "huber", "huber(delta=2)")]
    assert fits == pytest.approx([100, 1 / 9, 2 / 9], rel=1e-4)
