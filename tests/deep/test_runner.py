import copy
import pickle
from dataclasses import dataclass

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import fqi
from fqi import deep

from agents import Counting, Random, collect, corridor, untimed
from examples import FOREST_P, FOREST_R, forest

TINY = {"env": corridor(), "arch": "8", "eval_episodes": 0}


def test_every_game_that_ends_is_counted():
    log = deep.run(Random, env=lambda: Counting(2, 3), num_envs=4, steps=24).progress
    assert list(log.env_steps) == [4, 8, 12, 16, 20, 24]
    assert list(log.episodes) == [0, 2, 4, 6, 6, 10]
    last = log.iloc[-1]
    assert (last.returns_min, last.returns_median, last.returns_max) == (3, 3, 6)
    assert last.returns == pytest.approx((6 * 3 + 4 * 6) / 10)
    assert np.isnan(log.returns[0])


def test_the_stop_bound_waits_for_a_hundred_games():
    log = deep.run(Random, env=lambda: Counting(2), steps=1000, stop_return=3).progress
    assert (log.env_steps.iloc[-1], log.episodes.iloc[-1]) == (200, 100)
    log = deep.run(Random, env=lambda: Counting(2), steps=300, stop_return=3.1).progress
    assert log.env_steps.iloc[-1] == 300


def test_the_last_step_has_a_row_even_during_the_warm_up():
    log = deep.run("dqn", **TINY, steps=10, num_envs=1, log_period_steps=4).progress
    assert list(log.env_steps) == [4, 8, 10]
    assert (log.steps_per_second > 0).all()


@pytest.mark.parametrize("agent", ["dqn", "rainbow", "a2c"])
def test_a_seed_fixes_the_log_and_watching_changes_nothing(agent):
    settings = {"env": "gym:CartPole-v1", "arch": "8", "steps": 320, "log_period_steps": 160}
    settings |= {"eval_episodes": 1} | ({"n_steps": 5} if agent == "a2c" else {"warmup_steps": 100})
    torch_state = torch.get_rng_state()
    plain, other = (deep.run(agent, **settings, seed=seed).progress for seed in (0, 1))
    watched = deep.run(agent, **settings, eval_period_steps=80).progress
    assert watched.returns_eval.count() == 4
    watched = watched[watched.env_steps % 160 == 0].reset_index(drop=True)[plain.columns]
    watched.loc[0, "returns_eval"] = np.nan
    pd.testing.assert_frame_equal(untimed(watched), untimed(plain))
    assert other.loss_total.iloc[-1] != plain.loss_total.iloc[-1]
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_an_evaluation_leaves_the_agents_draws_from_its_action_space_alone():
    def actions(**settings):
        agent = deep.run(Random, env="gym:CartPole-v1", steps=60, eval_epsilon=1, **settings).agent
        return [step.action[0] for step in agent.steps]

    assert actions(eval_period_steps=10, eval_episodes=1) == actions(eval_episodes=0)


def test_an_action_of_nan_in_an_evaluation_is_a_divergence():
    class Lost(Random):
        def act(self, observations, *, greedy=False):
            return super().act(observations) * (np.nan if greedy else 1)

    assert deep.run(Lost, env="gym:Pendulum-v1", steps=2).status == "diverged"


def test_a_replay_under_any_name_counts_against_the_memory():
    class Hoarder(Random):
        def __init__(self, ctx):
            self.memories = [deep.Replay(ctx, 10**9) for _ in range(1000)]

    with pytest.raises(ValueError, match="lower --buffer-size"):
        deep.run(Hoarder, **TINY, steps=10**9)


def test_neighbouring_seeds_share_no_environment():
    def starts(seed):
        agent = collect(env="gym:CartPole-v1", num_envs=4, steps=4, seed=seed)
        return set(map(tuple, agent.steps[0].observation))

    assert len(starts(0) | starts(1)) == 8


def with_table(q):
    class Table(Random):
        def act(self, observations, *, greedy=False):
            return self.q_values(observations).argmax(1)

        def q_values(self, observations):
            return np.array(q, float)[observations]

    return Table


@pytest.mark.parametrize(("given", "discount"), [(None, 0.9), (0.96, 0.96)])
def test_the_oracle_scores_at_the_agents_discount(given, discount):
    q = np.array([[1.0, 0], [0, 1], [1, 0]])
    row = deep.run(with_table(q), env=forest(), discount=given, horizon=7, steps=1).progress.iloc[0]
    waiting = np.linalg.solve(np.eye(3) - discount * FOREST_P[0], FOREST_R[:, 0])
    error = q - (FOREST_R + discount * (FOREST_P @ waiting).T)
    assert row.q_error_max == pytest.approx(np.abs(error).max())
    assert row.q_bias == pytest.approx(error.mean())
    chain, pay = FOREST_P[[0, 1, 0], [0, 1, 2]], FOREST_R[[0, 1, 2], [0, 1, 0]]
    exact = sum((np.linalg.matrix_power(chain, t) @ pay).mean() for t in range(7))
    assert row.returns_exact == pytest.approx(exact)
    gain = row.returns_expert - row.returns_random
    assert row.returns_normalized == pytest.approx((exact - row.returns_random) / gain)


def test_toy_text_is_tabular_and_the_default_discount_is_the_mdps():
    result = deep.run(Random, env="gym:FrozenLake-v1", steps=1, eval_episodes=0)
    assert result.agent.ctx.discount == result.agent.ctx.mdp.discount == 0.95
    assert "returns_exact" in result.progress


class Dial(gymnasium.Env):
    observation_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)])

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        return (1, 5), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (0, 7), np.sum(action), False, False, {}


def test_boxes_of_actions_are_stored_on_one_scale():
    agent = collect(env=lambda: Dial(spaces.Box(2, 10, (1,))), steps=50)
    batch = agent.replay.sample(99)
    assert agent.ctx.action_space == spaces.Box(-1, 1, (1,))
    assert batch.reward == pytest.approx(6 + 4 * batch.action[:, 0])


def test_spaces_are_flattened_and_actions_count_from_zero():
    steps = collect(env=lambda: Dial(spaces.Discrete(2, start=-5)), steps=9, horizon=3).steps
    assert steps[0].observation.tolist() == [[0, 1, 1, 0, 0]]
    assert {(step.action[0], step.reward[0]) for step in steps} == {(0, -5), (1, -4)}
    assert [step.truncated[0] for step in steps] == [False, False, True] * 3


@pytest.mark.parametrize("settings", [{}, {"prioritized": True}])
def test_overflow_ends_the_run_as_diverged(settings):
    result = deep.run("dqn", **TINY, **settings, lr=1e30, warmup_steps=8, steps=4000)
    assert result.status == "diverged"
    assert result.progress.diverged.iloc[-1] == 1
    assert result.progress.env_steps.iloc[-1] < 200


def test_a_plugin_has_settings_defaults_and_columns_of_its_own():
    class Mine(Random):
        @dataclass(frozen=True, kw_only=True)
        class Settings(deep.Settings):
            scale: float = deep.setting(2.0, "of the column")

        def learn(self, step):
            self.ctx.record("mine", torch.tensor(self.ctx.settings.scale * self.ctx.env_steps))

    Mine.small_defaults = {"steps": 150}
    log = deep.run(Mine, **TINY, scale=3).progress
    assert log.mine.iloc[-1] == 3 * np.arange(51, 151).mean()


def test_a_plugins_defaults_hold_on_small_environments_too():
    class Mine(Random):
        @dataclass(frozen=True, kw_only=True)
        class Settings(deep.Settings):
            steps: int = 7

    Mine.defaults = {"arch": "9"}
    settings = deep.run(Mine, env=corridor()).agent.ctx.settings
    assert (settings.steps, settings.arch, settings.eval_epsilon) == (7, "9", 0)


def test_a_column_of_nan_is_no_divergence():
    class Mine(Random):
        def learn(self, step):
            self.ctx.record("undefined", np.nan)

    assert deep.run(Mine, **TINY, steps=5).status == "finished"


def test_a_users_body_keeps_its_state_in_the_checkpoint():
    class Centring(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(space.shape[0])

        def forward(self, observations):
            return self.norm(observations)

    settings = {"env": "gym:CartPole-v1", "steps": 80, "n_steps": 5, "eval_episodes": 1}
    agent = deep.run("a2c", arch=Centring, **settings).agent
    assert agent.get_state()["network"]["body.norm.num_batches_tracked"] == 5


def answering(answer):
    return type("Answering", (Random,), {"act": lambda self, observations, greedy=False: answer})


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("dqn", {"env": "gym:Pendulum-v1"}, "needs discrete actions, .* a Box of shape"),
        ("a2c", {"env": "gym:Pendulum-v1"}, "needs discrete actions"),
        ("dqn", {"env": "CartPole-v1"}, "write 'gym:CartPole-v1'"),
        ("dqn", {"env": "gym:CartPol-v1"}, "Did you mean: `CartPole`"),
        ("dqn", {"env": lambda: 3}, "not an fqi.MDP or a gymnasium.Env"),
        ("dqn", {"env": "gym:CartPole-v1", "features": "random"}, "features are for tabular"),
        ("dqn", {"arch": "cnn"}, "needs images"),
        ("dqn", {"arch": "64y64"}, "did you mean '64x64'"),
        ("dqn", {"duoble": True}, "did you mean 'double'"),
        ("dqn", {"loss": "hubre"}, "did you mean 'huber'"),
        ("dqn", {"head": "c5"}, "did you mean 'c51'"),
        ("a2c", {"demonstrations": [1]}, "must be given as the name of a file"),
        ("dqn(lr=1)", {"lr": 2}, "given twice"),
        ("dqn(lrr=1)", {}, "did you mean 'lr'"),
        ("dqm", {}, "did you mean 'dqn'"),
        (lambda ctx: 3, {}, "has no method act, learn"),
        (answering([2]), {}, "whole numbers from 0 to 1"),
        (answering([0.0]), {}, "whole numbers from 0 to 1"),
        (answering(0), {}, r"shape \(1,\), not \(\)"),
    ],
)
def test_bad_input_gets_a_clear_message(agent, settings, message):
    with pytest.raises(ValueError, match=message):
        deep.run(agent, **{"env": corridor(), "steps": 4} | settings)


def test_the_logger_writes_what_tensorboard_reads(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = fqi.Logger(tmp_path, tensorboard=True)
    log = deep.run(Random, logger=logger, env=lambda: Counting(2, 3), num_envs=4, steps=24).progress
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("returns")
    assert [event.step for event in events] == list(log.env_steps[1:])
    assert [event.value for event in events] == pytest.approx(list(log.returns[1:]))


def test_a_trained_agent_passes_for_the_agent_itself():
    agent = deep.run("a2c", env="cliffwalk", arch="4", steps=1, eval_episodes=0).agent
    assert isinstance(agent, type(agent.unwrapped))
    assert "network" in dir(agent)
    assert not hasattr(agent, "q_values")
    agent = deep.run("dqn", env="cliffwalk", arch="4", steps=1, eval_episodes=0).agent
    observations = agent._ctx.mdp.features
    for twin in (pickle.loads(pickle.dumps(agent)), copy.deepcopy(agent)):
        assert twin.unwrapped is not agent.unwrapped
        assert twin.act(observations).tolist() == agent.act(observations).tolist()
