import copy
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import fqi
from fqi import deep
from fqi.analysis.deep import draw_scores
from fqi.deep.agents import elastic
from fqi.deep.agents.elastic import Networks, Progress, play_and_learn, update
from fqi.deep.checkpoints import pack, unpack
from fqi.deep.processes import Player, Report, weights_of
from fqi.deep.replay import Batch

from agents import Counting, built, corridor
from examples import from_rows

TINY = {"env": corridor(), "arch": "16", "processes": 2}
ONE = torch.ones(1, 1)


def line(*weights):
    layer = nn.Linear(1, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)[:, None]
    return layer


def vector(network):
    return parameters_to_vector(network.parameters()).detach()


def report_from_elsewhere(ctx, loss):
    """Of a process whose networks differ from the master's."""
    networks = Networks(ctx)
    progress = Progress(weights_of(networks), np.arange(4), {"value": loss, "policy": loss})
    return networks, Report(1, 32, [], {}, progress)


@pytest.mark.parametrize(
    ("local", "strength", "after", "pull"),
    [
        (1, 0.1 * 2, (0.8, 0.2), 0.2),
        (-1, 0.1 * 2, (-0.8, -0.2), 0.2),
        (1, 100, (0.5, 0.5), 0.5),  # they meet, and do not pass
        (0, 1, (0, 0), 0),
        (1e-9, 1, (1e-9, 0), 0),
        (1, 0, (1, 0), 0),
        (1, math.inf, (1, 0), 0),
        (1, math.nan, (1, 0), 0),
        (math.inf, 1, (math.inf, 0), 0),
        (math.nan, 1, (math.nan, 0), 0),
    ],
)
def test_the_known_couplings(local, strength, after, pull):
    pair = line(local), line(0)
    found = elastic.couple(*pair, ONE, elastic.largest_difference, strength)
    exactly = {"rel": 1e-6, "abs": 0, "nan_ok": True}
    assert tuple(each.weight.item() for each in pair) == pytest.approx(after, **exactly)
    assert found == pytest.approx((abs(local), pull), **exactly)


@pytest.mark.parametrize(
    ("distance", "d", "gradient"),
    [
        (elastic.largest_policy_difference, 0.25, [0.25, -0.25]),
        (elastic.policy_divergence, 2 * 0.130812, [0.5, -0.5]),  # the reverse is 0.143841
    ],
)
def test_the_distances_between_policies(distance, d, gradient):
    local, master = line(0, 0), line(0, math.log(3))
    found = elastic.couple(local, master, torch.ones(2, 1), distance, 0.01)
    assert found == pytest.approx((d, 0.01 / d), rel=1e-5)
    moved = found.pull * torch.tensor(gradient)
    torch.testing.assert_close(vector(local), -moved)
    torch.testing.assert_close(vector(master), torch.tensor([0, math.log(3)]) + moved)


@pytest.mark.parametrize("distance", ["max", "kl"])
def test_a_negative_loss_also_pulls_together_and_the_sum_is_conserved(distance):
    with built("elastic", **TINY, distance=distance, lr=1e-3, elasticity=1) as (agent, ctx):
        master, (own, report) = vector(agent._master), report_from_elsewhere(ctx, -1.0)
        gap = (own["value"](torch.arange(4)) - agent._master["value"](torch.arange(4))).abs().max()
        agent._receive(report)
        torch.testing.assert_close(
            vector(agent._master) + vector(agent._local[1]), master + vector(own)
        )
        assert torch.equal(vector(agent._local[0]), master)
        pulled = report.content._replace(weights=weights_of(copy.deepcopy(agent._local[1])))
        agent._receive(report._replace(content=pulled))
    assert ctx._state.recorded["distance_value"][0] == pytest.approx(
        gap.item()
    )  # whatever the setting
    for name in ("value", "policy"):
        before, after = ctx._state.recorded[f"distance_{name}"]
        assert after < before
        assert ctx._state.recorded[f"pull_{name}"][0] == pytest.approx(1e-3 / before)


@pytest.mark.parametrize(("elasticity", "share"), [(2, 0.2), (100, 0.5)])
def test_weights_move_by_a_share_of_their_difference(elasticity, share):
    with built("elastic", **TINY, lr=0.1, elasticity=elasticity) as (agent, ctx):
        master, (own, report) = vector(agent._master), report_from_elsewhere(ctx, 1.0)
        agent._receive(report)
    move = share * (vector(own) - master)
    torch.testing.assert_close(vector(agent._master), master + move)
    torch.testing.assert_close(vector(agent._local[1]), vector(own) - move)


def test_weights_that_are_not_finite_do_not_reach_the_master():
    assert elastic.couple_weights(line(math.inf), master := line(1), 0.1) == (math.inf, 0)
    assert master.weight.item() == 1


@pytest.mark.parametrize("distance", ["weights", "max", "kl"])
def test_equal_networks_stay_as_they_are(distance):
    with built("elastic", **TINY, distance=distance) as (agent, ctx):
        before, report = vector(agent._master), report_from_elsewhere(ctx, 1.0)[1]
        same = report.content._replace(weights=weights_of(agent._master))
        agent._receive(report._replace(content=same))
    assert torch.equal(vector(agent._master), before)
    assert torch.equal(vector(agent._local[1]), before)


def test_no_elasticity_freezes_the_master():
    with built("elastic", **TINY, elasticity=0) as (agent, ctx):
        before, (own, report) = vector(agent._master), report_from_elsewhere(ctx, 1.0)
        agent._receive(report)
    assert torch.equal(vector(agent._master), before)
    assert torch.equal(vector(agent._local[1]), vector(own))


@pytest.mark.parametrize(
    ("quirks", "then", "value", "policy"),
    [
        ({}, 0.8, 1 + 0.1 * 3, 0.1 * 3 / 2 * 0.5 / 0.8),
        ({}, 0.2, 1 + 0.1 * 3, 0.1 * 3 / 2),
        ({"residual_gradient": True}, 0.2, 1 + 0.1 * 3 * (1 - 0.5 * 4), 0.1 * 3 / 2),
        ({"uncorrected_replay": True}, 0.8, 1 + 0.1 * 3, 0.1 * 3 / 2),
    ],
)
def test_an_update_with_and_without_each_quirk(quirks, then, value, policy):
    """V(x) = x, so δ = 2 + 0.5 · 4 - 1 = 3. The action had probability `then`, and now has 0.5."""
    row = [1.0], [1, math.log(then)], 2.0, 0.5, [4.0], 1.0, 0
    with built("elastic", **TINY, lr=0.1, normalize_returns=False, **quirks) as (agent, ctx):
        networks = nn.ModuleDict({"value": line(1), "policy": line(0, 0)})
        networks["scale"] = agent._master["scale"]
        optimizer = torch.optim.SGD(networks.parameters())
        loss = update(ctx, networks, optimizer, Batch(*(np.array([x, x]) for x in row)))
    assert vector(networks).tolist() == pytest.approx([value, -policy, policy])
    assert loss == pytest.approx({"value": 4.5, "policy": 20 * policy * math.log(2)})


@pytest.mark.parametrize("truncate", [False, True])
def test_a_process_scores_rewards_and_bootstraps_only_at_a_time_limit(truncate):
    """Episodes take one step, and V is 10 everywhere."""
    settings = {"batch_size": 4, "coupling_period_steps": 4, "lr": 1e-12, "discount": 0.5}
    settings |= {"num_envs": 1, "normalize_returns": False}
    with (
        built("elastic", env=lambda: Counting(1, truncate=truncate), **settings) as (agent, ctx),
        closing(ctx.plan.problem.make(1, 0)) as envs,
    ):
        head = agent._master["value"][-1]
        head.weight.data[:], head.bias.data[:] = 0, 10
        reports = play_and_learn(ctx, agent._master, Player(envs))
        assert next(reports) is None
        assert next(reports).loss["value"] == pytest.approx((1 + 5 * truncate - 10) ** 2 / 2, 1e-3)
    assert len(ctx._state.recorded["loss_value"]) == 4


def test_scores_are_sums_of_rewards_and_survive_a_checkpoint():
    settings = {"env": lambda: Counting(3, truncate=True), "processes": 2}
    with built("elastic", **settings) as (agent, ctx), closing(ctx.plan.problem.make(1, 0)) as envs:
        player = Player(envs)
        for _ in range(7):
            player.step(np.zeros(1, int))
        agent._receive(Report(0, player.steps, player.games, {}, None))
        agent._local[0]["value"][-1].bias.data[:] = 5
    with built("elastic", **settings, seed=1) as (resumed, _):
        resumed.set_state(unpack(pack(agent.get_state())))
        resumed._receive(Report(0, 2, [(2, -1.0)], {}, None))
    found = resumed.scores()
    assert list(found["episodes"]) == [3, 0]
    np.testing.assert_equal(found["scores"], [[np.nan] * 2 + [6] * 6 + [-1], [np.nan] * 9])
    assert torch.equal(vector(resumed._local), vector(agent._local))
    assert torch.equal(vector(resumed._master), vector(agent._master))


def test_the_networks_are_selu():
    with built("elastic", env="gym:CartPole-v1") as (agent, _):
        for name in ("value", "policy"):
            body, _ = agent._master[name]
            assert [type(layer) for layer in body[2::2]] == [nn.SELU, nn.SELU]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buffer_size": 64}, r"buffer_size \(64\) must exceed batch_size \(64\)"),
        ({"distance": "kld"}, "did you mean 'kl'"),
        ({"processes": 0}, "processes must be a whole number"),
        ({"env": "gym:Pendulum-v1"}, "needs discrete actions"),
        ({"processes": 256, "buffer_size": 10**9, "steps": 10**9}, "lower --buffer-size"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        deep.run("elastic", **TINY | settings)


@pytest.mark.slow
@pytest.mark.parametrize("distance", ["weights", "max", "kl"])
def test_the_master_learns_a_lock_and_the_figure_shows_it(distance, tmp_path):
    """Actions 0, 1, 0, 1 pay 0.25 each, and any other ends the episode."""
    rows = [(s, a, s + 1 if a == s % 2 and s < 3 else -1, 1) for s in range(4) for a in range(2)]
    lock = from_rows(rows, [[0.25, 0], [0, 0.25]] * 2, initial=[1, 0, 0, 0], horizon=10)
    settings = TINY | {"env": lock, "steps": 16_000, "num_envs": 8, "coupling_period_steps": 4}
    settings |= {"distance": distance}
    with built("elastic", **settings) as (untrained, _):
        assert list(untrained.act(np.arange(4), greedy=True)) != [0, 1, 0, 1]
    assert draw_scores(tmp_path) is None
    result = deep.run("elastic", **settings, log_period_steps=9000, logger=fqi.Logger(tmp_path))
    last, found = result.progress.iloc[-1], result.agent.scores()
    assert last.returns_exact == pytest.approx(1)
    assert last.returns_eval == 1
    assert found["episodes"].sum() == last.episodes
    lines, scores = draw_scores(tmp_path).axes[0].lines, found["scores"][1]
    _, _, faint, bold, master = (each.get_ydata() for each in lines)
    steps = lines[2].get_xdata()  # a long line is thinned
    np.testing.assert_equal(faint, scores[steps - 1])
    end = np.flatnonzero(~np.isnan(faint))[-1]
    assert bold[end] == pytest.approx(np.nanmean(scores[: steps[end]][-1000:]))
    assert list(master) == list(result.progress.returns_eval.dropna())


@pytest.mark.slow
def test_the_master_learns_cartpole_at_the_defaults():
    last = deep.run("elastic", env="gym:CartPole-v1", seed=10).progress.iloc[-1]
    assert last.returns_eval >= 400


@pytest.mark.slow
def test_a_process_that_overflows_ends_the_run_as_diverged():
    result = deep.run("elastic", **TINY, optimizer="sgd", lr=1e6, steps=10**8)
    assert result.status == "diverged"
    assert vector(result.agent._master).isfinite().all()
