import math

import numpy as np
import pytest

import fqi
from fqi.learning.oracle import Oracle

from examples import from_rows, one_state


def test_errors_cover_the_allowed_pairs_of_reachable_states():
    rows = [(0, 0, 0, 1), (0, 1, 0, 1), (1, 0, 0, 1)]
    mdp = from_rows(rows, [[1, 0, -np.inf], [0, -np.inf, -np.inf]], initial=[1, 0])
    oracle = Oracle(mdp, 0)
    errors = oracle.errors(oracle.q_star + np.array([[3, -4, 99], [99, 99, 99]]))
    assert errors == pytest.approx({"q_error_max": 4, "q_error_rms": 12.5**0.5, "q_bias": -0.5})


def test_returns_have_their_closed_form():
    expert = 1 / (1 + math.exp(-2))
    oracle = Oracle(one_state([1, 0], horizon=10), 0.5)
    assert oracle.returns(np.array([[0, 99.0]])) == pytest.approx(
        {
            "returns": 0,
            "returns_normalized": -0.5 / (expert - 0.5),
            "returns_expert": 10 * expert,
            "returns_random": 5,
            "returns_optimal": 10,
        }
    )


def test_nothing_to_learn_gives_nan_and_one_warning():
    with pytest.warns(UserWarning, match="returns_normalized is nan") as caught:
        result = fqi.run(fqi.Settings(env=one_state([1, 1]), iterations=3))
    assert len(caught) == 1
    assert result.progress.returns_normalized.isna().all()


def test_entropy_that_pays_for_never_finishing_is_pointed_out():
    mdp = from_rows([(0, 0, 0, 1), (0, 1, 0, 1), (0, 2, -1, 1)], [[0, 0, 0.1]], horizon=2)
    with pytest.warns(UserWarning, match="try --ent-wt 0") as caught:
        fqi.run(fqi.Settings(env=mdp, iterations=3, ent_wt=0.1))
    assert len(caught) == 1


def test_an_infinite_q_star_is_refused():
    with pytest.raises(ValueError, match="state 0 has no finite value"):
        Oracle(one_state([1, 0], discount=1), 0)
