"""γ = 1, against closed forms and against every deterministic policy of small MDPs."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import fqi
from fqi.learning.oracle import solve_for_q_star

from dense import Dense, random_problem
from examples import corridor, from_rows, one_state, russell_norvig, slippery_grid


def small_problem(seed):
    """Few successors and many rewards of 0, so that free loops and ties are common."""
    rng = np.random.default_rng(seed)
    size, actions = rng.integers(1, 5), rng.integers(1, 4)
    P = np.zeros((size, actions, size + 1))
    for s, a in np.ndindex(size, actions):
        probs = [[1], [1], [0.5, 0.5], [0.25, 0.75]][rng.integers(4)]
        np.add.at(P[s, a], rng.integers(size + 1, size=len(probs)), probs)
    R = rng.choice([0, 0, 0, 0, -1, -1, -2, -0.5, 1, 2], (size, actions))
    R[:, 1:][rng.random((size, actions - 1)) < 0.15] = -np.inf
    return Dense(P[:, :, :size], R, np.ones(size) / size, discount=1)


def long_run(problem, policy):
    """A policy's gain per step, its total beyond that, and whether it ends or comes to rest."""
    chain = np.einsum("sa,sat->st", policy, problem.P)
    reward = (policy * np.where(problem.allowed, problem.R, 0)).sum(axis=1)
    identity = np.eye(len(chain))
    limit = np.linalg.matrix_power((identity + chain) / 2, 2**16)
    gain = limit @ reward
    total = np.linalg.solve(identity - chain + limit, reward - gain)
    return gain, total, limit @ np.abs(reward) < 1e-9


def deterministic_policies(support):
    for actions in itertools.product(*map(np.flatnonzero, support)):
        yield np.eye(support.shape[1])[list(actions)]


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_small_mdps_match_the_best_deterministic_policy(first):
    solved = 0
    for seed in range(first, first + 100):
        problem = small_problem(seed)
        runs = [long_run(problem, each) for each in deterministic_policies(problem.allowed)]
        gain, total, settles = map(np.array, zip(*runs, strict=True))
        best = np.where(settles, total, -np.inf).max(axis=0)
        is_infinite = gain.max() > 1e-9 or np.isinf(best).any()
        try:
            solution = fqi.solve(problem.mdp())
        except ValueError as error:
            message = str(error)
        else:
            message = ""
        if message:
            swings = ((np.abs(gain) < 1e-9) & ~settles).any()
            assert "has no finite value" in message, seed
            assert is_infinite or (swings and "no limit" in message), seed
            continue
        solved += 1
        assert not is_infinite, seed
        assert (total <= best + 1e-9)[np.abs(gain) < 1e-9].all(), seed
        assert_allclose(solution.q, problem.R + problem.P @ best, atol=1e-9, err_msg=str(seed))
        assert solution.error_bound <= 1e-8
        for policy in [solution.policy, *deterministic_policies(solution.policy)]:
            _, earned, settled = long_run(problem, policy)
            assert settled.all(), seed
            assert_allclose(earned, best, atol=1e-9, err_msg=str(seed))
    assert solved > 30


def test_a_policy_is_evaluated_or_refused_as_dense_algebra_says():
    solved = 0
    for seed in range(150):
        problem = small_problem(seed)
        shares = np.random.default_rng(seed).choice([0, 0, 1, 3], problem.R.shape) * problem.allowed
        shares[:, 0] += shares.sum(axis=1) == 0
        policy = shares / shares.sum(axis=1, keepdims=True)
        _, total, settles = long_run(problem, policy)
        if settles.all():
            solved += 1
            assert_allclose(fqi.evaluate_policy(problem.mdp(), policy).v, total, atol=1e-9)
        else:
            with pytest.raises(ValueError, match="has no finite value"):
                fqi.evaluate_policy(problem.mdp(), policy)
    assert 30 < solved < 150


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ent_wt", [1e-3, 0.3])
def test_soft_values_match_value_iteration(seed, ent_wt):
    problem = random_problem(seed, ends=True, forbids=True)
    problem.R, problem.discount = -np.abs(problem.R) - 0.5, 1
    solution, q = fqi.solve(problem.mdp(), ent_wt), problem.R
    q = fqi.backup(problem.mdp(), q, ent_wt, steps=5000)
    assert_allclose(solution.q, q, rtol=0, atol=1e-10)
    assert_allclose(solution.policy, problem.policy(q, ent_wt), atol=1e-8)


def wait_or_go(wait, go):
    return from_rows([(0, 0, 0, 1), (0, 1, -1, 1)], [[wait, go]], discount=1)


@pytest.mark.parametrize("wait", [0, -1e-300, -1e-14])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_waiting_ties_with_going_but_earns_nothing(wait, scale):
    for solution in (
        fqi.solve(wait_or_go(wait, scale)),
        solve_for_q_star(wait_or_go(wait, scale), 0),
    ):
        assert solution.v == scale
        assert_array_equal(solution.policy, [[0, 1]])


@pytest.mark.parametrize("discount", [1 - 1e-6, 1 - 1e-13, 1 - 2**-53])
def test_waiting_is_no_tie_just_below_discount_one(discount):
    solution = fqi.solve(wait_or_go(0, 1).replace(discount=discount))
    assert_array_equal(solution.policy, [[0, 1]])


def test_a_free_loop_beats_a_costly_exit():
    """Any V ≥ -1 solves Bellman's equation here, and only 0 is the optimum."""
    solution = fqi.solve(wait_or_go(0, -1))
    assert solution.v == 0
    assert_array_equal(solution.policy, [[1, 0]])


@pytest.mark.parametrize("repayment", [2, 0.5, 0])
def test_a_free_loop_cannot_put_off_a_debt(repayment):
    """State 0 can wait, or borrow 1 and repay. Every finite horizon borrows at its last step."""
    moves = [(0, 0, 0, 1), (0, 1, 1, 1), (1, 0, -1, 1), (1, 1, -1, 1)]
    solution = fqi.solve(from_rows(moves, [[0, 1], [-repayment, -5]], discount=1))
    assert_array_equal(solution.v, [max(0, 1 - repayment), -repayment])


@pytest.mark.parametrize("chance", [1e-9, 1e-15, 1e-30])
def test_a_tiny_chance_is_certain_in_the_end(chance):
    moves = [(0, 0, 0, 1 - chance), (0, 0, -1, chance), (0, 1, -1, 1)]
    mdp = from_rows(moves, [[chance, 0.5]], discount=1)
    solution = fqi.solve(mdp)
    assert abs(solution.v - 1) <= solution.error_bound < 1e-14
    assert_array_equal(solution.policy, [[1, 0]])
    assert fqi.evaluate_policy(mdp, [[1, 0]]).v == pytest.approx(1, abs=1e-14)


def heads_in_a_row(length):
    """Toss for a run of heads, which pays 1, or quit for 0.5."""
    moves = [(s, 0, s + 1 if s < length - 1 else -1, 0.5) for s in range(length)]
    moves += [(s, 0, 0, 0.5) for s in range(length)] + [(s, 1, -1, 1) for s in range(length)]
    return from_rows(moves, [[0, 0.5]] * (length - 1) + [[0.5, 0.5]], discount=1)


def test_a_long_shot_is_found_or_refused_but_never_missed():
    assert_allclose(fqi.solve(heads_in_a_row(30)).v, 1, rtol=0, atol=1e-8)
    with pytest.raises(fqi.NotConvergedError, match="lower the discount"):
        fqi.solve(heads_in_a_row(100))


@pytest.mark.parametrize(
    ("rewards", "does"),
    [
        ([1, 0], "pays for ever"),
        ([3, -2], "pays for ever"),
        ([1, -1], "gains and loses for ever"),
    ],
)
def test_a_loop_without_a_total_is_named(rewards, does):
    moves = [(0, 0, 1, 1), (1, 0, 2, 1), (2, 0, 1, 1), *((s, 1, -1, 1) for s in range(3))]
    table = [[reward, -10] for reward in (0, *rewards)]
    mdp = from_rows(moves, table, discount=1, state_names=["start", "up", "down"])
    with pytest.raises(ValueError, match=f"state '(up|down)' has no finite value.*{does}"):
        fqi.solve(mdp, allow_unconverged=True)


def test_a_cost_that_never_stops_is_named():
    mdp = from_rows([(0, 0, 1, 1), (1, 0, 1, 1)], [[0], [-1]], discount=1, state_names=["a", "b"])
    for call in fqi.solve, lambda mdp: fqi.evaluate_policy(mdp, [[1], [1]]):
        with pytest.raises(ValueError, match=r"state 'b' has no finite value.*costs for ever"):
            call(mdp)


def test_rewards_shaped_by_a_potential_leave_loops_free():
    """Each loop's rewards sum to 0 only within rounding."""
    size, potential = 30, np.random.default_rng(0).random(30)
    moves = [(s, a, (s + step) % size, 1) for s in range(size) for a, step in enumerate((1, 7))]
    reward = np.full((size, 3), -np.inf)
    for s, a, s_next, _ in moves:
        reward[s, a] = potential[s_next] - potential[s]
    reward[0, 2] = 1 - potential[0]
    solution = fqi.solve(from_rows([*moves, (0, 2, -1, 1)], reward, discount=1))
    assert_allclose(solution.v, 1 - potential, rtol=0, atol=1e-12)
    assert solution.policy[0, 2] == 1


def test_entropy_is_finite_only_where_waiting_costs():
    """e^V = e^(V - 1) + e^2, at α = 1."""
    solution = fqi.solve(wait_or_go(-1, 2), ent_wt=1)
    assert solution.v == pytest.approx(2 - math.log(1 - math.exp(-1)), abs=1e-12)
    moves = [(0, 0, 0, 1), (0, 1, 0, 1), (0, 2, -1, 1)]
    for mdp in wait_or_go(0, 2), from_rows(moves, [[-0.5, -0.5, 0]], discount=1):
        with pytest.raises(ValueError, match=r"state 0 has no finite value.*entropy bonus"):
            fqi.solve(mdp, ent_wt=1)
    assert fqi.solve(one_state([0], discount=1), ent_wt=1).v == 0


def test_among_equal_actions_the_policy_takes_the_quickest():
    """Every policy reaches the end and earns 1, but going back takes 4^500 steps."""
    mdp = corridor(500, 1, slips_back=True, second="back", step_reward=0, prize=1)
    solution = fqi.solve(mdp)
    assert_array_equal(solution.v, 1)
    assert_array_equal(solution.policy[:, 0], 1)


def test_a_corridor_with_an_exit_at_each_end_is_left_by_the_one_that_pays():
    """The gambler's ruin, with a choice of which way the odds of 4 to 1 lie."""
    size = 5000
    moves = [
        (s, a, s + step if s + step < size else -1, prob)
        for s, a in np.ndindex(size, 2)
        for step, prob in zip((1, -1) if a else (-1, 1), (0.8, 0.2), strict=True)
    ]
    reward = np.zeros((size, 2))
    reward[-1] = 0.2, 0.8
    solution = fqi.solve(from_rows(moves, reward, discount=1), max_iterations=100)
    assert_allclose(solution.v, 1 - 0.25 ** np.arange(1, size + 1), rtol=0, atol=1e-12)
    assert_array_equal(solution.policy[:, 1], 1)


@pytest.mark.parametrize("seed", range(20))
def test_larger_mdps_match_a_linear_program(seed):
    """V* is the least V with V ≥ TV, and V ≥ 0 wherever a policy can rest for nothing."""
    problem, rng = random_problem(seed, 30, ends=True, forbids=True), np.random.default_rng(seed)
    problem.discount, ends = 1, problem.P.sum(axis=2) < 0.9
    costs = rng.choice([0, 0, -1, -0.3], ends.shape)
    gains = np.where(ends, problem.R, costs)
    problem.R = np.where(problem.allowed, gains, -np.inf)
    resting = np.ones(30, dtype=bool)
    for _ in resting:
        resting = ((problem.R == 0) & (problem.P @ ~resting == 0)).any(axis=1)
    program = linprog(
        np.ones(30),
        A_ub=(problem.P - np.eye(30)[:, None])[problem.allowed],
        b_ub=-problem.R[problem.allowed],
        bounds=[(0 if rests else None, None) for rests in resting],
    )
    assert_allclose(fqi.solve(problem.mdp()).v, program.x, rtol=0, atol=1e-6)


@pytest.mark.parametrize("pits", [0, 0.01, 0.1])
def test_a_grid_where_time_is_free_and_only_the_outcome_counts(pits):
    mdp = slippery_grid(25, 1, step_reward=0, pits=pits)
    solution = fqi.solve(mdp)
    assert_allclose(fqi.backup(mdp, solution.q), solution.q, rtol=0, atol=1e-12)
    surest = np.eye(4)[solution.policy.argmax(axis=1)]
    assert_allclose(fqi.evaluate_policy(mdp, surest).v, solution.v, rtol=0, atol=1e-8)


def test_frozen_lake_is_crossed_with_probability_fourteen_seventeenths():
    assert fqi.solve(fqi.load_mdp("gym:FrozenLake-v1", discount=1)).v[0] == pytest.approx(14 / 17)


@pytest.mark.parametrize("most", [1, 2, 3, 5])
def test_a_solve_that_is_cut_short_claims_only_what_it_proved(most):
    mdp = russell_norvig()
    solution = fqi.solve(mdp, max_iterations=most, allow_unconverged=True)
    assert solution.iterations <= most
    assert np.abs(solution.q - fqi.backup(mdp, mdp.rewards, steps=3000)).max() <= (
        solution.error_bound + 1e-14
    )
