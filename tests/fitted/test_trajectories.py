"""Ordered data with its returns, a run without an oracle, and a network from the deep layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fqi
from fqi.fitted.loop import execute
from fqi.fitted.plan import make_plan
from fqi.fitted.sampling import Sampler

from dense import random_problem, random_table
from examples import watch

PROBLEM = random_problem(3, ends=True, forbids=True)
MDP = PROBLEM.mdp(features=np.random.default_rng(0).normal(size=(11, 4))).replace(horizon=6)


def episodes(ctx):
    return ctx.roll_out(ctx.policy(0 * ctx.q), 60)


def test_episodes_come_in_order_with_their_ends():
    policy = PROBLEM.policy(random_table(PROBLEM), 1)
    played = Sampler(MDP, 1).roll_out(policy, 2000, np.random.default_rng(0))
    steps, length = played.samples, 0
    assert 2000 <= len(played) < 2006
    for t in range(len(played)):
        length += 1
        terminated = steps.next_state[t] == -1
        assert played.truncated[t] == (length == 6 and not terminated)
        assert played.ended[t] == (length == 6 or terminated)
        length *= not played.ended[t]
    assert played.truncated.any()
    assert (played.ended & ~played.truncated).any()
    assert_array_equal(played.behavior_probability, policy[steps.state, steps.action])
    assert_array_equal((played + played).ended, np.tile(played.ended, 2))


@pytest.mark.parametrize("n_steps", [1, 2, 3, 50])
@pytest.mark.parametrize("tau", [1, 0.3])
def test_the_n_step_return_is_its_sum(n_steps, tau):
    kept = []

    def source(ctx):
        kept.append(episodes(ctx))
        return kept[-1]

    def with_bonus(ctx, q):
        return ctx.value(q), 0.1 * q

    settings = {"n_steps": n_steps, "smooth_target_tau": tau, "operator": with_bonus}
    (seen,) = watch("batch", "previous_q", env=MDP, data=source, iterations=1, **settings)
    steps, q = kept[0].samples, seen.previous_q
    v = np.append(np.where(MDP.allowed, q, -np.inf).max(axis=1), 0)
    for t, y in enumerate(seen.batch.target):
        total = 0
        for k in range(n_steps):
            s, a = steps.state[t + k], steps.action[t + k]
            total += MDP.discount**k * (steps.reward[t + k] + 0.1 * q[s, a])
            if kept[0].ended[t + k]:
                break
        total += MDP.discount ** (k + 1) * v[steps.next_state[t + k]]
        assert y == pytest.approx(tau * total + (1 - tau) * q[steps.state[t], steps.action[t]])


def test_data_without_an_order_is_refused_where_one_is_needed():
    settings = fqi.Settings(env=MDP, data=lambda ctx: episodes(ctx).samples, n_steps=2)
    with pytest.raises(ValueError, match=r"needs fqi\.Trajectories"):
        fqi.run(settings)
    with pytest.raises(ValueError, match="step 0 leads to state 1, but the next one starts in 2"):
        fqi.Trajectories(fqi.Samples([0, 2], [0, 0], [0, 0], [1, 3]), truncated=[False, False])


def test_a_run_without_an_oracle_learns_the_same_and_logs_less():
    plan = make_plan(fqi.Settings(env=MDP, data="replay", wscheme="discor", iterations=3))
    known, blind = (execute(each, fqi.Logger()) for each in (plan, replace(plan, oracle=None)))
    assert_array_equal(blind.q, known.q)
    columns = list(blind.progress.filter(regex="^(?!.*time)"))
    assert_array_equal(blind.progress[columns], known.progress[columns])
    assert not any(name.startswith(("returns", "q_error", "tq_q")) for name in columns)
    plan = make_plan(fqi.Settings(env=MDP, wscheme="pi*"))
    with pytest.raises(ValueError, match=r"wscheme 'pi\*': it needs Q\*"):
        execute(replace(plan, oracle=None), fqi.Logger())


def test_a_part_cannot_change_its_context():
    def meddling(ctx):
        ctx.target = 0 * ctx.q

    with pytest.raises(ValueError, match="AttributeError"):
        fqi.run(fqi.Settings(env=MDP, wscheme=meddling))


def body(observation_space, width=16):
    if observation_space.shape:
        return torch.nn.Sequential(
            torch.nn.Linear(*observation_space.shape, width), torch.nn.Tanh()
        )
    return torch.nn.Embedding(observation_space.n, width)


@pytest.mark.parametrize("features", ["own", "onehot"])
def test_a_deep_agents_body_gets_a_head(features):
    result = fqi.run(fqi.Settings(env=MDP, arch=body, features=features, iterations=2))
    inputs = torch.tensor(MDP.features) if features == "own" else torch.arange(11)
    assert_allclose(
        result.network(inputs).detach() * torch.tensor(MDP.allowed), result.q, atol=1e-5
    )
    assert result.progress.fit_error_rms.iloc[-1] < 0.5 * np.abs(result.q).mean()
