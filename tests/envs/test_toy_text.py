import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import Dense
from examples import assert_same_mdp


def start_value(mdp):
    return mdp.initial @ fqi.solve(mdp).v


@pytest.mark.parametrize(
    ("name", "value"), [("FrozenLake-v1", 0.542026), ("CliffWalking-v1", -12.247898)]
)
def test_known_start_values(name, value):
    assert start_value(fqi.load_mdp(f"gym:{name}", 0.99)) == pytest.approx(value, abs=1e-6)


def test_arguments_reach_the_environment():
    mdp = fqi.load_mdp("gym:FrozenLake-v1(desc=['SFH', 'FFG'], is_slippery=False)", discount=0.5)
    assert mdp.grid_shape == (2, 3)
    assert start_value(mdp) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("name", "horizon"), [("FrozenLake8x8-v1", 200), ("CliffWalkingSlippery-v1", 100)]
)
def test_values_match_a_dense_model(name, horizon, tmp_path):
    env, mdp = gymnasium.make(name).unwrapped, fqi.load_mdp(f"gym:{name}", discount=0.9)
    size = len(env.P)
    P, R = np.zeros((size, 4, size)), np.zeros((size, 4))
    for s, a in np.ndindex(R.shape):
        for prob, s_next, reward, terminated in env.P[s][a]:
            P[s, a, s_next] += prob * (not terminated)
            R[s, a] += prob * reward
    assert_allclose(fqi.solve(mdp).q, Dense(P, R, None).q_star(0), rtol=0, atol=2e-8)
    assert_array_equal(mdp.initial, env.initial_state_distrib)
    assert (mdp.horizon, mdp.state_names) == (horizon, None)
    mdp.save(tmp_path / "saved.npz")
    assert_same_mdp(fqi.load_mdp(tmp_path / "saved.npz"), mdp)


def test_the_optimal_taxi_earns_its_value_in_gymnasium():
    solution, env = fqi.solve(fqi.load_mdp("gym:Taxi-v4")), gymnasium.make("Taxi-v4")
    for seed in range(20):
        s = start = env.reset(seed=seed)[0]
        earned, weight, ended = 0, 1, False
        while not ended:
            s, reward, terminated, truncated, _ = env.step(solution.policy[s].argmax())
            earned, weight, ended = earned + weight * reward, weight * 0.95, terminated or truncated
        assert earned == pytest.approx(solution.v[start], abs=1e-8)


@pytest.mark.parametrize(
    ("name", "arguments"), [("FrozenLake-v1", {"is_slippery": False}), ("CliffWalking-v1", {})]
)
def test_action_names_say_where_they_lead(name, arguments):
    mdp, env = fqi.load_mdp(f"gym:{name}"), gymnasium.make(name, **arguments).unwrapped
    width = mdp.grid_shape[1]
    s = width + 2
    moves = {action: env.P[s][a][0][1] - s for a, action in enumerate(mdp.action_names)}
    assert moves == {"up": -width, "down": width, "left": -1, "right": 1}


class Own(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(2, start=1)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, target=2, prob=1.0):
        self.P = {1: {0: [(prob, target, 1, False)]}, 2: {0: [(1.0, 1, 4, True)]}}


@pytest.fixture
def own(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", entry_point=Own)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)


def test_a_users_own_environment(own):
    mdp = fqi.load_mdp("gym:Own-v0", discount=0.5)
    assert mdp.state_names == ("1", "2")
    assert_allclose(fqi.solve(mdp).v, [3, 4])


class Walk(gymnasium.Env):
    """A fair walk on a ring of three, whose `step` and `reset` may differ from its table."""

    observation_space = gymnasium.spaces.Discrete(3)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, starts=(1,), moves=0.5, pay=1):
        self.P = {s: {0: [(0.5, s, 0, False), (0.5, (s + 1) % 3, 1, False)]} for s in range(3)}
        self.starts, self.moves, self.pay = starts, moves, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s = int(self.np_random.choice(self.starts))
        return self.s, {}

    def step(self, action):
        moved = int(self.np_random.random() < self.moves)
        self.s = (self.s + moved) % 3
        return self.s, self.pay * moved, False, False, {}


class CostlyLake(FrozenLakeEnv):
    def step(self, action):
        s, reward, *rest = super().step(action)
        return s, reward - 1, *rest


def shaped_lake():
    lake = FrozenLakeEnv(desc=["SFG"], is_slippery=False)
    return gymnasium.wrappers.TransformReward(lake, lambda reward: 10 * reward - 1)


@pytest.fixture
def registered(monkeypatch):
    for name, make in {"Walk-v0": Walk, "Costly-v0": CostlyLake, "Shaped-v0": shaped_lake}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, entry_point=make, max_episode_steps=20)
        monkeypatch.setitem(gymnasium.registry, name, spec)


@pytest.mark.parametrize(("starts", "initial"), [([1], [0, 1, 0]), ([0, 2], [0.5, 0, 0.5])])
def test_starts_come_from_reset_if_they_are_not_stated(starts, initial, registered):
    assert_array_equal(fqi.load_mdp(f"gym:Walk-v0(starts={starts})").initial, initial)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Shaped-v0", "the wrapper TransformReward acts outside the table"),
        ("Costly-v0", "CostlyLake overrides the step"),
        ("Walk-v0(pay=2)", r"step\(0\) in state . does not follow P"),
        ("Walk-v0(moves=0.7)", "does not follow P"),
        ("Walk-v0(starts=[0, 0, 1])", "set initial_state_distrib"),
    ],
)
def test_a_table_that_step_does_not_follow_is_no_mdp(name, message, registered):
    from fqi.deep.envs.problems import load_problem
    from fqi.deep.settings import Settings

    with pytest.raises(ValueError, match=message):
        fqi.load_mdp(f"gym:{name}")
    assert load_problem(Settings(env=f"gym:{name}")).mdp is None


def test_gymnasiums_warnings_are_plain_text():
    with pytest.warns(UserWarning, match=r"^gym:FrozenLake: Using the latest [^\x1b]*$"):
        fqi.load_mdp("gym:FrozenLake")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "name an environment"),
        ("Frozenlake-v1", "Did you mean: `FrozenLake`"),
        ("Taxi-v3", "Please use `Taxi-v4`"),
        ("CartPole-v1", "it has no transition table"),
        ("Taxi-v4(fickle_passenger=True)", "fickle_passenger acts outside the table"),
        ("FrozenLake-v1(slippery=False)", "unexpected keyword argument 'slippery'"),
        ("Own-v0(target=3)", "P leads to state 3"),
        ("Own-v0(prob=0.7)", "state '1', action 0: the probabilities sum to 0.7"),
    ],
)
def test_what_cannot_be_read_is_refused(name, message, own):
    with pytest.raises(ValueError, match=f"^gym:.*{message}"):
        fqi.load_mdp(f"gym:{name}")


class Anywhere(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1000)
    action_space = gymnasium.spaces.Discrete(1)
    P = tuple([[(1, state, 1, True)]] for state in range(1000))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(1000), {}

    def step(self, action):
        raise NotImplementedError


def test_a_table_needs_no_step_and_may_have_many_starts(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Anywhere-v0", Anywhere)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert_allclose(fqi.load_mdp("gym:Anywhere-v0").initial, 0.001)
    monkeypatch.setattr(Anywhere, "step", lambda self, action: (0, 1, True, {}))
    with pytest.raises(ValueError, match="its step must return 5 values"):
        fqi.load_mdp("gym:Anywhere-v0")
    monkeypatch.setattr(Anywhere, "reset", lambda self: 0)
    with pytest.raises(ValueError, match="its reset does not follow Gymnasium's interface"):
        fqi.load_mdp("gym:Anywhere-v0")
