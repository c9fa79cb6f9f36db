import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fqi

from examples import forest, from_rows, one_state, russell_norvig, sutton_barto

pytestmark = pytest.mark.usefixtures("simd_path")


def test_sutton_and_barto():
    v = fqi.solve(sutton_barto()).v
    assert_allclose(v[:5], [22.0, 24.4, 22.0, 19.4, 17.5], atol=0.05)
    assert v[1] == pytest.approx(10 / (1 - 0.9**5), abs=1e-8)


def test_russell_and_norvig():
    solution = fqi.solve(russell_norvig())
    expected = [0.812, 0.868, 0.918, 1, 0.762, 0.660, -1, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(solution.v, expected, atol=5e-4)
    assert solution.converged
    assert solution.error_bound <= 1e-8


@pytest.mark.parametrize(
    ("discount", "v"), [(0.9, [26.244, 29.484, 33.484]), (0.96, [74.6496, 78.1056, 82.1056])]
)
def test_forest(discount, v):
    assert_allclose(fqi.solve(forest(discount)).v, v, rtol=0, atol=1e-8)


def test_puterman():
    P = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]
    mdp = fqi.MDP.from_arrays(P, [[5, 10], [-1, -np.inf]], layout="state_first", discount=0.95)
    solution = fqi.solve(mdp)
    assert_allclose(solution.v, [-60 / 7, -20], rtol=0, atol=1e-8)
    assert_array_equal(solution.policy, [[1, 0], [1, 0]])


@pytest.mark.parametrize("rewards", [[1.0], [0.3, -1, 0.2], list(np.linspace(0, 1, 300))])
@pytest.mark.parametrize("ent_wt", [0.01, 5])
def test_one_state_soft(rewards, ent_wt):
    v = fqi.solve(one_state(rewards, discount=0.8), ent_wt).v
    assert v == pytest.approx(ent_wt * logsumexp(np.divide(rewards, ent_wt)) / 0.2, abs=1e-8)


@pytest.mark.parametrize(("reward", "discount"), [(0, 0.9), (1, 0.9), (3, 0), (0, 1)])
def test_constant_rewards_tie(reward, discount):
    solution = fqi.solve(one_state([reward] * 4, discount=discount))
    assert solution.converged
    assert solution.v == pytest.approx(reward and reward / (1 - discount), abs=1e-8)
    assert_array_equal(solution.policy, [[0.25] * 4])


def test_symmetric_moves_share_equally():
    assert_array_equal(fqi.solve(sutton_barto()).policy[5], [0.5, 0.5, 0, 0])


def test_too_few_iterations_are_reported():
    with pytest.raises(fqi.NotConvergedError, match=r"after 3 iterations.*raise max_iterations"):
        fqi.solve(forest(), max_iterations=3)
    with pytest.raises(ValueError, match="not converged"):
        fqi.evaluate_policy(forest(), [[1, 0]] * 3, max_iterations=1)
    solution = fqi.solve(forest(), max_iterations=3, allow_unconverged=True)
    assert (solution.iterations, solution.converged) == (3, False)
    assert abs(solution.v[0] - 26.244) <= solution.error_bound


def test_an_ending_adds_nothing_not_even_entropy():
    rows = [(0, a, s_next, 0.5) for a in (0, 1) for s_next in (0, -1)]
    mdp = from_rows(rows, [[1, 1]], discount=0.9, horizon=3)
    assert fqi.solve(mdp).v == pytest.approx(1 / 0.55)
    assert fqi.solve(mdp, ent_wt=2).v == pytest.approx((1 + 2 * math.log(2)) / 0.55)
    assert fqi.expected_return(mdp, [[1, 0]]) == pytest.approx(1.75)


def test_a_tolerance_below_rounding_is_not_claimed():
    solution = fqi.solve(one_state([1e9 / 3], discount=0.99), tol=1e-10, allow_unconverged=True)
    assert not solution.converged
    assert solution.iterations < 10_000
    exact = Fraction(1e9 / 3) / (1 - Fraction(0.99))
    assert abs(Fraction(solution.v[0]) - exact) <= solution.error_bound < 1e-5


def test_overflow_is_an_error():
    with pytest.raises(ValueError, match="overflow"):
        fqi.solve(one_state([1e308]))


def test_unreachable_states_get_no_visits():
    mdp = from_rows([(0, 0, 0, 1), (1, 0, 0, 1)], [[1], [2]], initial=[1, 0])
    assert_array_equal(fqi.visitation(mdp, [[1], [1]]), [[1], [0]])
    assert_array_equal(mdp.reachable, [True, False])
