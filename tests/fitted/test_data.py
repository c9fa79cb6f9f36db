"""Rollouts against the MDP's probabilities, and each data source against its definition."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fqi
from fqi.fitted.sampling import Sampler

from dense import problems, random_problem, random_table
from examples import from_rows, watch

PROBLEM = random_problem(3, ends=True, forbids=True)
MDP = PROBLEM.mdp(features=np.random.default_rng(0).normal(size=(11, 4)))
SOLVED = {"env": MDP, "arch": "tabular", "optimizer": "lstsq", "ent_wt": 0.1}


def run(**settings):
    return fqi.run(fqi.Settings(**SOLVED | settings))


def frequencies(samples):
    table = np.zeros((11, 3))
    np.add.at(table, (samples.state, samples.action), samples.count)
    return table / table.sum()


def rows(samples):
    columns = samples.state, samples.action, samples.reward, samples.next_state
    return sorted(zip(*(np.repeat(x, samples.count) for x in columns), strict=True))


@given(problems())
def test_rollouts_follow_the_mdp(problem):
    mdp, policy = problem.mdp(), problem.policy(random_table(problem), 1)
    samples = Sampler(mdp, 1).sample(policy, 40_000, np.random.default_rng(0))
    counts = np.zeros((*policy.shape, mdp.num_states + 1))
    np.add.at(counts, (samples.state, samples.action, samples.next_state), 1)
    visits, d = counts.sum(axis=2), problem.visitation(policy)
    assert_allclose(visits / 40_000, d / d.sum(), atol=0.02)
    assert not visits[d == 0].any()
    prob = np.dstack([problem.P, 1 - problem.P.sum(axis=2)]).clip(0, 1)
    tails = (
        f(counts - k, visits[..., None], prob)
        for f, k in [(stats.binom.cdf, 0), (stats.binom.sf, 1)]
    )
    assert min(tail.min() for tail in tails) > 1e-8
    assert_array_equal(samples.reward, problem.R[samples.state, samples.action])


def test_a_few_samples_come_from_all_over_a_long_episode():
    chain = from_rows(
        [(s, 0, (s + 1) % 50, 1) for s in range(50)],
        np.zeros((50, 1)),
        horizon=50,
        initial=np.eye(50)[0],
    )
    sampler, rng = Sampler(chain, 1), np.random.default_rng(0)
    states = np.array([sampler.sample(np.ones((50, 1)), 2, rng).state for _ in range(1000)])
    assert (states[:, 0] != states[:, 1]).all()
    assert stats.chisquare(np.bincount(states.ravel(), minlength=50)).pvalue > 1e-3


@pytest.mark.parametrize("name", ["pi", "pi*", "pi_star", "random", "adversarial"])
def test_each_sampling_policy(name):
    seen = watch(
        "samples",
        "previous_q",
        "target",
        **SOLVED,
        data="sampled",
        sampling_policy=name,
        num_samples=100_000,
        iterations=2,
    )[-1]
    error = np.abs(seen.previous_q - seen.target) ** 0.5
    q = {
        "pi": seen.previous_q,
        "random": 0 * error,
        "adversarial": PROBLEM.adversary(error, 0.1, 0 * error)[1],
    }.get(name, PROBLEM.q_star(0.1))
    d = PROBLEM.visitation(PROBLEM.policy(q, 0.1))
    assert_allclose(frequencies(seen.samples), d / d.sum(), atol=0.006)


@pytest.mark.parametrize("tau", [1, 0.3])
def test_a_samples_target(tau):
    seen = watch(
        "samples",
        "batch",
        "previous_q",
        **SOLVED,
        data="sampled",
        smooth_target_tau=tau,
        iterations=2,
    )[-1]
    s, a, s_next = seen.samples.state, seen.samples.action, seen.samples.next_state
    assert (s_next == -1).any()
    onward = np.where(s_next < 0, 0, PROBLEM.values(seen.previous_q, 0.1)[s_next])
    expected = tau * (PROBLEM.R[s, a] + 0.9 * onward) + (1 - tau) * seen.previous_q[s, a]
    assert_allclose(seen.batch.target, expected)


@pytest.mark.parametrize("wscheme", ["uniform", "pi*"])
@pytest.mark.parametrize("data", ["sampled", "replay"])
def test_more_samples_approach_exact_fqi_under_the_same_weights(wscheme, data):
    shared = {"arch": "linear", "wscheme": wscheme, "iterations": 5, "ent_wt": 0.5}
    exact = run(**shared).q
    gaps = [
        np.abs(run(**shared, data=data, sampling_policy="random", num_samples=n).q - exact).max()
        for n in (300, 10_000, 300_000)
    ]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 0.02 * np.abs(exact).max()


def test_the_three_errors_add_up_and_the_sample_columns_follow_their_definitions():
    settings = {"arch": "linear", "data": "replay", "wscheme": "uniform", "iterations": 3}
    seen = watch("samples", "batch", "previous_q", **SOLVED | settings)[-1]
    result = run(**settings, snapshot_every=1)
    q, y, y_hat = (result.snapshots[name][-1] for name in ("q", "target", "sampled_target"))
    q_star, mu = np.where(MDP.allowed, PROBLEM.q_star(0.1), 0), frequencies(seen.samples)
    expected_y_hat = y.copy()
    for s, a in np.argwhere(mu):
        here = (seen.batch.state == s) & (seen.batch.action == a)
        expected_y_hat[s, a] = np.average(seen.batch.target[here], weights=seen.samples.count[here])
    assert_allclose(y_hat, expected_y_hat)
    assert (mu == 0)[MDP.allowed].any()

    terms = {"fit": q - y_hat, "sampling": y_hat - y, "propagated": y - q_star}
    assert_allclose(sum(terms.values()), q - q_star)
    d = PROBLEM.visitation(PROBLEM.policy(seen.previous_q, 0.1))
    pair_shares = mu[seen.batch.state, seen.batch.action]
    expected = {
        **{f"{name}_error_rms": np.mean(x[MDP.allowed] ** 2) ** 0.5 for name, x in terms.items()},
        "q_error_rms": np.mean(sum(terms.values())[MDP.allowed] ** 2) ** 0.5,
        "total_samples": 96,
        "replay_buffer_len": 96,
        "validation_loss_sampling": np.average((q - y) ** 2, weights=d),
        "validation_loss_reweighted": np.average((q - y) ** 2, weights=MDP.allowed),
        "validation_loss_buffer": np.average((q - y) ** 2, weights=mu),
        "project_loss": np.average(
            (q[seen.batch.state, seen.batch.action] - seen.batch.target) ** 2,
            weights=seen.samples.count / pair_shares,
        ),
    }
    assert result.progress.iloc[-1][list(expected)].to_dict() == pytest.approx(expected)
    assert expected["sampling_error_rms"] > 0.01


@pytest.mark.parametrize("size", [None, 1, 25])
def test_a_buffer_holds_the_newest_samples(size):
    shared = SOLVED | {"sampling_policy": "random", "num_samples": 10, "iterations": 40}
    fresh = [seen.samples for seen in watch("samples", **shared, data="sampled")]
    buffer = watch("samples", **shared, data="replay", buffer_size=size)[-1].samples
    assert rows(buffer) == rows(sum(fresh[1:], fresh[0])[-(size or 400) :])
    assert len(buffer) == (size or len(set(rows(buffer))))  # without a limit, counts stay sparse


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_minibatches_descend_the_whole_datas_weighted_loss_on_average(backend):
    samples = fqi.Samples([0, 0, 1], [0, 0, 0], [10, 20, 30], [-1] * 3, count=[1, 3, 12])
    mdp = from_rows([(s, a, -1, 1) for s, a in np.ndindex(2, 2)], [[0, 1], [0, 1]])

    def data(ctx):
        return samples

    settings = {
        "env": mdp,
        "data": data,
        "wscheme": "uniform",
        "backend": backend,
        "optimizer": "sgd",
        "lr": 0.1,
        "iterations": 1,
        "max_project_steps": 1,
    }
    whole = run(**settings).q
    data.minibatches = True
    gaps = [np.abs(run(**settings, batch_size=size).q - whole).max() for size in (3, 200_000)]
    assert gaps[1] < 0.02 < gaps[0]


def test_fresh_samples_at_every_step():
    result = run(
        data="sampled(every=1)",
        optimizer="adam",
        wscheme="robust_prioritized",
        stop="none",
        max_project_steps=7,
        num_samples=3,
        iterations=2,
    )
    assert list(result.progress.total_samples) == [21, 42]


@pytest.mark.parametrize(
    ("recipe", "expert_share"), [("random", 0), ("expert", 1), ("mixture", 0.5)]
)
def test_offline_data_is_drawn_once_by_its_recipe(recipe, expert_share):
    data = f"offline(recipe={recipe!r}, steps=100001)"
    first, last = watch("samples", **SOLVED, data=data, iterations=2)
    assert first.samples is last.samples
    assert last.samples.count.sum() == 100_001
    expert, random = (
        PROBLEM.visitation(PROBLEM.policy(q, 0.1)) for q in (PROBLEM.q_star(0.1), np.zeros((11, 3)))
    )
    expected = expert_share * expert / expert.sum() + (1 - expert_share) * random / random.sum()
    assert_allclose(frequencies(last.samples), expected, atol=0.006)


@pytest.mark.parametrize("form", ["object", "csv", "npz"])
def test_a_users_data_gives_the_values_of_its_own_empirical_mdp(form, tmp_path):
    """Its rewards are used as they stand, even where the MDP expects others."""
    mdp = from_rows(
        [(s, a, n, 1 / 3) for s, a in np.ndindex(2, 2) for n in (0, 1, -1)],
        [[0, 1], [0, 1]],
        discount=0.5,
    )
    columns = {
        "state": [0, 0, 0, 0, 1, 1],
        "action": [0, 0, 0, 1, 0, 1],
        "reward": [0, 0, 3, 0, 6, 2],
        "next_state": [1, 1, -1, 0, -1, 1],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "steps.csv", index=False)
    np.savez(tmp_path / "steps.npz", **columns)
    data = fqi.Samples(**columns) if form == "object" else tmp_path / f"steps.{form}"
    result = run(env=mdp, data=data, ent_wt=0, iterations=10)
    assert_allclose(result.q, [[3, 1.5], [6, 5]])
    assert set(result.progress.total_samples) == {6}


@pytest.mark.parametrize(
    ("wscheme", "weights"),
    [
        ("none", [1, 9, 990]),
        ("uniform", [100, 9 * 100 / 2.7, 1000 / 3]),  # the first is clipped from 333
        (lambda ctx: np.array([[0, 0], [1, 0], [0, 0]]), [1e-6, 900, 990e-6]),
        (lambda ctx: np.array([[0, 1], [0, 0], [0, 0]]), [1, 9, 990]),  # none of it is in the data
        (lambda ctx, relative=True: np.array([3, 2, 1]), [3, 18, 990]),
        ("uniform(relative=True)", [1, 9, 990]),
    ],
)
def test_importance_weights(wscheme, weights):
    """With one constant feature, the fit is the weighted mean of the rewards."""
    mdp = from_rows(
        [(s, a, -1, 1) for s, a in np.ndindex(3, 2)], [[0, 1]] * 3, features=np.ones((3, 1))
    )
    samples = fqi.Samples([0, 1, 2], [0] * 3, [-50, 7, 1000], [-1] * 3, count=[1, 9, 990])
    result = run(env=mdp, arch="linear", data=samples, wscheme=wscheme, iterations=1)
    assert result.q[0, 0] == pytest.approx(np.average(samples.reward, weights=weights))


def test_priorities_are_each_samples_own_error():
    mdp = from_rows([(0, a, -1, 1) for a in range(2)], [[0, 1]])
    samples = fqi.Samples([0, 0], [0, 0], [-10, 30], [-1, -1])
    (seen,) = watch(
        "previous_q",
        "q",
        **SOLVED | {"env": mdp},
        data=samples,
        wscheme="robust_prioritized",
        iterations=1,
    )
    errors = np.abs(samples.reward - seen.previous_q[0, 0])
    assert seen.q[0, 0] == pytest.approx(np.average(samples.reward, weights=errors))
