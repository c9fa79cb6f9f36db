"""A2C's switches, and empowerment."""

import copy
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from fqi import deep, losses
from fqi.deep.agents.a2c import Variance
from fqi.deep.agents.empowerment import average_onwards
from fqi.deep.bodies import newest_frames

from agents import Counting, built, corridor
from examples import from_rows, one_state
from screens import Screen

TINY = {"env": corridor(), "arch": "16", "eval_episodes": 0, "num_envs": 8, "n_steps": 5}
PLAIN_SGD = {"optimizer": "sgd", "lr": 1, "max_grad_norm": 0, "ent_wt": 0, "value_wt": 0}
PLAIN_SGD |= {"normalize_returns": False}


def interact(agent, ctx, count):
    with closing(ctx.plan.problem.make(ctx.settings.num_envs, 0)) as envs:
        for _ in range(count):
            agent.learn(step := envs.step(agent.act(envs.observation)))
            yield step


def weights(module):
    return parameters_to_vector(x.contiguous() for x in module.parameters()).detach()


def gathered(steps, *names):
    return (torch.tensor(np.concatenate([getattr(x, name) for x in steps])) for name in names)


@pytest.mark.parametrize("optimizer", ["rmsprop", "adam", "sgd"])
@pytest.mark.parametrize("update", ["dry", "none"])
def test_without_steps_no_bit_changes(update, optimizer):
    trained = deep.run("a2c", **TINY, optimizer=optimizer, steps=80).agent.get_state()
    with built("a2c", **TINY, optimizer=optimizer, update=update, max_grad_norm=1e-3) as (it, ctx):
        it.set_state(copy.deepcopy(trained))
        list(interact(it, ctx, 15))
    state = it.get_state()
    torch.testing.assert_close(state["network"], trained["network"], rtol=0, atol=0)
    torch.testing.assert_close(*(x["optimizer"]["state"] for x in (state, trained)), rtol=0, atol=0)
    if update == "dry":
        both = math.hypot(1e-3, 1e-3)  # the actor's and the critic's
        assert list(map(float, ctx._state.recorded["grad_norm"])) == pytest.approx(
            [both] * 3, rel=1e-3
        )
    else:
        assert (ctx._state.recorded, it._forwards, it._steps) == ({}, [], [])


def test_a_dry_update_does_not_imitate_either(tmp_path):
    np.savez(tmp_path / "demo.npz", observations=[0, 1], actions=[1], lengths=[1])
    settings = TINY | {"update": "dry", "demonstrations": tmp_path / "demo.npz", "demo_prob": 1}
    with built("a2c", **settings) as (agent, ctx):
        before = weights(agent.network)
        list(interact(agent, ctx, 10))
    assert torch.equal(weights(agent.network), before)


def test_the_variance_is_of_each_coordinate():
    """Over all the numbers at once, it would be about 2,500."""
    variance = Variance()
    for vector in ([1.0, 100], [3, 100], [5, 100]):
        variance.add(torch.tensor(vector))
    assert variance.mean_variance() == pytest.approx((4 + 0) / 2)


def test_dry_updates_log_the_variance_of_their_gradients():
    with built("a2c", **TINY, update="dry") as (agent, ctx):
        gradients = [
            torch.cat([x.grad.flatten() for x in agent.network.parameters()])
            for t, _ in enumerate(interact(agent, ctx, 20))
            if t % 5 == 4
        ]
    (logged,) = ctx._state.recorded["grad_variance"]
    torch.testing.assert_close(logged, torch.stack(gradients).var(0).mean(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("reward", "limit", "used"), [(50, 10, 10), (-50, 10, -10), (50, 0, None)])
def test_only_the_actors_advantage_is_clamped(reward, limit, used):
    settings = PLAIN_SGD | {"value_wt": 0.5, "num_envs": 1, "n_steps": 1, "discount": 0}
    with built("a2c", env=one_state([reward, 2 * reward]), max_advantage=limit, **settings) as (
        agent,
        ctx,
    ):
        agent.network.actor.weight.data.zero_()
        agent.network.critic.weight.data.zero_()
        (step,) = interact(agent, ctx, 1)
    paid = step.reward[0]
    assert agent.network.actor.bias[step.action[0]].item() == pytest.approx((used or paid) / 2)
    assert agent.network.critic.bias.item() == pytest.approx(paid)


@pytest.mark.parametrize("truncate", [False, True])
def test_a_mask_lasts_for_its_own_environments_episode(truncate):
    settings = {"env": lambda: Counting(2, 3, truncate=truncate), "num_envs": 2, "arch": "2000"}
    with built("a2c", **settings, n_steps=4, trajectory_mask=True) as (agent, ctx):
        before = agent._mask.value
        for step in interact(agent, ctx, 7):
            after = agent._mask.value
            assert (before != after).any(1).tolist() == step.reset.tolist()
            assert after.unique().tolist() == [0, 1]
            assert after.mean() == pytest.approx(0.5, abs=0.04)
            before = after


def test_the_update_uses_the_masks_that_chose_the_actions_and_spares_the_critic():
    settings = TINY | PLAIN_SGD | {"discount": 0, "value_wt": 0.5}
    with built("a2c", **settings, trajectory_mask=True) as (agent, ctx):
        agent.network.actor.weight.data *= 100
        old, masks, steps = copy.deepcopy(agent.network), [agent._mask.value], []
        for step in interact(agent, ctx, 5):
            steps.append(step)
            masks.append(agent._mask.value)
    seen, action, reward = gathered(steps, "observation", "action", "reward")
    logits = old.actor(torch.cat(masks[:-1]) * old.body(seen))
    advantage = reward.float() - old.critic(old.critic_body(seen))[:, 0]
    loss = (losses.policy_gradient(logits, action, advantage) + 0.5 * advantage**2).mean()
    expected = parameters_to_vector(
        x.contiguous() for x in torch.autograd.grad(loss, old.parameters())
    )
    torch.testing.assert_close(weights(old) - weights(agent.network), expected)
    mean_logits = torch.stack([old.actor(x * old.body(seen)) for x in (0, 1)]).mean(0)
    torch.testing.assert_close(old(seen)[0], mean_logits)


@pytest.mark.parametrize("problem", [{}, {"env": Screen, "arch": "cnn", "num_envs": 2}])
def test_each_transition_gets_its_own_error_as_a_bonus_but_not_at_a_reset(problem):
    settings = TINY | PLAIN_SGD | {"discount": 0, "prediction_wt": 2, "curiosity_wt": 3} | problem
    with built("a2c", **settings, predict_frames=True) as (agent, ctx):
        old, decoder = copy.deepcopy(agent.network), copy.deepcopy(agent.predictor.decoder)
        steps = list(interact(agent, ctx, 5))
    names = "observation", "action", "reward", "next_observation", "reset"
    seen, action, reward, following, reset = gathered(steps, *names)
    assert 0 < reset.sum() < len(reset)
    frames = following[:, -1] / 255 if problem else torch.eye(4)[following]
    predicted = decoder(torch.cat([old.body(seen), torch.eye(2)[action]], 1))
    error = (predicted - frames).square().flatten(1).mean(1) * ~reset
    logits, values = old(seen)
    advantage = reward.float() - values + 3 * error
    loss = (losses.policy_gradient(logits, action, advantage) + 2 * error).mean()
    before = torch.nn.ModuleList([old, decoder])
    gradients = torch.autograd.grad(loss, list(before.parameters()), materialize_grads=True)
    after = torch.cat([weights(agent.network), weights(agent.predictor)])
    expected = torch.cat([x.flatten() for x in gradients])
    torch.testing.assert_close(weights(before) - after, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "frame"),
    [((40, 36), 1), ((40, 36, 3), 3), ((3, 40, 36), 3), ((2, 40, 36, 3), 3)],
)
def test_any_image_is_predicted_and_scaled_once(shape, frame):
    with built("a2c", env=lambda: Screen(shape), predict_frames=True) as (agent, ctx):
        frames = newest_frames(torch.full((1, *shape), 51, dtype=torch.uint8), ctx.plan.problem)
    torch.testing.assert_close(frames, torch.full((1, 40, 36, frame), 0.2))
    assert agent.predictor.decoder(torch.zeros(1, 514)).shape == frames.shape


def test_it_learns_the_corridor_and_its_frames_with_every_part():
    parts = {"trajectory_mask": True, "predict_frames": True, "max_advantage": 10}
    result = deep.run("a2c", **TINY, **parts, prediction_wt=1, steps=8000, lr=0.005, ent_wt=0.05)
    log = result.progress
    assert log.returns_exact.iloc[-1] == pytest.approx(1)
    assert log.prediction_error.iloc[-1] < log.prediction_error.dropna().iloc[0] / 20
    with built("a2c", **TINY, **parts) as (other, _):
        other.set_state(result.agent.get_state())
    assert torch.equal(weights(other.predictor), weights(result.agent.predictor))


@pytest.mark.parametrize(
    ("ended", "expected"),
    [([0, 0, 0, 0], [0.8125, 1.5, 2.5, 4]), ([0, 1, 0, 0], [1, 2, 2.5, 4])],
)
def test_the_average_stops_at_an_episodes_end(ended, expected):
    found = average_onwards(np.arange(1.0, 5), 0.5, np.array(ended, bool))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("utility", ["information", "error", "reversal"])
def test_empowerment_descends_its_defined_loss(utility):
    settings = TINY | {"num_envs": 1, "n_steps": 8, "utility": utility, "max_grad_norm": 0}
    with built("empowerment", **settings | {"env": corridor().replace(horizon=2)}) as (agent, ctx):
        old, steps = copy.deepcopy(agent._networks), list(interact(agent, ctx, 8))
    s, a, s_next = gathered(steps, "observation", "action", "next_observation")
    logits = old.inverse(s, s_next)[0], old.inverse(s_next, s)[0], old.actor(s)
    log_q, log_q_reversed, log_pi = (x.log_softmax(1)[range(8), a] for x in logits)

    def averaged(x):
        ends = [next(k for k in range(t, 8) if steps[k].reset[0] or k == 7) for t in range(8)]
        tails = [x[t : end + 1] for t, end in enumerate(ends)]
        return torch.stack([(0.9 ** torch.arange(len(tail)) * tail).mean() for tail in tails])

    u = {
        "information": averaged(log_q - log_pi),
        "error": averaged(log_q) - log_pi,
        "reversal": (averaged(log_q) - log_q_reversed) / 2 - log_pi,
    }[utility].detach()
    loss = (-(u - u.mean()) * log_pi - log_q).mean()
    found = [x.grad for x in agent._networks.parameters()]
    torch.testing.assert_close(found, torch.autograd.grad(loss, list(old.parameters())))


def three_ways_to_one_place(reward):
    rows = [(s, a, int(a == 3), 1) for s in range(2) for a in range(4)]
    return from_rows(rows, [[reward, 0, 0, 0]] * 2)


def test_empowerment_reaches_the_channels_capacity():
    """That is log 2, with half of the probability on the last action. A uniform policy has 0.56."""
    settings = TINY | {"env": three_ways_to_one_place(1), "n_steps": 4, "num_envs": 16, "lr": 0.003}
    result = deep.run("empowerment", **settings, steps=16_000, log_period_steps=16_000)
    assert result.progress.empowerment.iloc[-1] == pytest.approx(math.log(2), abs=0.03)
    policy = result.agent.network(torch.arange(2)).softmax(1)
    assert policy[:, 3].tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_empowerment_ignores_the_reward():
    first, second = (
        deep.run("empowerment", **TINY | {"env": three_ways_to_one_place(reward)}, steps=200)
        for reward in (1, -7)
    )
    assert torch.equal(weights(first.agent.network), weights(second.agent.network))
    assert first.progress.inverse_error.equals(second.progress.inverse_error)


def test_kl_divergence_equals_torchs_and_spares_its_target():
    logits, target = (torch.tensor([x], requires_grad=True) for x in ([0.0, 1, 3], [2.0, 0, -1]))
    both = (torch.distributions.Categorical(logits=x) for x in (target, logits))
    found = losses.kl_divergence(logits, target)
    torch.testing.assert_close(found, torch.distributions.kl_divergence(*both))
    assert torch.autograd.grad(found, [logits, target], allow_unused=True)[1] is None


def test_a_forbidden_action_adds_nothing_to_a_divergence():
    logits = torch.tensor([[0, 1, -torch.inf]], requires_grad=True)
    target = torch.tensor([[2, 0, -torch.inf]])
    found = losses.kl_divergence(logits, target)
    torch.testing.assert_close(found, losses.kl_divergence(logits[:, :2], target[:, :2]))
    assert torch.autograd.grad(found, logits)[0].isfinite().all()
