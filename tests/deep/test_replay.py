from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from fqi.deep import Replay, Step
from fqi.deep.replay import Priorities
from fqi.deep.runner import check_memory, usable_memory

from agents import Counting, collect


def contents(replay):
    """Each stored transition once."""
    batch = replay.sample(60 * len(replay))
    first = np.unique(batch.slot, return_index=True)[1]
    assert len(first) == len(replay)
    return batch._make(None if column is None else column[first] for column in batch)


def test_n_step_returns_are_each_stored_once():
    batch = contents(collect(env=lambda: Counting(4), steps=4, n_steps=3, discount=1).replay)
    assert list(batch.reward) == [6, 9, 7, 4]
    assert list(batch.discount) == [1, 0, 0, 0]
    assert batch.next_observation[0, 1] == 3


def test_a_time_limit_bootstraps_from_the_true_last_observation_after_the_ring_wraps():
    agent = collect(20, env=lambda: Counting(3, truncate=True), steps=300, discount=0.9)
    batch = contents(agent.replay)
    assert batch.observation[:, 0].min() > 3090
    np.testing.assert_array_equal(batch.next_observation - batch.observation, [[0, 1]] * 15)
    assert set(batch.discount) == {0.9}
    assert batch.next_observation[:, 1].max() == 3


@pytest.mark.parametrize("truncate", [False, True])
def test_no_transition_crosses_episodes(truncate):
    agent = collect(env=lambda: Counting(2, 3, truncate=truncate), num_envs=2, steps=60, n_steps=2)
    batch = contents(agent.replay)
    assert len(batch.reward) == 60
    live = batch.discount > 0
    assert live.all() == truncate
    np.testing.assert_array_equal(batch.next_observation[live, 0], batch.observation[live, 0])
    assert set(batch.observation[:, 0] // 1000) == {2, 3}


def synthetic_steps(rng, envs, stack, count):
    """Stacks of frames that are all different numbers, with every kind of ending."""
    frames = iter(range(1, 10**6))

    def pushed(stacks, blank):
        kept = np.where(blank[:, None], 0, stacks[:, 1:])
        return np.column_stack([kept, [next(frames) for _ in stacks]])

    observation = pushed(np.zeros((envs, stack), int), np.ones(envs, bool))
    for _ in range(count):
        following = pushed(observation, np.zeros(envs, bool))
        kind = rng.choice(["on", "terminated", "truncated", "life"], envs, p=[0.7, 0.1, 0.1, 0.1])
        reset, reward = np.isin(kind, ["terminated", "truncated"]), rng.normal(size=envs)
        ends = np.isin(kind, ["terminated", "life"]), kind == "truncated"
        yield Step(observation, rng.integers(9, size=envs), reward, following, *ends, reward, reset)
        observation = np.where(reset[:, None], pushed(following, reset), following)


def synthetic_replay(rng, envs, stack, capacity, **options):
    ctx = SimpleNamespace(
        settings=SimpleNamespace(num_envs=envs, steps=10**6),
        rng=rng,
        discount=0.9,
        observation_space=spaces.Box(0, 10**6, (stack,), np.int64),
        action_space=spaces.Discrete(9),
        plan=SimpleNamespace(problem=SimpleNamespace(stack=stack, forbids=False)),
        keep=lambda replay: None,
    )
    return Replay(ctx, capacity, **options)


def by_definition(steps, n_steps):
    """Each transition by its newest frame, cut at either kind of end and at the last step."""
    transitions = {}
    for t, env in np.ndindex(len(steps), len(steps[0].action)):
        total, discount = 0, 1
        for step in steps[t : t + n_steps]:
            total += discount * step.reward[env]
            discount *= 0.9 * (not step.terminated[env])
            if step.terminated[env] or step.truncated[env]:
                break
        first = steps[t].observation[env]
        transitions[first[-1]] = first, steps[t].action[env], total, discount, step, env
    return transitions


def assert_right(batch, expected):
    for observation, action, reward, discount, following in zip(*batch[:5], strict=True):
        *wanted, last, env = expected[observation[-1]]
        np.testing.assert_array_equal(observation, wanted[0])
        assert [action, reward, discount] == pytest.approx(wanted[1:])
        assert discount == 0 or (following == last.next_observation[env]).all()


@given(
    envs=st.integers(1, 4),
    stack=st.integers(1, 4),
    n_steps=st.integers(1, 4),
    capacity=st.integers(1, 60),
    alpha=st.sampled_from([None, 0.6]),
)
def test_replay_agrees_with_a_list_of_all_steps(envs, stack, n_steps, capacity, alpha):
    rng = np.random.default_rng(capacity)
    replay = synthetic_replay(rng, envs, stack, capacity, n_steps=n_steps, priority_alpha=alpha)
    steps = list(synthetic_steps(rng, envs, stack, 70))
    expected = by_definition(steps, n_steps)
    for t, step in enumerate(steps):
        replay.add(step)
        if t >= n_steps and t % 7 == 0:
            assert_right(contents(replay), expected)

    resumed = synthetic_replay(rng, envs, stack, capacity, n_steps=n_steps, priority_alpha=alpha)
    resumed.set_state(replay.get_state())
    assert_right(contents(resumed), expected)
    assert len(resumed) >= len(replay) > 0
    assert resumed.steps == 70 * envs


def test_priorities_give_the_known_probabilities_and_weights():
    priorities = Priorities(4, alpha=0.6)
    priorities.update([0, 1, 2, 3], [1, 2, 3, 4])
    drawn = priorities.draw(100_000, np.random.default_rng(0))
    shares = np.bincount(drawn) / len(drawn)
    assert shares == pytest.approx([0.14823, 0.22467, 0.28656, 0.34054], abs=3e-5)
    weights = priorities.weights(np.arange(4), beta=0.4)
    assert weights == pytest.approx([1, 0.84675, 0.76823, 0.71698], abs=1e-5)


def test_many_updates_of_a_nearly_empty_tree_leave_no_residue():
    rng, priorities = np.random.default_rng(0), Priorities(10_000, alpha=1)
    for _ in range(100):
        priorities.update(rng.integers(100, size=1000), 10 ** rng.uniform(-6, 6, 1000))
        drawn = priorities.draw(500, rng)
        assert drawn.max() < 100
        assert np.isfinite(weights := priorities.weights(drawn, 1)).all()
        assert weights.min() > 0
    priorities.clear(np.arange(100))
    priorities.update([3, 7, 7], [1e-6, 5, 1e-6])  # of a repeated slot, the last counts
    assert dict(zip(*np.unique_counts(priorities.draw(1000, rng)), strict=True)) == {3: 500, 7: 500}


def test_the_whole_mass_finds_no_empty_leaf():
    priorities = Priorities(8, alpha=1)
    priorities.update([1, 2], [0.1, 0.2])
    at_the_end = SimpleNamespace(random=np.ones)
    assert list(priorities.draw(1, at_the_end)) == [2]


def test_new_items_get_the_highest_priority():
    rng = np.random.default_rng(0)
    replay = synthetic_replay(rng, 1, 1, 100, priority_alpha=1)
    first, second = synthetic_steps(rng, 1, 1, 2)
    replay.add(first)
    (slot,) = replay.sample(1).slot
    replay.prioritize([slot], [9])
    replay.prioritize([slot], [1])
    replay.add(second)
    assert (replay.sample(1000).slot == slot).sum() == 100


@pytest.mark.parametrize(
    ("slots", "values", "error"),
    [
        ([4], [1], ValueError),
        ([-1], [1], ValueError),
        ([0, 1], [1], ValueError),
        ([0], [0], ValueError),
        ([0], [np.nan], FloatingPointError),
    ],
)
def test_bad_priorities_never_reach_the_kernel(slots, values, error):
    with pytest.raises(error):
        Priorities(4, alpha=1).update(slots, values)


@pytest.mark.parametrize("bad", [{"batch_size": 0}, {"batch_size": 1, "priority_beta": np.nan}])
def test_a_bad_draw_is_refused(bad):
    replay = collect(env=lambda: Counting(2), steps=2).replay
    with pytest.raises(ValueError, match=f"{list(bad)[-1]} must be a"):
        replay.sample(**bad)


def test_runs_at_once_share_the_memory():
    check_memory(usable_memory() // 2)
    with pytest.raises(ValueError, match=r"in each of 2 runs.*--workers"):
        check_memory(usable_memory() // 2, runs_at_once=2)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("envs", [1, 3])
def test_a_window_holds_exactly_the_newest_transitions_wherever_the_ring_wraps(alpha, envs):
    rng = np.random.default_rng(0)
    replay = synthetic_replay(rng, envs, 1, 30, n_steps=2, priority_alpha=alpha)
    for step in synthetic_steps(rng, envs, 1, 80):
        replay.add(step)
        ready = np.flatnonzero(replay._arrays["ready"])
        by_age = sorted(ready, key=lambda slot: (replay._written - 1 - slot) % replay._size)
        for newest in (1, 7, 20, 1000) if by_age else ():
            assert set(replay.sample(600, newest=newest).slot) == set(by_age[:newest])


@pytest.mark.parametrize("size", [6, 8])
@pytest.mark.parametrize("start", range(8))
def test_priorities_are_normalised_inside_a_window(size, start):
    slots = np.arange(start, start + 4) % size
    priorities = Priorities(size, 0.6)
    priorities.update(np.arange(size), np.full(size, 1e6))
    priorities.update(slots, [1, 2, 3, 4])
    drawn = priorities.draw_within(range(start, start + 4), 10**5, np.random.default_rng(0))
    shares = np.bincount(drawn, minlength=size)[slots] / 10**5
    assert shares == pytest.approx([0.14823, 0.22467, 0.28656, 0.34054], abs=1e-4)


def test_a_window_whose_mass_is_lost_in_rounding_is_still_not_left():
    priorities = Priorities(4, 1)
    priorities.update(range(4), [1e30, 1e-5, 1e-5, 1e30])
    assert set(priorities.draw_within(range(1, 3), 100, np.random.default_rng(0))) <= {1, 2}
