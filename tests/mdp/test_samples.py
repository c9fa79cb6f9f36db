import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fqi

ROWS = st.lists(st.tuples(*[st.integers(0, 2)] * 3, st.integers(-1, 1), st.integers(1, 5)))


def made_of(rows):
    return fqi.Samples(*np.reshape(rows, (-1, 5)).T)


def tally(samples):
    columns = samples.state, samples.action, samples.reward, samples.next_state
    return Counter(zip(*(np.repeat(x, samples.count) for x in columns), strict=True))


@given(ROWS, ROWS)
def test_joining_merging_and_picking_lose_nothing(first, second):
    joined = made_of(first) + made_of(second)
    assert tally(joined) == tally(made_of(first + second)) == tally(joined.merged())
    assert len(joined.merged()) == len(tally(joined))
    assert tally(joined[len(first) :]) == tally(made_of(second))
    assert tally(pickle.loads(pickle.dumps(joined))) == tally(joined)


def test_samples_are_immutable_and_keep_their_own_copy():
    state = np.array([0, 1])
    samples = fqi.Samples(state, state, state, state)
    state[0] = 5
    assert samples[0].state.tolist() == [0]
    with pytest.raises(ValueError, match="read-only"):
        samples.state[0] = 5
    with pytest.raises(AttributeError, match="immutable"):
        samples.state = state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": [0, -1]}, "sample 1: state must be a whole number from 0"),
        ({"action": [0.5, 0]}, "sample 0: action must be a whole number"),
        ({"next_state": [0, -2]}, "sample 1: next_state must be a whole number from -1"),
        ({"reward": [0, np.nan]}, "sample 1: the reward is nan"),
        ({"count": [1, 0]}, "sample 1: count must be a whole number from 1"),
        ({"state": [0]}, r"state must have shape \(2,\)"),
    ],
)
def test_bad_columns_are_refused(change, message):
    columns = dict.fromkeys(("state", "action", "reward", "next_state"), (0, 0))
    with pytest.raises(ValueError, match=message):
        fqi.Samples(**columns | change)
