"""The probes and the offline tools, where the right answer is known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fqi.analysis.deep import draw_masks, draw_probes, mean_and_std
from fqi.deep.probes.actors import Actor, StateSet
from fqi.deep.probes.distillation import compare, distill, fit_masks, new_student
from fqi.deep.probes.signals import film_game, fit_vae, measure

from agents import Counting, built, corridor
from examples import from_rows, one_state
from screens import Screen

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def constant_actor(env, policy, value=0.0, **settings):
    """Its one hidden unit is 1 everywhere, and no head reads it."""
    with built("a2c", env=env, arch="1", normalize_returns=False, **settings) as (agent, ctx):
        network = agent.network
        for parameter in network.parameters():
            parameter.data.zero_()
        network.body[-2].bias.data.fill_(1)
        network.actor.bias.data = torch.tensor(policy).log()
        network.critic.bias.data.fill_(value)
        return Actor(agent, ctx.plan)


def state_set(actor, observations):
    steps = len(observations) - 1
    np.savez("states.npz", observations=observations, actions=[0] * steps, lengths=[steps])
    return StateSet("states.npz", actor)


def test_the_signal_and_the_gradient_of_a_bandit():
    """With logits (0, w h), the gradient by h is -w r (a - p): -w (1 - p) with chance p, else 0."""
    actor = constant_actor(one_state([0, 1], horizon=1), [0.75, 0.25])
    actor.network.actor.weight.data[1] = 2
    actor.network.actor.bias.data[1] -= 2
    found = measure(actor, 400)
    paid = found["value_error"]  # the share of the episodes, as V is 0
    assert paid == pytest.approx(0.25, abs=0.06)
    variance = paid * (1 - paid) * 400 / 399
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    expected = {"reward_variance": variance, "grad_variance": 1.5**2 * variance, "entropy": entropy}
    assert found == pytest.approx(expected | {"value_error": paid}, rel=1e-4)


@pytest.mark.parametrize(
    ("truncate", "errors"), [(False, [0, 0, 0.75, 1.5, 1]), (True, [0.5, 1, 1, 2, 2])]
)
def test_a_rollout_bootstraps_only_where_it_was_cut_off(truncate, errors):
    """Episodes pay 1, 2 and 1, 2, 3, with V = 2 and γ = ½. No second episode may count."""
    actor = constant_actor(lambda: Counting(2, 3, truncate=truncate), [0.5, 0.5], 2, discount=0.5)
    found = measure(actor, 2)
    assert found["value_error"] == pytest.approx(np.mean(np.square(errors)))
    assert found["reward_variance"] == pytest.approx(np.var([1.5, 2], ddof=1))


def test_episodes_end_after_400_steps_and_rollouts_after_30():
    found = measure(constant_actor(lambda: Counting(100, 999), [0.5, 0.5], discount=0), 2)
    assert found["reward_variance"] == pytest.approx(np.var([50.5, 200.5], ddof=1))
    assert found["value_error"] == pytest.approx(np.mean(np.arange(1, 31) ** 2))


def test_the_prediction_error_leaves_out_resets():
    """It always predicts state 3. That is right for one of the three moves, and at the end."""
    actor = constant_actor(corridor(), [1e-20, 1], predict_frames=True)
    last = actor.agent.predictor.decoder.layers[-1]
    last.weight.data.zero_()
    last.bias.data = torch.eye(4)[3]
    assert measure(actor, 2)["prediction_error"] == pytest.approx((2 / 4 + 2 / 4 + 0) / 3)


def test_a_film_pairs_each_frame_with_what_the_actor_saw_there():
    rows = [(s, a, s + 1 if s < 2 else -1, 1) for s in range(3) for a in range(2)]
    line = from_rows(rows, [[0, 1]] * 3, initial=[1, 0, 0], grid_shape=(1, 3))
    actor = constant_actor(line, [0.25, 0.75])
    actor.network.critic_body[0].weight.data[0] = torch.tensor([5.0, 6, 7])
    actor.network.critic.weight.data.fill_(1)
    game = film_game(actor, None)
    assert game.curves["value"].tolist() == [5, 6, 7]
    np.testing.assert_allclose(game.policy, [[0.25, 0.75]] * 3, rtol=1e-6)
    assert len({frame.convert("RGB").tobytes() for frame in game.frames}) == 3


def test_the_elbo_of_a_numbered_state_is_its_log_frequency():
    actor = constant_actor(corridor(), [0.5, 0.5])
    vae = fit_vae(actor, state_set(actor, [0, 0, 0, 1] * 400 + [0]), 15)
    with actor.working():
        elbo = vae.familiarity(torch.arange(4).repeat(50)).reshape(50, 4).mean(0)
    assert elbo[:2].tolist() == pytest.approx(np.log([0.75, 0.25]), abs=0.2)
    assert elbo[2:].max() < -4


def test_the_elbo_of_gaussian_states_is_their_density_in_any_units():
    with built("a2c", env=lambda: Screen((2,), np.float32), arch="8") as (agent, ctx):
        actor = Actor(agent, ctx.plan)
    states = np.float32(np.random.default_rng(0).normal([3, 0], [0.1, 2], (1601, 2)))
    vae = fit_vae(actor, state_set(actor, states), 8)
    with actor.working():
        usual, strange = (vae.familiarity(torch.tensor(x)).mean() for x in (states, states + 1))
    assert usual == pytest.approx(-math.log(2 * math.pi * math.e * 0.1 * 2), abs=0.2)
    assert strange < usual - 10


def test_a_student_takes_on_the_experts_probabilities():
    expert = constant_actor(corridor(), [0.5, 0.5])
    expert.network.body[0].weight.data[0] = torch.tensor([0.0, 1, 3, 4])
    expert.network.actor.weight.data[1], expert.network.actor.bias.data[1] = 1, -3.7
    student, states = new_student(expert, "16"), state_set(expert, [0, 1, 2, 3] * 100 + [0])
    assert compare(expert, student, states)[0] > 0.1
    distill(expert, student, states, epochs=15, lr=0.01)
    policies = (x.logits(torch.arange(4)).softmax(1) for x in (student, expert))
    torch.testing.assert_close(*policies, atol=0.01, rtol=0)
    assert compare(expert, student, states) == pytest.approx((0, 1), abs=1e-3)


class OnePixel(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observations):
        return observations[:, -1, 20, 7, :1] / 255


@pytest.mark.parametrize(
    ("shape", "arch", "place"),
    [pytest.param((2, 36, 40, 3), OnePixel, (20, 7, 0), marks=pytest.mark.slow), ((6,), "1", (4,))],
)
def test_the_mask_peaks_at_the_one_pixel_that_a_policy_reads(shape, arch, place):
    with built("a2c", env=lambda: Screen(shape), arch=arch) as (agent, ctx):
        actor = Actor(agent, ctx.plan)
    for parameter in agent.network.body.parameters():
        parameter.data = torch.eye(6)[[4]] if parameter.ndim == 2 else torch.zeros(1)
    agent.network.actor.weight.data = torch.tensor([[0.0], [8]])
    agent.network.actor.bias.data = torch.tensor([4.0, 0])
    before = [x.clone() for x in agent.network.parameters()]
    states = state_set(actor, 255 * np.random.default_rng(0).integers(2, size=(201, *shape)))
    size_wt = 1e-4 if len(shape) > 1 else 1e-2
    found = fit_masks(actor, states, epochs=20, lr=3e-3, size_wt=size_wt)
    mask = found.masks.mean(0)
    assert np.unravel_index(mask.argmax(), mask.shape) == place
    assert np.median(mask) < mask.max() / 10
    assert found.kl < found.kl_blank / 20
    torch.testing.assert_close(list(agent.network.parameters()), before, rtol=0, atol=0)
    assert len(draw_masks(found).axes) == (16 if len(shape) > 1 else 1)


def test_curves_are_the_mean_and_std_of_runs_that_differ_only_in_their_seed():
    rows = [("a", 0, 0), ("a", 20, 2), ("b", 0, 2), ("b", 10, 5), ("c", 0, 100)]
    table = pd.DataFrame(rows, columns=["run", "env_steps", "entropy"])
    curve = mean_and_std(table[table.run != "c"], "entropy")
    assert curve["mean"].to_dict() == {0: 1, 10: 3, 20: 3.5}
    assert curve["std"].tolist() == pytest.approx(np.array([2, 4, 3]) / math.sqrt(2))
    varied = {"a": (0, 0.1), "b": (1, 0.1), "c": (0, 0.2)}
    settings = {k: {"agent": "a2c", "env": "x", "seed": x, "lr": y} for k, (x, y) in varied.items()}
    figure = draw_probes(table, settings)
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[1, 3, 3.5], [100]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["lr 0.1", "lr 0.2"]
