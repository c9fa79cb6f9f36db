"""Cosines between gradients, against closed forms and plain autograd; and the RAM of Atari."""

import shlex
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fqi import deep, losses
from fqi.cli import main
from fqi.deep.experts import Expert, expert_file
from fqi.deep.plan import make_plan
from fqi.deep.probes.gradients import Critic, Gradients, find_critic, find_features, measure
from fqi.deep.trajectories import Recorder

from agents import Random
from examples import from_rows

pytestmark = [
    pytest.mark.usefixtures("in_tmp_path"),
    # As they must, with one action.
    pytest.mark.filterwarnings("ignore:.*returns_normalized is nan"),
]


def linear(features, rewards, weights, objective, *, td_lambda=1, **options):
    """A bias-free linear V on two walks along a chain."""
    count = len(features)
    rows = [(s, 0, s + 1 if s + 1 < count else -1, 1) for s in range(count)]
    options |= {"features": features, "initial": np.eye(count)[0], "discount": 0.5}
    plan = make_plan("td-lambda", {"env": from_rows(rows, np.c_[rewards], horizon=999, **options)})
    buffer = Expert(None, plan, epsilon=0, trust=False).fill(2 * count)
    network = nn.Linear(len(weights), 1, bias=False)
    network.load_state_dict({"weight": torch.tensor([weights], dtype=torch.float32)})
    return Gradients(Critic(network, lambda v: v, td_lambda), buffer, objective), plan.problem


def run(command):
    return main(shlex.split(command))


@pytest.mark.parametrize(
    ("objective", "td_lambda", "rewards", "sign"),
    [
        ("value", 1, [1, -1], 1),
        ("td", 1, [1, 1], 1),
        ("td", 1, [1, -4], -1),
        ("lambda", 1, [1, -4], 1),  # the first return is now below 0 too
        ("lambda", 0, [1, -4], -1),
    ],
)
def test_a_linear_value_has_the_cosine_of_its_features(objective, td_lambda, rewards, sign):
    gradients, _ = linear([[1, 0], [1, 1]], rewards, [0, 0], objective, td_lambda=td_lambda)
    cosines = gradients.cosines(np.array([0]), np.array([[0, 1]]))
    assert cosines[0] == pytest.approx([1, sign * 0.70711], abs=1e-5)


def test_one_hot_states_are_orthogonal_and_offsets_stay_in_their_episode():
    gradients, problem = linear(2 * np.eye(6), [1] * 6, [0] * 6, "td", grid_shape=(2, 3))
    features = find_features(gradients.buffer, problem, [])
    assert features.values[:6].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    found = measure(gradients, features, np.random.default_rng(0), anchors=99, partners=200)
    assert sorted(found["anchors"]) == list(range(12))
    for anchor, row in zip(found["anchors"], found["offset_cosine"], strict=True):
        expected = np.full(61, np.nan)
        expected[30 - anchor % 6 : 36 - anchor % 6] = np.eye(6)[anchor % 6]
        np.testing.assert_allclose(row, expected, atol=1e-6)
    distance = found["partner_distance"]
    assert set(distance.flat) == {0, 0.5, 1, 1.5}
    assert (distance == 0).mean() == pytest.approx(1 / 11, abs=0.02)  # never the anchor itself
    np.testing.assert_allclose(found["partner_cosine"], distance == 0, atol=1e-6)
    assert found["whole_cosine"] == pytest.approx([6**-0.5] * 12)
    assert found["whole_histogram"].tolist() == [0] * 70 + [12] + [0] * 29


def test_chunks_of_unequal_size_weigh_each_sample_alike():
    features = np.random.default_rng(0).normal(size=(257, 3)) + 1
    gradients, _ = linear(features, [0] * 257, [1, 2, 3], "value")
    assert gradients.whole["weight"][0].numpy() == pytest.approx(features.mean(axis=0), 1e-5)


def test_a_gradient_of_zero_has_a_cosine_of_zero():
    some, _ = linear([[0, 0], [1, 0], [1, 1]], [1, 0, 1], [0, 0], "td")
    assert some.is_zero.tolist() == [True, True, False] * 2
    assert some.with_whole == pytest.approx([0, 0, 1] * 2)
    assert some.cosines(np.arange(3), np.array([[0, 1, 2]] * 3)) == pytest.approx(
        np.diag([0, 0, 1])
    )
    assert linear([[1, 0], [1, 1]], [0, 0], [0, 0], "td")[0].with_whole.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("agent", "objective", "env"),
    [
        ("dqn", "td", "atari:breakout"),
        ("rainbow", "td", "grid16onehot"),
        ("qrdqn", "value", "gym:CartPole-v1"),
        ("a2c", "td", "gym:CartPole-v1"),
    ],
)
def test_cosines_are_those_of_plain_autograd(agent, objective, env):
    played = 32 if agent == "a2c" else 1  # its V is 0 until it has seen a rollout
    result = deep.run(agent, env=env, horizon=6, steps=played, num_envs=1, eval_episodes=0)
    result.save("agent.pt")
    buffer = Expert(expert_file("agent.pt"), result._plan, epsilon=1, trust=False).fill(6)
    gradients = Gradients(find_critic(result.agent.unwrapped, objective), buffer, objective)
    network, steps, rows = result.agent.network, np.arange(len(buffer)), []

    def outputs(step, **when):
        given = network(torch.from_numpy(buffer.games.observations(steps[[step]], **when)))
        return given[1] if agent == "a2c" else result.agent.head.q(given)[0]

    discount = 0.95 if env == "grid16onehot" else 0.99
    for step in steps:
        target = buffer._reward[step] + discount * outputs(step, following=True).max()
        value = outputs(step)[0 if agent == "a2c" else buffer.games.actions[step]]
        loss = outputs(step).max() if objective == "value" else losses.square_or_abs(value, target)
        parts = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        rows.append(torch.cat([x.flatten() for x in parts]).double().detach())
    unit, mean = nn.functional.normalize(torch.stack(rows)), torch.stack(rows).mean(0)
    found = gradients.cosines(steps[:3], np.tile(steps, (3, 1)))
    np.testing.assert_allclose(found, unit[:3] @ unit.T, atol=1e-3)
    np.testing.assert_allclose(gradients.with_whole, unit @ mean / mean.norm(), atol=1e-3)


def test_the_tool_probes_the_buffer_that_td_lambda_learned_from(capsys):
    settings = {"env": "gym:FrozenLake-v1", "buffer_size": 200, "expert_epsilon": 0.3, "seed": 4}
    result = deep.run("td-lambda", steps=5, arch="8", **settings)
    result.save("td.pt")
    assert run("deep gradients td.pt --objective lambda --anchors 9 --partners 5") == 0
    assert "Distances are in grid coordinates" in capsys.readouterr().out
    own = Gradients(find_critic(result.agent.unwrapped, "lambda"), result.agent._buffer, "lambda")
    with np.load("gradients.npz") as found:
        assert found["whole_cosine"] == pytest.approx(own.with_whole, abs=1e-6)
        assert found["gradient.1.weight"] == pytest.approx(own.whole["1.weight"].numpy(), abs=1e-6)
        assert found["offset_cosine"][:, 30] == pytest.approx([1] * 9, abs=1e-5)
        assert found["partner_cosine"].shape == found["partner_distance"].shape == (9, 5)
    assert Path("gradients.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective lambda", "objective 'lambda' needs a V, but this agent has a Q"),
        ("--objective max", "invalid choice: 'max'"),
        ("--ram-bytes 128", "ram_bytes must be a whole number of at least 0 and at most 127"),
        ("--ram-bytes 99", "--ram-bytes is for an Atari game"),
        ("--anchors 0", "anchors must be"),
        ("--plot a.gif", "the name must end in"),
    ],
)
def test_the_tool_refuses_in_one_line(flags, message, capsys):
    deep.run("dqn", env="cliffwalk", steps=1, eval_episodes=0).save("dqn.pt")
    assert run(f"deep gradients dqn.pt {flags}") == 2
    assert message in capsys.readouterr().err
    assert not Path("gradients.npz").exists()


def test_the_tool_does_not_overwrite_its_experts_games(capsys):
    deep.run("dqn", env="cliffwalk", steps=1, eval_episodes=0).save("dqn.pt")
    assert run("deep play dqn.pt --out games.npz") == 0
    before = Path("games.npz").read_bytes()
    assert run("deep gradients dqn.pt --expert games.npz --out games.npz") == 2
    assert "an input of this command" in capsys.readouterr().err
    assert Path("games.npz").read_bytes() == before


@pytest.mark.parametrize("settings", [{}, {"sticky": 0.25, "horizon": 70, "frame_skip": 3}])
def test_the_ram_is_that_of_the_game_on_the_screen(settings):
    """In Breakout, byte 72 is where the paddle is, and byte 57 counts the lives."""
    problem = make_plan(Random, {"env": "atari:breakout", **settings}).problem
    rng, games, paddle = np.random.default_rng(0), 0, set()
    with closing(problem.make(1, 3, render=True, ram=True)) as envs:
        while games < 2:
            games += envs.step(rng.integers(4, size=1)).reset[0]
            # The vector environment shows the brighter of the last two frames.
            assert (envs.ram._console.getScreenRGB() <= envs.render()).all()
            assert envs.ram.read()[57] == envs._lives[0]
            paddle.add(envs.ram.read()[72])
        assert len(paddle) > 20
        envs.ram._console.act(0)
        with pytest.raises(ValueError, match="does not stay in step"):
            envs.step(np.array([0]))


def test_an_atari_buffer_has_the_same_games_with_ram_and_from_a_file():
    settings = {"env": "atari:breakout", "horizon": 100, "arch": "4"}
    deep.run("dqn", steps=1, eval_episodes=0, **settings).save("dqn.pt")
    plan = make_plan("td-lambda", settings | {"life_loss": True})
    buffer = Expert(expert_file("dqn.pt"), plan, epsilon=1, trust=False).fill(100, ram=True)
    steps, recorder, seen = np.arange(100), Recorder(plan.problem), []
    with closing(plan.problem.make(1, plan.seed("envs"))) as envs:
        for action in buffer.games.actions:
            seen.append(envs.step(action[None]))
            recorder.add(seen[-1])
    recorder.write("games.npz")
    whole_games = make_plan("td-lambda", settings)
    read = Expert(expert_file("games.npz"), whole_games, epsilon=0, trust=False).fill(1)
    for each in (buffer, read):
        assert (each.games.observations(steps) == [x.observation[0] for x in seen]).all()
        following = each.games.observations(steps, following=True)
        assert (following == [x.next_observation[0] for x in seen]).all()
    lost = np.flatnonzero([x.terminated[0] for x in seen[:-1]])
    assert np.flatnonzero(np.diff(buffer.ram[:, 57])).tolist() == lost.tolist() != []
    assert not buffer.neighbours(lost)[1][:, 31:].any()
    assert read.neighbours(lost)[1][:, 31].all()

    assert find_features(buffer, plan.problem, []).name == "all 128 bytes of RAM"
    command = "deep gradients dqn.pt --buffer-size 1 --expert-epsilon 1 --anchors 3 --partners 20"
    assert run(f"{command} --ram-bytes 57") == 0
    assert {0, 1} <= set(np.load("gradients.npz")["partner_distance"].flat) <= {0, 1, 2, 3, 4, 5}
    with pytest.raises(ValueError, match="give the --frame-stack and --color"):
        deep.run("td-lambda", expert="dqn.pt", frame_stack=2, **settings)
