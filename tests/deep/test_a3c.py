import copy
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from fqi import deep
from fqi.deep.agents.a3c import Samples, gradient_of, loss_of, play_for_samples
from fqi.deep.processes import Player, Report

from agents import Counting, built, corridor

TINY = {"env": corridor(), "arch": "16", "eval_episodes": 0}


class Clock(nn.Module):
    """A uniform policy, and a value of 100 plus the step that Counting shows."""

    def forward(self, observations):
        return torch.zeros(len(observations), 2), 100 + observations[:, 1]


class Odd(nn.Sequential):
    """A body with running statistics, and with a parameter that nothing reads."""

    def __init__(self, space):
        super().__init__(nn.Linear(2, 3), nn.BatchNorm1d(3))
        self.unused = nn.Parameter(torch.ones(1))


def send(agent, content):
    agent._receive(Report(0, 0, [], {}, content))


def some_samples(seed):
    rng = np.random.default_rng(seed)
    return Samples(rng.integers(4, size=8), rng.integers(2, size=8), rng.normal(size=8))


def flat(network, gradient):
    return np.concatenate([gradient.parameters[k].ravel() for k, _ in network.named_parameters()])


def gradient_of_the_update(agent, messages):
    seen = []
    agent._optimizer.register_step_pre_hook(
        lambda *_: seen.append(parameters_to_vector(x.grad for x in agent.network.parameters()))
    )
    for message in messages:
        assert not seen
        send(agent, message)
    (gradient,) = seen
    return gradient.numpy()


def test_the_known_loss():
    def network(observations):
        return torch.tensor([[0.25, 0.75]] * 2).log(), torch.tensor([0.5, 1])

    with built("a3c", **TINY, normalize_returns=False, ent_wt=0.01) as (agent, ctx):
        network.scale = agent.network.scale
        loss_of(ctx, network, Samples(np.zeros(2, int), np.array([0, 1]), np.array([1.0, 0])))
    expected = {"loss_policy": 0.20273, "loss_value": 0.625, "entropy": 0.56234}
    expected |= {"loss_entropy": -0.0056234, "loss_total": 0.20273 + 0.625 - 0.0056234}
    expected |= {"advantage": -0.25, "values": 0.75, "batch_rewards": 0.5}
    assert {k: x.item() for k, (x,) in ctx._state.recorded.items()} == pytest.approx(
        expected, abs=1e-5
    )


def test_errors_are_measured_in_the_deviation_of_the_returns():
    """The returns have a mean of 500 and a deviation of 200, and the critic puts out 0."""
    with built("a3c", **TINY) as (agent, ctx):
        agent.network.critic.weight.data.zero_()
        loss_of(ctx, agent.network, Samples(np.arange(2), np.arange(2), np.array([300.0, 700])))
    found = [ctx._state.recorded[name][0].item() for name in ("values", "loss_value")]
    assert found == pytest.approx([500, 1])


def test_a_column_of_values_is_not_broadcast():
    def network(observations):
        return torch.zeros(8, 2), torch.zeros(8, 1)

    with built("a3c", **TINY) as (agent, ctx):
        network.scale = agent.network.scale
        with pytest.raises(ValueError, match="has shape"):
            loss_of(ctx, network, some_samples(0))


@pytest.mark.parametrize(
    ("truncate", "discount", "returns"),
    [
        (False, 1, [6 + 103, 9, 7, 4]),
        (True, 1, [6 + 103, 9 + 104, 7 + 104, 4 + 104]),
        (True, 0.5, [2.75 + 103 / 8, 4.5 + 104 / 8, 5 + 104 / 4, 4 + 104 / 2]),
    ],
)
def test_each_step_is_sent_once_with_its_n_step_return(truncate, discount, returns):
    settings = {"n_steps": 3, "num_envs": 1, "micro_batch_size": 6, "discount": discount}
    with (
        built("a3c", env=lambda: Counting(4, truncate=truncate), **settings) as (_, ctx),
        closing(ctx.plan.problem.make(1, 0)) as envs,
    ):
        messages = play_for_samples(ctx, Clock(), Player(envs))
        first, second = next(messages), next(messages)
    assert [*first.returns, *second.returns] == returns * 3
    assert [*first.observation[:, 1], *second.observation[:, 1]] == [0, 1, 2, 3] * 3


def test_environments_have_a_window_each_and_every_game_is_counted():
    settings = {"n_steps": 3, "num_envs": 2, "micro_batch_size": 7, "discount": 1}
    with (
        built("a3c", env=lambda: Counting(2, 3), **settings) as (_, ctx),
        closing(ctx.plan.problem.make(2, 0)) as envs,
    ):
        samples = next(play_for_samples(ctx, Clock(), player := Player(envs)))
    assert samples.returns.reshape(4, 2).T.tolist() == [[3, 2, 3, 2], [6, 5, 3, 6]]
    assert player.games == [(4, 3), (6, 6), (8, 3), (12, 3), (12, 6)]


def test_the_mean_of_two_gradients_is_that_of_the_joined_batch():
    settings = TINY | {"max_grad_norm": 0, "micro_batches": 2, "normalize_returns": False}
    batches = [some_samples(0), some_samples(1)]
    with built("a3c", **settings) as (agent, _):
        joined = gradient_of_the_update(agent, batches)
    with built("a3c-grad", **settings) as (agent, ctx):
        messages = [gradient_of(ctx, copy.deepcopy(agent.network), each) for each in batches]
        summed = gradient_of_the_update(agent, messages)
    assert np.linalg.norm(joined) > 0.1
    np.testing.assert_allclose(summed / 2, joined, atol=1e-6)


def test_gradients_are_clipped_before_and_after_their_sum():
    with built("a3c-grad", **TINY, max_grad_norm=0.01) as (agent, ctx):
        network = agent.network
        messages = [gradient_of(ctx, copy.deepcopy(network), some_samples(0)) for _ in range(2)]
        one = flat(network, messages[0])
        assert np.linalg.norm(one) == pytest.approx(math.hypot(0.01, 0.01), rel=1e-4)
        np.testing.assert_allclose(gradient_of_the_update(agent, messages), one, atol=1e-6)


def test_a_gradient_may_be_absent_and_running_statistics_reach_the_learner():
    with built("a3c-grad", env=lambda: Counting(3), arch=Odd, micro_batches=1) as (agent, ctx):
        samples = some_samples(0)._replace(observation=np.arange(16.0).reshape(8, 2))
        message = gradient_of(ctx, own := copy.deepcopy(agent.network), samples)
        send(agent, message)
    assert "body.unused" not in message.parameters
    assert agent.network.body.unused.item() == 1
    assert not torch.equal(agent.network.critic.weight, own.critic.weight)
    assert own.body[1].running_mean.any()
    assert torch.equal(agent.network.body[1].running_mean, own.body[1].running_mean)


def test_actions_are_drawn_from_the_softmax():
    with built("a3c", **TINY) as (agent, _), torch.no_grad():
        agent.network.actor.weight.zero_()
        agent.network.actor.bias.copy_(torch.tensor([0.25, 0.75]).log())
        assert agent.act(np.zeros(20_000, int)).mean() == pytest.approx(0.75, abs=0.01)
        assert agent.act(np.zeros(99, int), greedy=True).all()


@pytest.mark.parametrize("name", ["a3c", "a3c-grad"])
def test_demonstrations_are_imitated_for_their_steps(name, tmp_path):
    np.savez(tmp_path / "demo.npz", observations=[1, 2, 3, 3], actions=[1, 1, 0], lengths=[3])
    settings = {"demonstrations": tmp_path / "demo.npz", "micro_batches": 1, "lr": 0.01}
    settings |= {"demo_prob": 1, "demo_steps": 30, "demo_late_prob": 0, "ent_wt": 0.01}
    start = Samples(np.zeros(2, int), np.arange(2), np.zeros(2))
    with built(name, **TINY, **settings) as (agent, ctx):
        for _ in range(40):
            ctx.count(1)
            own = copy.deepcopy(agent.network)
            send(agent, start if name == "a3c" else gradient_of(ctx, own, start))
    assert list(agent.act(np.arange(1, 4), greedy=True)) == [1, 1, 0]
    assert len(loss := ctx._state.recorded["demo_loss"]) == 30
    assert loss[-1] < 0.2 < loss[0] == pytest.approx(math.log(2), abs=0.1)


@pytest.mark.parametrize(("name", "processes"), [("a3c", 1), ("a3c-grad", 2)])
def test_it_learns_the_corridor(name, processes):
    settings = {"processes": processes, "micro_batch_size": 32, "micro_batches": 2, "num_envs": 16}
    settings |= {"lr": 0.02, "log_period_steps": 10**6}
    last = deep.run(name, **TINY, **settings, steps=8000).progress.iloc[-1]
    assert last.returns_exact == pytest.approx(1)
    assert last.returns > 0.8
    assert last.loss_value < 0.3  # of the returns' variance
    assert last.loss_entropy > -0.1  # the processes know how far the run is


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a3c", "a3c-grad"])
def test_it_learns_cartpole(name):
    result = deep.run(name, env="gym:CartPole-v1", seed=10)
    assert result.progress.returns.iloc[-1] >= 400
