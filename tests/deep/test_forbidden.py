"""Agents on MDPs that forbid actions. MDPEnv refuses one, so a run that ends has taken none."""

import shlex

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from fqi import deep
from fqi.cli import main
from fqi.gym import MDPEnv

from agents import Random, collect
from examples import from_rows

NO = -np.inf
FEATURES = {"distinct": [[1.0, 0], [0, 1]], "aliased": [[1.0], [1.0]], "none": None}


def toll_road(features="none", **options):
    """Two states in a row, each with its own forbidden action. The best return is -2 - 4."""
    rows = [(0, 1, 1, 1), (0, 2, -1, 1), (1, 0, -1, 1), (1, 2, -1, 1)]
    rewards = [[NO, -2, -9], [-8, NO, -4]]
    options |= {"features": FEATURES[features], "initial": [1, 0], "discount": 0.5}
    return from_rows(rows, rewards, **options)


class Ranking(Random):
    """Prefers action 0 to 1, and 1 to 2."""

    def act(self, observations, *, greedy=False, allowed=None):
        return allowed.argmax(axis=1)


@pytest.mark.parametrize("features", FEATURES)
def test_the_exact_return_is_what_playing_gives(features):
    result = deep.run(Ranking, env=toll_road(features), steps=2)
    row = result.progress.iloc[-1]
    assert row.returns_exact == pytest.approx(-10)
    assert row.returns == row.returns_eval == -10
    first, last = result.agent.steps
    assert_array_equal(first.allowed, [[False, True, True]])
    for mask in (first.next_allowed, last.allowed, last.next_allowed):
        assert_array_equal(mask, [[True, False, True]])


def test_a_plugin_that_takes_a_forbidden_action_is_told_of_the_mask():
    with pytest.raises(ValueError, match=r"which is forbidden .* give act a parameter allowed"):
        deep.run(Random, env=toll_road(), steps=99)


def test_a_plugin_without_that_parameter_works_if_it_keeps_to_the_rules():
    class Careful(Random):
        def act(self, observations, *, greedy=False):
            return self.ctx.mdp.allowed[observations].argmax(axis=1)

    assert deep.run(Careful, env=toll_road(), steps=2).progress.returns_eval.iloc[-1] == -10


def test_nothing_is_masked_where_nothing_is_forbidden():
    agent = collect(env="gym:Taxi-v4(fickle_passenger=True)", steps=2)
    assert agent.steps[0].allowed is agent.replay.sample(1).next_allowed is None


def test_replay_keeps_the_mask_of_the_state_where_a_time_limit_struck():
    class Collecting(Ranking):
        def __init__(self, ctx):
            super().__init__(ctx)
            self.replay = deep.Replay(ctx, 10)

        def learn(self, step):
            self.replay.add(step)

    agent = deep.run(Collecting, env=toll_road("aliased"), horizon=1, num_envs=2, steps=60).agent
    batch = agent.replay.sample(50)
    assert_array_equal(batch.allowed, [[False, True, True]] * 50)
    assert_array_equal(batch.next_allowed, [[True, False, True]] * 50)


@pytest.mark.parametrize("double", [False, True])
def test_dqn_bootstraps_among_allowed_actions(double):
    """A forbidden action's value stays near 0, above every allowed one's."""
    settings = {"steps": 2400, "warmup_steps": 40, "target_period_updates": 10, "lr": 0.01}
    result = deep.run("dqn", env=toll_road(), arch="16", double=double, **settings)
    assert_allclose(result.agent.q_values([0, 1]), [[NO, -4, -9], [-8, NO, -4]], atol=0.05)
    assert result.agent.act([0, 1]).tolist() == [1, 2]
    assert result.progress.returns_exact.iloc[-1] == pytest.approx(-6)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("rainbow", {"warmup_steps": 40}),
        ("qrdqn", {"warmup_steps": 40}),
        ("a2c", {"n_steps": 3, "predict_frames": True}),
        ("empowerment", {}),
        ("a3c", {"processes": 1, "micro_batches": 1}),
        ("elastic", {"processes": 1, "batch_size": 8}),
    ],
)
def test_every_agent_keeps_to_the_mask_though_states_look_alike(agent, settings):
    env = toll_road("aliased")
    result = deep.run(agent, env=env, arch="4", steps=160, eval_epsilon=0.5, **settings)
    assert result.status == "finished"
    assert result.progress.returns_exact.iloc[-1] in (-10, -9, -6)
    if "entropy" in result.progress:  # of two actions, not of three
        assert 0 < result.progress.entropy.iloc[-1] <= np.log(2) + 1e-6
    assert result.agent.act([[1.0]], allowed=[[0, 0, 1]]).tolist() == [2]
    with pytest.raises(ValueError, match="do not tell which actions are allowed; pass allowed="):
        result.agent.act([[1.0]])


def test_an_mdp_inside_a_users_environment_keeps_its_masks():
    result = deep.run("dqn", env=lambda: MDPEnv(toll_road()), steps=80, warmup_steps=8, arch="4")
    assert result.progress.returns_eval.iloc[-1] in (-10, -9, -6)


def test_gcsl_keeps_to_a_grids_allowed_actions():
    grid = from_rows([(0, 1, 1, 1), (1, 0, 0, 1)], [[NO, 0], [0, NO]], grid_shape=(1, 2))
    settings = {"steps": 60, "explore_steps": 20, "warmup_steps": 20, "batch_size": 8, "arch": "4"}
    settings |= {"explore_epsilon": 0.5, "eval_epsilon": 0.5, "eval_episodes": 5}
    agent = deep.run("gcsl", env=grid, horizon=4, **settings).agent
    rows = np.float32([[0, column, 0, column, 0, 1, 4] for column in (0, 1)] * 50)
    actions = agent.act(rows, greedy=False)
    assert (set(actions[::2]), set(actions[1::2])) == ({1, 2}, {0, 2})


def test_the_tools_keep_to_the_mask(in_tmp_path, capsys):
    toll_road("distinct").save("road.npz")
    for agent in ("a2c", "c51"):
        deep.run(agent, env="road.npz", arch="4", steps=1).save(f"{agent}.pt")
    for command in (
        "play c51.pt --episodes 9 --epsilon 0.5 --out games.npz --plot c51.png",
        "gradients c51.pt --anchors 2 --partners 2 --buffer-size 9 --expert-epsilon 1",
        "probe a2c.pt --out probe.csv",
        "distill a2c.pt --states games.npz --epochs 1 --out student.pt",
    ):
        assert main(["deep", *shlex.split(command)]) == 0, capsys.readouterr().err
    entropy = np.genfromtxt("probe.csv", delimiter=",", names=True)["entropy"]
    assert entropy == pytest.approx(np.log(2), abs=0.01)


def test_an_agent_of_version_1_still_means_the_first_allowed_action(tmp_path):
    result = deep.run("dqn", env=toll_road(), arch="4", steps=1)
    result.agent.network.last.bias.data = torch.tensor([900.0, 0, 99])
    result.save(path := tmp_path / "agent.pt")
    assert deep.load(path, env=toll_road()).act([0, 1]).tolist() == [2, 0]
    torch.save(torch.load(path, weights_only=True) | {"format_version": 1}, path)
    assert deep.load(path, env=toll_road()).act([0, 1]).tolist() == [1, 0]
