"""A sample gets the reward of the outcome that was drawn."""

import pickle
from collections import Counter

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fqi
from fqi.fitted.sampling import Sampler
from fqi.gym import MDPEnv

from examples import SAMPLES, assert_same_mdp, forest

# One pair, which stays in two ways and ends in two: (probability, next state, reward, done).
BET = [(0.1, 0, -5.0, False), (0.2, 0, 1.0, True), (0.3, 0, 2.0, False), (0.4, 0, 7.0, True)]
SHARES = {(-1 if done else 0, reward): prob for prob, _, reward, done in BET}


def bet(outcomes=BET, actions=("bet", "never")):
    def step(state, action):
        return outcomes if action == "bet" else []

    return fqi.MDP.from_step(step, start=0, actions=actions, horizon=1)


def sampled(mdp, count):
    policy = mdp.allowed / mdp.allowed.sum(axis=1, keepdims=True)
    return Sampler(mdp, 1).sample(policy, count, np.random.default_rng(0))


def assert_shares(outcomes, tolerance):
    shares = {outcome: n / len(outcomes) for outcome, n in Counter(outcomes).items()}
    assert shares == pytest.approx(SHARES, abs=tolerance)


@pytest.mark.parametrize("source", ["step", "constructor", "table", "version 2"])
def test_samples_have_each_outcomes_reward(source, tmp_path):
    rows = "".join(f"0,0,{s},{p},{r},{done}\n" for p, s, r, done in BET)
    (tmp_path / "bet.csv").write_text(f"state,action,next_state,probability,reward,done\n{rows}")
    prob, _, reward, _ = zip(*BET, strict=True)
    sources = {
        "step": bet(),
        "constructor": fqi.MDP([0] * 4, [0] * 4, [0, -1, 0, -1], prob, reward),
        "table": tmp_path / "bet.csv",
        "version 2": SAMPLES / "mdp_v2.npz",
    }
    mdp = fqi.load_mdp(sources[source])
    assert mdp.rewards[0, 0] == pytest.approx(3.1)
    samples = sampled(mdp, 40_000)
    assert_shares(list(zip(samples.next_state, samples.reward, strict=True)), 0.01)


def test_an_environments_step_pays_the_outcomes_reward():
    env, outcomes = MDPEnv(bet()), []
    env.reset(seed=0)
    for _ in range(2000):
        _, reward, terminated, _, _ = env.step(0)
        outcomes.append((-1 if terminated else 0, reward))
        env.reset()
    assert_shares(outcomes, 0.04)


def test_arrays_with_a_reward_per_transition():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(4), (4, 3)), rng.normal(size=(4, 3, 4))
    samples = sampled(fqi.MDP.from_arrays(P, R, layout="state_first"), 500)
    assert_array_equal(samples.reward, R[samples.state, samples.action, samples.next_state])


def test_a_hole_and_the_goal_are_two_ends():
    lake = {"desc": ["HSG"], "is_slippery": True}
    table = gymnasium.make("FrozenLake-v1", **lake).unwrapped.P
    possible = {(a, -1 if end else s, r) for a in range(4) for _, s, r, end in table[1][a]}
    samples = sampled(fqi.load_mdp("gym:FrozenLake-v1(desc=['HSG'])"), 1000)
    assert set(zip(samples.action, samples.next_state, samples.reward, strict=True)) == possible


def test_outcomes_survive_saving_and_pickling(tmp_path):
    mdp = bet([(p * (1 + 1e-9), *rest) for p, *rest in BET])
    mdp.save(tmp_path / "bet.npz")
    with np.load(tmp_path / "bet.npz") as arrays:
        assert arrays["format_version"] == 2
    for copy in (fqi.load_mdp(tmp_path / "bet.npz"), pickle.loads(pickle.dumps(mdp))):
        assert_same_mdp(copy, mdp)
        assert copy._digest() == mdp._digest()


def test_rewards_of_the_pair_alone_need_only_version_1(tmp_path):
    mdp = bet([(p, s, 0.1, done) for p, s, _, done in BET])
    assert mdp.rewards[0, 0] == 0.1
    mdp.save(tmp_path / "sure.npz")
    with np.load(tmp_path / "sure.npz") as arrays:
        assert arrays["format_version"] == 1


def test_the_digest_covers_what_can_change_a_run():
    fair, wide = ([(0.5, 0, -x, False), (0.5, 0, x, False)] for x in (1, 2))
    listed = forest()._listed()
    different = [
        bet(fair),
        bet(wide),
        bet([(1, 0, 0, False)]),
        bet([(1, 0, 0, True)]),
        forest(),
        forest().replace(features=np.eye(3)),
        fqi.MDP(**listed, initial=[1, 0, 0]),
        fqi.MDP(**listed | {"reward": listed["reward"] + 1}),
    ]
    assert len({mdp._digest() for mdp in different}) == len(different)
    same = fqi.MDP(**listed, discount=0.1, horizon=3, state_names=list("abc"))
    assert same._digest() == forest()._digest()
