import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fqi
from fqi.dp import bounds, solver
from fqi.envs.grids import gridworld
from fqi.learning.oracle import solve_for_q_star
from fqi.mdp.record import transition_matrix

from dense import Dense, ent_wts, problems, random_problem, random_table
from exact import true_error
from examples import corridor, forest, from_rows, one_state, slippery_grid

on_every_path = pytest.mark.usefixtures("simd_path")
needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="long double is double here"
)


@st.composite
def awkward_problems(draw):
    """Any mix of a discount near 1, large rewards, absorbing states and twin actions."""
    problem = random_problem(
        draw(st.integers(0, 2**32)),
        draw(st.integers(1, 14)),
        draw(st.integers(1, 4)),
        diagonals=draw(st.sampled_from([0, 0, 2, 3])),
        ends=draw(st.booleans()),
        forbids=draw(st.booleans()),
    )
    problem.discount = draw(st.sampled_from([0, 0.3, 0.9, 0.99, 0.999]))
    problem.R = (problem.R + draw(st.sampled_from([0, -3, 3]))) * 10.0 ** draw(st.integers(-3, 7))
    absorbing = draw(st.integers(0, 2))
    problem.P[:absorbing] = np.eye(len(problem.P))[:absorbing, None]
    problem.P *= 1 + draw(st.sampled_from([0, 5e-13]))  # too little to be renormalised
    if draw(st.booleans()):
        problem.P, problem.R = np.tile(problem.P, (1, 2, 1)), np.tile(problem.R, (1, 2))
    return problem


def large_mdp(kind):
    """Enough work for three threads."""
    rng = np.random.default_rng(0)
    if kind == "grid":
        walls = rng.random((250, 251)) < 0.2
        return gridworld(walls, rng.normal(size=walls.shape), ~walls, noise=0.1)
    size = 70_001
    state, action, _ = np.indices((size, 4, 4)).reshape(3, -1)
    successor = rng.integers(size, size=state.size)
    if kind == "ending":
        successor[rng.random(state.size) < 0.1] = -1
    prob = rng.dirichlet(np.ones(4), size * 4).ravel()
    return fqi.MDP(state, action, successor, prob, rng.normal(size=(size, 4)))


@on_every_path
@given(problems(), ent_wts, st.sampled_from([1e-2, 1e-5, 1e-9]))
def test_solve_is_within_its_error_bound(problem, ent_wt, tol):
    solution, q_star = fqi.solve(problem.mdp(), ent_wt, tol), problem.q_star(ent_wt)
    assert solution.converged
    error = np.abs(solution.q[problem.allowed] - q_star[problem.allowed]).max()
    assert error <= solution.error_bound + 1e-13  # the linear solve rounds too
    assert solution.error_bound <= tol
    assert_array_equal(np.isneginf(solution.q), ~problem.allowed)
    assert_allclose(solution.v, problem.values(solution.q, ent_wt), atol=1e-12)
    assert_allclose(solution.policy, problem.policy(solution.q, ent_wt), atol=1e-10)


@on_every_path
@given(awkward_problems(), ent_wts, st.sampled_from([1e-3, 1e-8, 1e-300]))
def test_the_bound_covers_rounding(problem, ent_wt, tol):
    mdp = problem.mdp()
    solution = fqi.solve(mdp, ent_wt, tol, allow_unconverged=True)
    assert true_error(mdp, solution, ent_wt) <= solution.error_bound
    assert solution.converged == (solution.error_bound <= tol)
    size = np.abs(solution.q[mdp.allowed]).max() + ent_wt
    assert solution.error_bound <= max(tol, 1e-13 * size / (1 - mdp.discount))
    assert solution.iterations < 100_000


@given(awkward_problems(), ent_wts, st.integers(1, 30))
def test_the_bound_holds_wherever_a_solve_is_cut_short(problem, ent_wt, most):
    mdp = problem.mdp()
    solution = fqi.solve(mdp, ent_wt, max_iterations=most, allow_unconverged=True)
    assert solution.iterations <= most
    assert true_error(mdp, solution, ent_wt) <= solution.error_bound


@on_every_path
@given(problems(), ent_wts)
def test_policy_evaluation_matches_a_linear_solve(problem, ent_wt):
    policy = problem.policy(random_table(problem), ent_wt)
    solution, q = fqi.evaluate_policy(problem.mdp(), policy), problem.q_of(policy)
    assert solution.converged
    assert_allclose(solution.q, q, rtol=0, atol=1e-8)
    assert_allclose(solution.v, (policy * np.where(problem.allowed, q, 0)).sum(1), atol=1e-8)
    assert_allclose(solution.policy, policy, rtol=1e-15)


@given(awkward_problems(), ent_wts, st.sampled_from([1e-8, 1e-300]))
def test_the_bound_of_policy_evaluation_covers_rounding(problem, ent_wt, tol):
    mdp = problem.mdp()
    policy = problem.policy(random_table(problem), ent_wt).astype(np.float32).astype(float)
    solution = fqi.evaluate_policy(mdp, policy, tol=tol, allow_unconverged=True)
    assert true_error(mdp, solution, policy=policy) <= solution.error_bound


@on_every_path
@pytest.mark.parametrize("ent_wt", [0, 0.5])
def test_a_few_long_rows_among_short_ones(ent_wt):
    problem = random_problem(0, 90, 3)
    problem.P[::11] = np.random.default_rng(0).dirichlet(np.ones(90), (9, 3))
    problem.P[5] = np.eye(90)[5]
    solution = fqi.solve(problem.mdp(), ent_wt)
    assert_allclose(solution.q, problem.q_star(ent_wt), rtol=0, atol=1e-8)


@needs_long_double
@pytest.mark.parametrize(("discount", "scale"), [(0.99, 1e4), (0.99999, 0.1)])
def test_large_values_still_reach_the_default_tolerance(discount, scale):
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(14), (14, 3)), scale * rng.random((14, 3))
    mdp = Dense(P, R, np.ones(14) / 14, discount).mdp()
    solution = fqi.solve(mdp)
    assert true_error(mdp, solution) <= solution.error_bound <= 1e-8


@pytest.mark.parametrize("penalty", [1e7, 1e12])
def test_a_huge_penalty_costs_the_values_no_accuracy(penalty):
    mdp = one_state([1, -penalty], discount=0.999)
    for solution in fqi.solve(mdp), fqi.evaluate_policy(mdp, [[1, 0]]):
        assert solution.v == pytest.approx(1 / (1 - 0.999), rel=0, abs=1e-8)


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1e7, 1e12, 1e200])
@pytest.mark.parametrize("discount", [0.95, 0.9999, 1])
@pytest.mark.parametrize("ent_wt", [0, 0.1])
def test_the_default_tolerance_follows_the_scale_of_the_rewards(scale, discount, ent_wt):
    problem = random_problem(0, 20, ends=discount == 1)
    problem.R, problem.discount = -np.abs(problem.R) - 0.2, discount
    expected = fqi.solve(problem.mdp(), ent_wt)
    problem.R *= scale
    for solve in fqi.solve, solve_for_q_star:
        solution = solve(problem.mdp(), scale * ent_wt)
        assert_allclose(solution.q / scale, expected.q, rtol=2e-8)
        assert_allclose(solution.policy, expected.policy, atol=1e-6)


def test_tiny_rewards_beside_an_ordinary_penalty_still_decide_the_policy():
    rows = [(0, 0, 0, 1), (0, 1, 1, 1), (0, 2, 0, 1), (1, 0, 1, 1)]
    mdp = from_rows(rows, [[1e-12, 0, -1], [2e-12, -np.inf, -np.inf]])
    assert_array_equal(fqi.solve(mdp).policy[0], [0, 1, 0])


@pytest.mark.parametrize("ent_wt", [0, 0.1])
@needs_long_double
def test_a_trap_of_huge_cost_does_not_blur_the_states_that_avoid_it(ent_wt):
    problem = random_problem(0, 20)
    problem.discount = 0.9999
    problem.P[:, :, 1] += problem.P[:, :, 0]
    problem.P[:, :, 0] = 0
    problem.P[0], problem.P[:, 0] = np.eye(20)[0], np.eye(20)[0]
    problem.R[:, 0] = -np.inf
    expected = fqi.solve(problem.mdp(), ent_wt)
    problem.R[:, 0], problem.R[0] = 0, -1e12
    for solve in fqi.solve, solve_for_q_star:
        assert_allclose(solve(problem.mdp(), ent_wt).v[1:], expected.v[1:], rtol=0, atol=1e-7)


def test_values_of_zero_are_reached():
    mdp = slippery_grid(5, 0.95, step_reward=0)
    rows = mdp._transitions.listed(4)
    costs = np.tile([0, -1, -1, -1], (25, 1))
    mdp = fqi.MDP(rows["state"], rows["action"], rows["next_state"], rows["prob"], costs)
    assert_allclose(fqi.solve(mdp).v, 0, atol=1e-8)


@given(awkward_problems(), ent_wts, st.sampled_from([None, 1e-3]), st.booleans())
def test_the_bound_of_linear_algebra_covers_rounding(problem, ent_wt, tol, evaluates):
    mdp = problem.mdp()
    policy = problem.policy(random_table(problem), ent_wt) if evaluates else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solver, "PATIENCE_SWEEPS", 1)
        if evaluates:
            solution, ent_wt = fqi.evaluate_policy(mdp, policy, tol=tol), 0
        else:
            solution = fqi.solve(mdp, ent_wt, tol)
    assert true_error(mdp, solution, ent_wt, policy) <= solution.error_bound
    assert solution.iterations < 200


@pytest.mark.parametrize("discount", [0.9999, 1])
@pytest.mark.parametrize("numbering", ["forwards", "backwards", "shuffled"])
@needs_long_double
def test_a_long_corridor_has_its_closed_form(discount, numbering):
    cell = np.arange(100_000 if numbering == "forwards" else 10_000)
    shuffled = np.random.default_rng(0).permutation(cell)
    place = {"forwards": cell, "backwards": cell[::-1], "shuffled": shuffled}[numbering]
    solution, ahead = fqi.solve(corridor(cell.size, discount, place=place)), cell.size - cell
    if discount == 1:
        expected = -ahead / 0.8
    else:
        per_cell = math.log1p(-(1 - discount) / (1 - 0.2 * discount))
        expected = np.expm1(ahead * per_cell) / (1 - discount)
    assert_allclose(solution.v[place], expected, rtol=0, atol=1e-8)
    assert solution.error_bound <= 1e-8


@pytest.mark.parametrize("discount", [0.9999, 1])
@pytest.mark.parametrize(("second", "ent_wt"), [("back", 0), ("rest", 0), ("back", 0.1)])
@needs_long_double
def test_a_long_corridor_with_a_choice_takes_few_rounds(discount, second, ent_wt):
    mdp = corridor(10_000, discount, slips_back=True, second=second)
    solution = fqi.solve(mdp, ent_wt, max_iterations=4500)
    assert_allclose(fqi.backup(mdp, solution.q, ent_wt), solution.q, rtol=1e-14)
    assert solution.error_bound <= 1e-8


@pytest.mark.parametrize("length", [1, 3000])
def test_a_wide_graph_is_solved_without_factorising_it(length):
    """Random states, whose LU factors would be nearly dense, and a slippery corridor out."""
    wide = 10_000
    state = np.repeat(np.arange(wide + length), 4)
    anywhere = np.random.default_rng(0).integers(wide + 1, size=state.size)
    successor = np.where(state < wide, anywhere, state + np.resize([1, 1, 1, -1], state.size))
    successor[successor == wide + length] = -1
    steps = np.ones((wide + length, 1))
    mdp = fqi.MDP(state, 0 * state, successor, np.full(state.size, 0.25), -steps, discount=1)
    solution = fqi.evaluate_policy(mdp, steps)
    assert_allclose(transition_matrix(mdp) @ solution.v - 1, solution.v, rtol=1e-14)


@pytest.mark.parametrize("source", [forest(), "grid16onehot", "cliffwalk"])
def test_a_discount_near_one_costs_few_iterations(source):
    """Value iteration would take 250,000."""
    solution = fqi.solve(fqi.load_mdp(source, discount=0.9999), max_iterations=25_000)
    assert solution.converged


@pytest.mark.parametrize("discount", [1 - 1e-7, 1 - 1e-13, 1 - 2**-53])
def test_a_discount_very_near_one_gives_the_right_value_or_claims_nothing(discount):
    """In the long run, the forest spends 0.81 of its time in the state that pays 4."""
    solution = fqi.solve(forest(discount), allow_unconverged=True)
    assert np.isfinite(solution.q).all()
    assert solution.converged or discount > 1 - 1e-7
    assert not solution.converged or solution.v * (1 - discount) == pytest.approx(3.24, rel=1e-3)


@on_every_path
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("cost", [0, 1])
def test_mirrored_moves_tie_in_a_noisy_grid(shuffled, cost):
    """Breaking ties on the way would leave mirrored states unequal by about the tolerance."""
    reward = np.full((12, 12), -float(cost))
    reward[0, 0] = 1
    mdp = gridworld(reward > 1, reward, reward < 1, noise=0.3)
    place = np.random.default_rng(0).permutation(144) if shuffled else np.arange(144)
    rows = mdp._transitions.listed(5)
    mdp = fqi.MDP(
        place[rows["state"]],
        rows["action"],
        place[rows["next_state"]],
        rows["prob"],
        mdp.rewards[np.argsort(place)],
    )
    assert mdp._dynamics.layout == ("csr" if shuffled else "diagonal")
    assert_array_equal(fqi.solve(mdp).policy[place[13::13]], [[0, 0.5, 0, 0.5, 0]] * 11)


@pytest.mark.parametrize("reward", [-1, 0, 1])
def test_every_move_ties_in_a_maze_of_equal_rewards(reward):
    walls = np.random.default_rng(0).random((9, 9)) < 0.2
    solution = fqi.solve(gridworld(walls, np.full((9, 9), reward), ~walls, noise=0.1))
    assert_allclose(solution.v, 20 * reward, rtol=0, atol=1e-8)
    assert_array_equal(solution.policy, 0.2)


@pytest.mark.parametrize("reward", [1e308, -1e308])
@pytest.mark.parametrize("call", [fqi.solve, fqi.solve_horizon])
def test_overflow_either_way_is_an_error(call, reward):
    with pytest.raises(ValueError, match="overflow"):
        call(one_state([reward, reward]))


@pytest.mark.parametrize(
    ("kind", "ent_wt"), [("random", 0), ("ending", 0), ("ending", 0.1), ("grid", 0), ("grid", 0.1)]
)
def test_the_number_of_threads_changes_no_bit(kind, ent_wt):
    mdp = large_mdp(kind).replace(discount=0.8)
    alone, together = (fqi.solve(mdp, ent_wt, threads=n) for n in (1, 3))
    for name, value in vars(alone).items():
        assert_array_equal(getattr(together, name), value)
    expected = fqi.backup(mdp, mdp.rewards, ent_wt, steps=125)
    assert_allclose(together.q, expected, rtol=0, atol=1e-8)


def mixing_mdp(kind):
    """Large enough for Gauss-Seidel sweeps, which suit only the first kind."""
    rng, size = np.random.default_rng(1), 20_001
    state, action, entry = np.indices((size, 3, 4)).reshape(3, -1)
    successor = rng.integers(size, size=state.size)
    prob = rng.dirichlet(np.ones(4), size * 3)
    if kind == "lazy":  # only some actions are, so a rival's self-loop is not the policy's
        successor[entry == 0] = state[entry == 0]
        prob[::3] = 0.85, 0.05, 0.05, 0.05
    elif kind == "periodic":
        successor = successor % 10_000 + 10_000 * (state < 10_000)
    elif kind == "two rooms":
        successor = successor % 10_000 + 10_000 * (state >= 10_000)
    return fqi.MDP(state, action, successor, prob.ravel(), rng.random((size, 3)), discount=0.9)


@pytest.mark.parametrize("kind", ["random", "lazy", "periodic", "two rooms"])
@pytest.mark.parametrize("ent_wt", [0, 0.1])
def test_large_chains_are_solved_however_they_mix(kind, ent_wt):
    mdp = mixing_mdp(kind)
    solution, matrix = fqi.solve(mdp, ent_wt), transition_matrix(mdp)
    v = ent_wt * logsumexp(solution.q / ent_wt, axis=1) if ent_wt else solution.q.max(axis=1)
    residual = mdp.rewards.ravel() + 0.9 * matrix @ v - solution.q.ravel()
    assert solution.converged
    assert np.abs(residual).max() <= (1 + 0.9) * solution.error_bound
    assert solution.iterations < (40 if kind == "random" else 200)  # value iteration takes 200


def test_a_state_that_is_hardly_ever_left_does_not_upset_gauss_seidel():
    """Solving its self-loop outright would magnify every error a thousand times."""
    rng, size = np.random.default_rng(0), 12_000
    state, action, _ = np.indices((size, 4, 3)).reshape(3, -1)
    successor, prob = rng.integers(size, size=state.size), rng.dirichlet(np.ones(3), (size, 4))
    reward = rng.random((size, 4))
    successor[5 * 12], prob[5, 0], reward[5, 0] = 5, [0.999, 0.0005, 0.0005], 0.83
    mdp = fqi.MDP(state, action, successor, prob.ravel(), reward, discount=0.999)
    solution = fqi.solve(mdp, tol=1e-6)
    assert solution.converged
    assert solution.iterations < 400  # plain sweeps take 260


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_a_signal_ends_a_solve_and_its_threads():
    running = []

    def interrupt(*_):
        if len(started := threads() - idle) >= 2:
            running.extend(started)
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def threads():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    mdp, idle = large_mdp("grid").replace(discount=0.999999), threads()
    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt) as kept_traceback:
            fqi.solve(mdp, 1.0, threads=3)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    # The system lists a joined thread a moment longer.
    fqi.solve(mdp, max_iterations=20, allow_unconverged=True, threads=1)
    assert kept_traceback.traceback
    assert len(running) == 2
    assert not threads() & set(running)


def test_only_a_long_solve_that_a_user_asked_for_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(bounds, "PATIENCE_SECONDS", math.inf)
    fqi.solve(forest())
    monkeypatch.setattr(bounds, "PATIENCE_SECONDS", 0)
    fqi.solve(forest(), progress=False)
    fqi.run(fqi.Settings(env=forest(), iterations=1))
    assert capsys.readouterr() == ("", "")
    solution = fqi.solve(forest())
    out, err = capsys.readouterr()
    assert not out
    assert f"{solution.iterations} iterations, error bound {solution.error_bound:.1e}" in err


@on_every_path
@given(problems(), ent_wts, st.integers(1, 6))
def test_finite_horizon_matches_dense(problem, ent_wt, horizon):
    problem.horizon = horizon
    schedule, q = fqi.solve_horizon(problem.mdp(), ent_wt), problem.R
    assert len(schedule.q) == horizon
    for t in reversed(range(horizon)):
        assert_allclose(schedule.q[t], q, atol=1e-12)
        assert_allclose(schedule.v[t], problem.values(q, ent_wt), atol=1e-12)
        assert_allclose(schedule.policy[t], problem.policy(q, ent_wt), atol=1e-9)
        q = problem.backup(q, ent_wt)


def test_the_forest_is_cut_only_when_no_time_is_left():
    schedule = fqi.solve_horizon(forest().replace(horizon=3))
    assert_allclose(schedule.v, [[2.6973, 5.9373, 9.9373], [0.81, 3.24, 7.24], [0, 1, 4]])
    assert_array_equal(schedule.policy[:, 1], [[1, 0], [1, 0], [0, 1]])


def test_a_horizon_too_long_to_store_is_refused():
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        fqi.solve_horizon(fqi.load_mdp("grid16onehot", horizon=10**6))
