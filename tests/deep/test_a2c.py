import copy
from contextlib import closing

import numpy as np
import pytest
import torch

from fqi import deep

from agents import Counting, built, corridor

TINY = {"env": corridor(), "arch": "16", "eval_episodes": 0, "num_envs": 8, "n_steps": 5}


def loss_by_definition(network, steps, td_lambda):
    """Sample by sample, with the advantage as the sum of discounted one-step errors."""

    def value(observation):
        return network(torch.tensor(observation[None]))[1][0]

    total = 0
    for t, env in np.ndindex(len(steps), len(steps[0].action)):
        advantage = 0
        for k, step in enumerate(steps[t:]):
            following = 0 if step.terminated[env] else value(step.next_observation[env]).item()
            error = step.reward[env] + 0.9 * following - value(step.observation[env]).item()
            advantage += (0.9 * td_lambda) ** k * error
            if step.reset[env]:
                break
        logits, (v,) = network(torch.tensor(steps[t].observation[env][None]))
        policy = torch.distributions.Categorical(logits=logits[0])
        total += -advantage * policy.log_prob(torch.tensor(steps[t].action[env]))
        total += 0.5 * (v - v.item() - advantage) ** 2 - 0.3 * policy.entropy()
    return total / (t + 1) / (env + 1)


class Scaled(Counting):
    def reset(self, **options):
        return super().reset(**options)[0] % 5, {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation % 5, *rest


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(("td_lambda", "max_grad_norm"), [(1, 0), (0.5, 0), (1, 0.01)])
def test_an_update_is_a_step_down_the_defined_loss(truncate, td_lambda, max_grad_norm):
    settings = {"optimizer": "sgd", "lr": 1, "discount": 0.9, "ent_wt": 0.3, "num_envs": 2}
    settings |= {
        "td_lambda": td_lambda,
        "max_grad_norm": max_grad_norm,
        "arch": "8",
        "n_steps": 5,
        "normalize_returns": False,
    }
    with (
        built("a2c", env=lambda: Scaled(2, 3, truncate=truncate), **settings) as (agent, ctx),
        closing(ctx.plan.problem.make(2, 0)) as envs,
    ):
        agent.network.actor.weight.data *= 100  # far from uniform, where the entropy is flat
        before, steps = copy.deepcopy(agent.network), []
        for _ in range(5):
            steps.append(envs.step(agent.act(envs.observation)))
            agent.learn(steps[-1])
    loss = loss_by_definition(before, steps, td_lambda)
    expected = torch.cat([x.ravel() for x in torch.autograd.grad(loss, before.parameters())])
    if max_grad_norm:  # the actor and the critic are clipped apart
        named = before.named_parameters()
        of_critic = torch.cat([torch.full((x.numel(),), "critic" in name) for name, x in named])
        for part in (of_critic, ~of_critic):
            expected[part] *= max_grad_norm / expected[part].norm()
    old, new = (
        torch.nn.utils.parameters_to_vector(x.parameters()) for x in (before, agent.network)
    )
    torch.testing.assert_close(old - new, expected, atol=2e-5, rtol=1e-4)
    assert ctx._state.recorded["loss_total"][0].item() == pytest.approx(loss.item(), rel=1e-5)


def test_the_scale_is_the_mean_and_deviation_of_all_returns():
    batches = np.random.default_rng(0).normal([[1e4], [3e4], [-2e4]], 5e3, (3, 16))
    with built("a2c", **TINY) as (agent, ctx):
        scale = agent.network.scale
        assert (scale(torch.ones(())), scale.unit) == (0, 1)
        for batch in batches:
            scale.add(ctx.tensor(batch))
    expected = batches.mean() + np.array([0, 2]) * batches.std()
    assert scale(torch.tensor([0, 2])).tolist() == pytest.approx(expected, rel=1e-5)
    assert scale.unit.item() == pytest.approx(batches.std(), rel=1e-5)


@pytest.mark.parametrize("factor", [2**-20, 2**20])
def test_the_scale_of_the_rewards_changes_only_the_values(factor):
    def outputs(factor):
        agent = deep.run("a2c", **TINY | {"env": corridor(factor)}, steps=400).agent
        return agent.network(torch.arange(4))

    (logits, values), (scaled_logits, scaled_values) = outputs(1), outputs(factor)
    assert logits.abs().max() > 0.05
    torch.testing.assert_close(scaled_logits, logits)
    torch.testing.assert_close(scaled_values / factor, values)


@pytest.mark.parametrize(("anneal", "lr", "ent_wt"), [(True, 0.2, 2 * 0.003**0.5), (False, 0.4, 2)])
def test_the_rate_and_the_entropy_bonus_halfway_through_a_run(anneal, lr, ent_wt):
    with (
        built("a2c", **TINY, steps=80, lr=0.4, ent_wt=2, anneal=anneal) as (agent, ctx),
        closing(ctx.plan.problem.make(8, 0)) as envs,
    ):
        for _ in range(5):
            ctx.count(8)
            agent.learn(envs.step(agent.act(envs.observation)))
    assert agent._optimizer.param_groups[0]["lr"] == pytest.approx(lr)
    (bonus,), (entropy,) = ctx._state.recorded["loss_entropy"], ctx._state.recorded["entropy"]
    assert -bonus / entropy == pytest.approx(ent_wt)


def test_actions_are_drawn_from_the_softmax():
    with built("a2c", **TINY) as (agent, _), torch.no_grad():
        agent.network.actor.weight.zero_()
        agent.network.actor.bias.copy_(torch.tensor([0.25, 0.75]).log())
        assert agent.act(np.zeros(20_000, int)).mean() == pytest.approx(0.75, abs=0.01)
        assert agent.act(np.zeros(99, int), greedy=True).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.01},
        {"optimizer": "adam", "lr": 0.02, "td_lambda": 0.95},
        {"optimizer": "sgd", "lr": 1},
    ],
)
def test_it_learns_the_corridor(settings):
    log = deep.run("a2c", **TINY, **settings, steps=6000, log_period_steps=3000).progress
    assert log.returns_exact.iloc[-1] == pytest.approx(1)
    assert log.returns.iloc[-1] > 0.8
    assert "q_error_max" not in log


@pytest.fixture
def demonstration(tmp_path):
    """Three steps towards the reward and then away from it, as a user would save them."""
    np.savez(tmp_path / "demo.npz", observations=[0, 1, 2, 3, 3], actions=[1, 1, 1, 0], lengths=[4])
    return tmp_path / "demo.npz"


def test_demonstrations_are_imitated(demonstration):
    settings = TINY | {"env": corridor().replace(horizon=1), "steps": 2000, "lr": 0.003}
    result = deep.run("a2c", **settings, demonstrations=demonstration, demo_prob=1)
    assert list(result.agent.act(np.arange(1, 4), greedy=True)) == [1, 1, 0]
    assert result.progress.demo_loss.iloc[-1] < result.progress.demo_loss.dropna().iloc[0]


def test_imitation_becomes_rare_after_its_steps(demonstration):
    chances = {"demo_prob": 1, "demo_steps": 200, "demo_late_prob": 0}
    agent = deep.run("a2c", **TINY, steps=800, demonstrations=demonstration, **chances).agent
    assert len(agent._ctx._state.recorded["demo_loss"]) == 200 // (8 * 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [1, 1, 2, 0]}, "demo.npz: actions must be whole numbers from 0 to 1"),
        ({"actions": [1, 1, 0.5, 0]}, "actions must be whole numbers"),
        ({"observations": [0, 1, 2, 3]}, r"observations must have shape \(5,\), not \(4,\)"),
        ({"observations": [0, 1, 2, 3, np.nan]}, "observations must be finite"),
        ({"lengths": [4, 0]}, "episode 1 has no steps"),
        ({"lengths": 4}, "lengths must list"),
        ({"format_version": 2}, "upgrade fqi"),
    ],
)
def test_bad_demonstrations_are_refused(demonstration, change, message):
    with np.load(demonstration) as file:
        arrays = dict(file)
    np.savez(demonstration, **arrays | change)
    with pytest.raises(ValueError, match=message):
        deep.run("a2c", **TINY, demonstrations=demonstration)


@pytest.mark.slow
def test_it_learns_cartpole_and_keeps_it():
    result = deep.run("a2c", env="gym:CartPole-v1", seed=10)
    assert result.progress.returns.iloc[-1] >= 475


@pytest.mark.slow
def test_it_finds_the_way_past_lava(tmp_path):
    (tmp_path / "lava.txt").write_text("S....\nLLL..\n.....\nR....\n")
    last = deep.run("a2c", env=tmp_path / "lava.txt", seed=10).progress.iloc[-1]
    assert last.returns_exact > 0.95 * last.returns_optimal > 0
