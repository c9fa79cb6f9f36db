"""What agents see of an environment, and what a trained one gives back to it."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from fqi import deep
from fqi.deep.bodies import newest_frames

from agents import Random, built, collect, corridor

QUICK = {"steps": 1, "arch": "4", "eval_episodes": 0}


class Showing(gymnasium.Env):
    """Shows one observation, and pays the action that it is given."""

    def __init__(self, observations, seen, actions=None):
        self.observation_space, self.seen = observations, seen
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, float(np.sum(action)), True, False, {}


class Reusing(gymnasium.Env):
    """x is 0 at a reset and 1 after it, in an array that all instances share. A step pays x."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(1)
    x = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.x[0] = self.paid = 0
        return self.x, {}

    def step(self, action):
        reward, self.paid = self.paid, 1
        self.x[0] = 1
        return self.x, reward, False, False, {}


def test_an_environment_may_reuse_its_array():
    steps = collect(env=Reusing, horizon=2, num_envs=2, steps=8).steps
    assert [step.observation.ravel().tolist() for step in steps] == [[0, 0], [1, 1]] * 2
    assert all(step.next_observation.all() for step in steps)
    settings = {"steps": 2400, "warmup_steps": 40, "target_period_updates": 10, "lr": 0.01}
    agent = deep.run("dqn", env=Reusing, horizon=2, discount=0.5, arch="16", **settings).agent
    assert_allclose(agent.q_values([[0], [1]]), [[1], [2]], atol=0.02)


def test_one_environment_cannot_stand_for_several():
    env = Reusing()
    with pytest.raises(ValueError, match="must make a new environment at each call"):
        deep.run("dqn", env=lambda: env)


def bytes_between(low, high, shape=None):
    return spaces.Box(np.uint8(low), np.uint8(high), shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "seen", "expected"),
    [
        (bytes_between(0, 1, (2,)), np.uint8([0, 1]), [0, 1]),
        (bytes_between(0, 255, (1,)), np.uint8([51]), [0.2]),
        (bytes_between([10, 7], [20, 7]), np.uint8([15, 7]), [0.5, 0]),
        (spaces.Box(0, 9, (1,), np.int64), np.array([3]), [3]),
        (
            spaces.Dict(a=bytes_between(0, 4, (1,)), b=spaces.Box(0, 9, (1,))),
            {"a": np.uint8([1]), "b": np.float32([5])},
            [0.25, 5],
        ),
        (
            spaces.Tuple([spaces.Discrete(2), spaces.Tuple([bytes_between(0, 200, (1,))])]),
            (1, (np.uint8([100]),)),
            [0, 1, 0.5],
        ),
    ],
)
def test_bytes_are_scaled_by_their_bounds(space, seen, expected):
    agent = collect(env=lambda: Showing(space, seen), steps=1)
    rows = agent.ctx.tensor(agent.steps[0].observation)
    assert_allclose(agent.ctx.body()[0][0](rows), [expected], rtol=1e-6)
    assert_allclose(newest_frames(rows, agent.ctx.plan.problem), [expected], rtol=1e-6)


def test_an_image_of_zeros_and_ones_is_seen_as_black_and_white():
    image = np.random.default_rng(0).integers(2, size=(36, 36, 3), dtype=np.uint8)

    def q_values(top):
        space = bytes_between(0, top, image.shape)
        with built("dqn", env=lambda: Showing(space, top * image)) as (agent, _):
            return agent.q_values(top * image[None])

    assert_allclose(q_values(1), q_values(255), rtol=1e-5)


class Mission(spaces.Space):
    """Text of a package's own kind, which cannot say whether it fits an array."""


@pytest.mark.parametrize("text", [Mission(), spaces.Text(9), spaces.Sequence(spaces.Discrete(2))])
def test_of_a_dict_only_the_numbers_count(text):
    space = spaces.Dict(direction=spaces.Discrete(2), mission=text, view=spaces.Box(0, 9, (1,)))
    seen = {"direction": 1, "mission": "go home", "view": np.float32([7])}
    agent = collect(env=lambda: Showing(space, seen), steps=1)
    assert agent.steps[0].observation.tolist() == [[0, 1, 7]]
    assert agent.act([seen] * 3).shape == (3,)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Showing(Mission(), "go"), "a Mission, have no part that is an array of numbers"),
        (Showing(spaces.Dict(a=spaces.Text(2)), {"a": "go"}), "a Dict, have no part"),
        (Showing(spaces.Box(0, 1, (2,)), np.zeros(3)), r"has shape \(3,\), not \(2,\)"),
        (Showing(bytes_between(0, 1, (1,)), np.array([0.5])), "does not fit its space"),
        (Showing(spaces.Dict(a=spaces.Discrete(2)), {}), r"does not fit its space \(KeyError"),
        (Showing(spaces.Discrete(2), -1), "the observation -1 is not in its space"),
        (Showing(spaces.Discrete(2), 0, spaces.Text(2)), "its actions are a Text"),
        (Showing(spaces.Discrete(2), 0, spaces.Box(0, 5, (1,), int)), "a Box of whole numbers"),
        (Showing(spaces.Discrete(2), 0, spaces.Box(0, np.inf, (1,))), "have no bounds"),
    ],
)
def test_a_space_that_cannot_be_used_gets_one_line(env, message):
    with pytest.raises(ValueError, match=f"^<lambda>: .*{message}[^\n]*$"):
        deep.run(Random, env=lambda: copy.copy(env), steps=1)


def shifted():
    return Showing(spaces.Discrete(2, start=5), 6, spaces.Discrete(3, start=-1))


@pytest.mark.parametrize("name", ["dqn", "a2c"])
def test_a_bare_act_is_greedy_and_in_the_environments_own_terms(name, tmp_path):
    result = deep.run(name, env=shifted, **QUICK)
    last = result.agent.network.actor if name == "a2c" else result.agent.network.last
    torch.nn.init.zeros_(last.weight)
    for best in range(3):
        last.bias.data = 0.1 * torch.eye(3)[best]
        assert result.agent.act([5, 6] * 20).tolist() == [best - 1] * 40
    result.save(tmp_path / "agent.pt")
    loaded = deep.load(tmp_path / "agent.pt", env=shifted)
    assert loaded.act([6]).tolist() == loaded.act(np.array([[0, 1]])).tolist() == [1]
    assert set(loaded.act([6] * 99, greedy=False)) == {-1, 0, 1}


def test_a_plugins_actions_are_brought_to_the_bounds_of_a_box():
    class Fixed(Random):
        def act(self, observations, *, greedy=False):
            return np.tile([-1, 0.5, 1] if greedy else [0, 0, 0], (len(observations), 1))

    actions = spaces.Box(np.float32([2, 0, -3]), np.float32([4, 8, -1]))
    result = deep.run(Fixed, env=lambda: Showing(spaces.Discrete(1), 0, actions), steps=1)
    assert result.agent.act([0]).tolist() == [[2, 6, -1]]
    assert result.progress.returns_eval.tolist() == [7]


def test_a_trained_agent_has_the_attributes_of_the_agent_itself():
    agent = deep.run(Random, env=corridor(), steps=3).agent
    agent.mine = 1
    assert (type(agent.unwrapped), agent.unwrapped.mine, len(agent.steps)) == (Random, 1, 3)
    assert copy.copy(agent).steps is agent.steps


@pytest.mark.parametrize(
    ("env", "observations", "message"),
    [
        ("gym:CartPole-v1", np.zeros(4), r"a batch of observations of shape \(4,\)"),
        ("cliffwalk", 3, r"such as \[observation\]"),
        (corridor(), [-1], "whole numbers from 0 to 3"),
    ],
)
def test_act_refuses_what_is_no_batch_of_observations(env, observations, message):
    with pytest.raises(ValueError, match=message):
        deep.run("dqn", env=env, **QUICK).agent.act(observations)


@pytest.mark.parametrize("as_arch", [lambda module: module, lambda module: lambda space: module])
def test_a_users_module_is_copied_for_each_network_and_run(as_arch):
    module = torch.nn.Linear(4, 3)
    before = copy.deepcopy(module.state_dict())
    settings = {"env": "gym:CartPole-v1", "steps": 240, "n_steps": 5, "eval_episodes": 0}
    first, second = (deep.run("a2c", arch=as_arch(module), **settings).agent for _ in range(2))
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict())
    assert not torch.equal(first.network.body.weight, first.network.critic_body.weight)


def test_twin_critics_share_nothing_of_a_users_module():
    with built("sac", arch=torch.nn.Linear(3, 3)) as (agent, _):
        networks = agent.network, *agent._critics, *agent._targets
        assert len({network.body.weight.data_ptr() for network in networks}) == 5
        q1, q2 = agent._critics(torch.ones(1, 3), torch.ones(1, 1))
        assert q1 != q2


def test_an_instance_as_the_loss_carries_nothing_over():
    class Growing:
        calls = 0

        def __call__(self, q, target):
            self.calls += 1
            return self.calls * (q - target) ** 2

    settings = {"env": corridor(), "loss": Growing(), "warmup_steps": 8} | QUICK | {"steps": 40}
    assert_array_equal(*(deep.run("dqn", **settings).progress.loss_total for _ in range(2)))


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("dqn", {"n_steps": 10**9}, "at most 1,000,"),
        ("a2c", {"n_steps": 10**4, "num_envs": 1000}, "n_steps times num_envs is 10,000,000, and"),
        ("a3c", {"micro_batch_size": 10**6}, "the limit is 1,000,000"),
        ("qrdqn", {"atoms": 1000, "batch_size": 2000}, "the limit is 1,000 for samples"),
        ("dqn", {"env": "atari:pong", "batch_size": 10**5}, "the limit is 35,430 for samples"),
        ("dqn", {"steps": 10**9, "log_period_steps": 1}, "the limit of 1,000,000 rows"),
    ],
)
def test_absurd_sizes_are_refused(agent, settings, message):
    with pytest.raises(ValueError, match=message):
        deep.run(agent, **settings)
