"""The real emulator, with its ROMs."""

import sys
from contextlib import closing

import numpy as np
import pytest

from fqi import deep
from fqi.deep.plan import make_plan
from fqi.deep.runner import try_agent
from fqi.deep.trajectories import Recorder, read_trajectories, trajectories_file

from agents import Random, collect


@pytest.mark.parametrize(
    "settings", [{"life_loss": True, "horizon": 170}, {"color": True, "frame_stack": 2}]
)
def test_replay_gives_back_what_the_agent_saw(settings):
    agent = collect(300, env="atari:breakout", num_envs=2, steps=600, **settings)
    ends = {
        name: sum(getattr(step, name).sum() for step in agent.steps)
        for name in ("terminated", "truncated", "reset")
    }
    if "life_loss" in settings:
        assert ends["terminated"] > ends["reset"] >= ends["truncated"] > 0
    else:
        assert ends["terminated"] == ends["reset"] > 0
    seen = {
        (step.observation[i].tobytes(), step.action[i], step.reward[i], following)
        for step in agent.steps
        for i in range(2)
        for following in [None if step.terminated[i] else step.next_observation[i].tobytes()]
    }
    batch = agent.replay.sample(1500)
    for observation, action, reward, discount, following in zip(*batch[:5], strict=True):
        following = following.tobytes() if discount else None
        assert (observation.tobytes(), action, reward, following) in seen


@pytest.mark.parametrize("frame_skip", [1, 4])
def test_the_last_observation_at_a_time_limit_is_what_a_longer_game_shows(frame_skip):
    def play(horizon):
        settings = {"env": "atari:breakout", "horizon": horizon, "frame_skip": frame_skip}
        with closing(make_plan(Random, settings).problem.make(2, 0)) as envs:
            return [envs.step(np.array([2 + t // 4 % 2, 3])) for t in range(25)]

    cut, longer = play(12), play(99)
    assert [t for t, step in enumerate(cut) if step.truncated.all()] == [11, 23]
    np.testing.assert_array_equal(cut[11].next_observation, longer[11].next_observation)
    assert not cut[12].observation[:, :-1].any()  # a new game


def test_a_million_transitions_take_about_7_gb_and_too_many_are_refused():
    plan = make_plan("rainbow", {"env": "atari:pong", "buffer_size": 10**6})
    assert 7.0e9 < try_agent(plan) < 7.2e9
    with pytest.raises(ValueError, match=r"needs 7,097\.0 GB.*lower --buffer-size"):
        deep.run("dqn", env="atari:pong", buffer_size=10**9, steps=10**9)


def test_the_learner_sees_clipped_rewards_and_the_log_the_score():
    with closing(make_plan(Random, {"env": "atari:breakout"}).problem.make(1, 0)) as envs:
        emulator, steps = envs._games.step, []
        for score, over in ((4, False), (7, True)):
            frames, _, _, cut, info = emulator(np.array([0]))
            answer = frames, np.array([score]), np.array([over]), cut, info | {"final_obs": frames}
            envs._games.step = lambda action, answer=answer: answer
            steps.append(envs.step(np.array([0])))
    assert [step.reward[0] for step in steps] == [1, 1]
    assert [step.score[0] for step in steps] == [4, 7]


def test_a_real_game_is_scored_whole_and_unclipped():
    result = deep.run(
        Random, env="atari:space_invaders", life_loss=True, steps=900, eval_episodes=0
    )
    first = result.agent.steps[: 1 + [step.reset[0] for step in result.agent.steps].index(True)]
    assert sum(step.terminated[0] for step in first) == 3
    assert {step.reward[0] for step in first} == {0, 1}
    total = sum(step.score[0] for step in first)
    assert result.progress.returns.dropna().iloc[0] == total >= 5 * sum(s.reward[0] for s in first)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [("rainbow", {"warmup_steps": 32, "batch_size": 4}), ("a2c", {"num_envs": 4, "n_steps": 5})],
)
def test_agents_update_on_a_game(agent, settings):
    log = deep.run(agent, env="atari:pong", steps=40, eval_episodes=0, **settings).progress
    assert log.env_steps.iloc[-1] == 40
    assert np.isfinite(log.loss_total.iloc[-1])


def test_a_recorded_game_gives_back_its_stacks_and_the_film_follows_it(tmp_path):
    problem = make_plan(Random, {"env": "atari:breakout", "horizon": 40, "sticky": 0.25}).problem
    rng, recorder, seen, paddle = np.random.default_rng(0), Recorder(problem), set(), set()
    with closing(problem.make(1, 0, render=True)) as envs:
        for _ in range(125):
            recorder.add(step := envs.step(rng.integers(4, size=1)))
            seen.add((step.observation.tobytes(), step.action[0]))
            lit = np.flatnonzero(envs.render()[190, 12:-12, 0] > 100) + 12
            assert (envs.observation[0, -1, 76, (lit * 84 / 160).astype(int)] > 0).all()
            paddle.update(lit)
    recorder.write(tmp_path / "games.npz")
    batch = read_trajectories(trajectories_file(tmp_path / "games.npz"), problem).sample(999, rng)
    drawn = {(stack.tobytes(), action) for stack, action in zip(*batch, strict=True)}
    assert drawn <= seen
    assert len(paddle) > 60
    assert len(drawn) > 90


@pytest.mark.parametrize(
    ("name", "game", "sticky"),
    [
        ("atari:MsPacman", "ms_pacman", 0),
        ("BreakoutNoFrameskip-v4", "breakout", 0),
        ("atari:BreakoutNoFrameskip-v4", "breakout", 0),
        ("gym:ALE/Pong-v5", "pong", 0.25),
        ("gym:Pong-v4", "pong", 0),
    ],
)
def test_names_of_games(name, game, sticky):
    values = make_plan("dqn", {"env": name}).values
    assert (values["env"], values["sticky"], values["arch"]) == (f"atari:{game}", sticky, "cnn")


def test_an_unknown_game_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'breakout'"):
        deep.run("dqn", env="atari:brekout")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[atari\]'"):
        deep.run("dqn", env="atari:pong")
