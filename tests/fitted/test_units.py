"""Under default settings, a score of 1 is near the optimum, and the rewards' unit is no matter."""

import functools
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import random_problem
from examples import ROOT, from_rows


@functools.cache
def shop(unit=1.0):
    """An inventory problem whose costs are in the hundreds."""

    def step(stock, order):
        if stock + order > 6:
            return []
        cost = 200 * (order > 0) + 30 * order + 10 * stock
        return [
            (p, max(stock + order - d, 0), -unit * (cost + 400 * max(d - stock - order, 0)), False)
            for d, p in enumerate([0.2, 0.5, 0.3])
        ]

    return fqi.MDP.from_step(step, start=0, actions=range(5))


def run(env, **settings):
    return fqi.run(fqi.Settings(env=env, **settings), threads=1)


def network(num_features, num_actions):
    nn = torch.nn
    return nn.Sequential(nn.Linear(num_features, 8), nn.Tanh(), nn.Linear(8, num_actions))


@pytest.mark.parametrize("arch", ["tabular", "linear"])
def test_a_table_reaches_q_star(arch):
    result, allowed = run(shop(), arch=arch), shop().allowed
    assert_allclose(result.q[allowed], fqi.solve(shop()).q[allowed], rtol=1e-4)
    assert result.progress.returns_normalized.iloc[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("env", "optimum"), [("gym:FrozenLake-v1", 0.73), (f"{ROOT}/envs/inventory.py:make", 49.233)]
)
def test_a_score_of_1_is_the_optimum(env, optimum):
    last = run(env, arch="tabular", iterations=100).progress.iloc[-1]
    assert (last.returns_normalized, last.returns) == pytest.approx((1, optimum), abs=1e-3)


def test_an_operator_that_needs_entropy_gets_too_little_to_matter():
    last = run("gym:FrozenLake-v1", operator="munchausen", iterations=1).progress.iloc[-1]
    assert last.returns_expert == pytest.approx(0.73, abs=0.008)


@pytest.mark.parametrize(
    "settings",
    [
        {"arch": "tabular"},
        {"arch": "linear", "optimizer": "lstsq"},
        {},
        {"backend": "torch", "iterations": 3},
        {"arch": network, "iterations": 3},
        {"data": "replay", "operator": "double"},
        {"operator": "munchausen"},
        *({"loss": x, "iterations": 3} for x in ("huber", "cql")),
        {"log_proj_qstar": True, "arch": "linear", "wscheme": "pi*proj"},
        *({"wscheme": x} for x in ("robust_adversarial", "discor", "discor_learned", "afm")),
    ],
)
def test_the_unit_of_the_rewards_changes_nothing_else(settings):
    settings = {"arch": "16x16", "iterations": 15, "max_project_steps": 50} | settings
    plain = run(shop(), **settings)
    for unit in (1000, 0.001):
        result = run(shop(unit), **settings)
        assert_allclose(result.q / unit, plain.q, rtol=1e-5)
        columns = ["returns_normalized", "fit_steps", "weight_entropy", "diverged"]
        assert_allclose(result.progress[columns], plain.progress[columns], atol=1e-5)


@pytest.mark.parametrize("arch", ["tabular", "8x8", network])
@pytest.mark.parametrize("operator", ["bellman", "double"])
def test_the_network_gives_q_in_the_mdps_units(arch, operator):
    result = run(shop(), arch=arch, operator=operator, iterations=2, max_project_steps=20)
    output = result.network(torch.eye(7)).detach().numpy()
    assert_allclose(output * shop().allowed, result.q, rtol=1e-4, atol=1e-3)


def test_a_loss_and_a_rule_see_the_mdps_units():
    targets, losses = [], []

    def loss(prediction, target):
        targets.append(target.numpy())
        return (prediction - target) ** 2

    def rule(ctx):
        losses.append((ctx.loss, (ctx.weights * (ctx.previous_q - ctx.target) ** 2).sum()))

    settings = {"iterations": 1, "max_project_steps": 1, "snapshot_every": 1}
    result = run(shop(), loss=loss, stop=rule, **settings)
    assert_allclose(targets[0], result.snapshots["target"][0][shop().allowed], rtol=1e-6)
    assert losses[0][0] == pytest.approx(losses[0][1], rel=1e-5)


@pytest.mark.parametrize("env", ["cliffwalk", fqi.load_mdp("cliffwalk", features="onehot")])
def test_the_suite_keeps_the_papers_settings(env):
    papers = run(env, iterations=2, ent_wt=0.1, value_scale=1, max_q=1e5)
    assert_array_equal(run(env, iterations=2).q, papers.q)


def test_the_suite_gives_up_its_entropy_where_that_would_swamp_the_rewards():
    last = run("cliffwalk", discount=0.7, iterations=1).progress.iloc[-1]
    assert last.returns_expert == pytest.approx(10)


@pytest.mark.parametrize("seed", range(5))
def test_returns_optimal_is_that_of_backward_induction(seed):
    problem = random_problem(seed, ends=True, forbids=True)
    mdp, v = problem.mdp(), np.zeros(len(problem.R))
    for _ in range(mdp.horizon):
        v = np.where(mdp.allowed, problem.R + problem.P @ v, -np.inf).max(axis=1)
    log = run(mdp, arch="tabular", iterations=20).progress
    assert log.returns_optimal[0] == pytest.approx(mdp.initial @ v)
    assert (log.returns <= log.returns_optimal + 1e-12).all()


def test_a_short_sighted_policy_does_not_score_1():
    """At this discount, 1 now beats 10 a step later. The random policy earns 5.5."""
    rows = [(0, 0, -1, 1), (0, 1, 1, 1), (1, 0, -1, 1), (1, 1, -1, 1)]
    mdp = from_rows(rows, [[1, 0], [10, 10]], discount=0.05, initial=[1, 0])
    last = run(mdp, arch="tabular", iterations=5).progress.iloc[-1]
    assert (last.returns, last.returns_normalized) == pytest.approx((1, -1))


@pytest.mark.parametrize("env", ["cliffwalk", shop(1000), shop(1e-6)], ids=str)
def test_discors_temperature_tracks_its_error(env):
    log = run(env, wscheme="discor", arch="16x16", iterations=40).progress.tail(20)
    assert (log.discor_temperature / log.discor_delta_mean).median() == pytest.approx(1, abs=0.1)
    if env == "cliffwalk":  # in the shop, all pairs inherit about the same error
        assert log.weight_entropy_normalized.mean() < 0.999


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, ctx):
        self.calls += 1
        return np.abs(ctx.q) ** self.calls


def test_runs_that_share_an_instance_are_independent():
    scheme, module = Counter(), network(7, 5)
    settings = {"wscheme": scheme, "arch": lambda *_: module, "max_project_steps": 10}
    first, second = (run(shop(), iterations=3, **settings) for _ in range(2))
    assert_array_equal(first.q, second.q)
    assert (scheme.calls, second.parts["wscheme"].calls) == (0, 3)


def test_an_instance_that_cannot_be_copied_is_refused():
    scheme = Counter()
    scheme.lock = threading.Lock()
    with pytest.raises(ValueError, match="each run needs a copy of it"):
        run(shop(), wscheme=scheme)


def test_double_q_starts_two_networks_apart_from_one_module():
    module = network(7, 5)
    result = run(shop(), arch=module, operator="double", iterations=1, lr=1e-12)
    first, second = (member[0].weight for member in result.network.members)
    assert torch.allclose(first, module[0].weight)
    assert (first - second).abs().mean() > 0.1
