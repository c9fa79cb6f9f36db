import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import problems
from examples import MOVES, assert_same_mdp, russell_norvig


@given(problems())
def test_the_reachable_part_matches_a_dense_solve(problem):
    P, R = problem.P, problem.R
    last = len(R) - 1

    def step(s, a):
        if not problem.allowed[s, a]:
            return []
        moves = [(p, t, R[s, a], False) for t, p in enumerate(P[s, a])]
        return [*moves, (max(0, 1 - P[s, a].sum()), None, R[s, a], True)]

    mdp = fqi.MDP.from_step(step, start=last, actions=range(R.shape[1]), discount=0.9)
    edges = (P * problem.allowed[..., None]).any(axis=1) | np.eye(len(R), dtype=bool)
    reached = np.flatnonzero(np.linalg.matrix_power(edges, len(R))[last])
    assert [int(name) for name in mdp.state_names or range(mdp.num_states)] == list(reached)
    assert_array_equal(mdp.initial, reached == last)
    assert_allclose(fqi.solve(mdp).q, problem.q_star(0)[reached], rtol=0, atol=2e-8)


def test_russell_and_norvig_from_its_rules(tmp_path):
    cells = [cell for cell in np.ndindex(3, 4) if cell != (1, 1)]

    def step(cell, heading):
        if cell[1] == 3 and cell[0] < 2:
            return None, 1 - 2 * cell[0], True
        ahead = "NESW".index(heading)
        tried = [tuple(np.add(cell, MOVES[(ahead + turn) % 4])) for turn in (0, 1, 3)]
        reached = [target if target in cells else cell for target in tried]
        return zip([0.8, 0.1, 0.1], reached, [-0.04] * 3, [False] * 3, strict=True)

    mdp = fqi.MDP.from_step(
        step, start=(2, 0), actions=list("NESW"), features=lambda cell: cell, discount=1, horizon=9
    )
    order = [mdp.state_names.index(str(cell)) for cell in cells]
    assert_allclose(fqi.solve(mdp).v[order], fqi.solve(russell_norvig()).v, atol=1e-7)
    assert_array_equal(mdp.features[order], cells)
    assert (mdp.state_names[0], mdp.action_names, mdp.horizon) == ("(2, 0)", tuple("NESW"), 9)
    mdp.save(tmp_path / "saved.npz")
    assert_same_mdp(fqi.load_mdp(tmp_path / "saved.npz"), mdp)


def test_several_starts_and_a_state_called_minus_one():
    mdp = fqi.MDP.from_step(
        lambda s, a: (s - 1, 1, s == -1), start={1: 0.75, -1: 0.25}, actions=[0], discount=1
    )
    assert mdp.state_names == ("-1", "0", "1")
    assert_array_equal(mdp.initial, [0.25, 0, 0.75])
    assert_allclose(fqi.solve(mdp).v, [1, 2, 3])


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda s, a: (s + 1, 0, False), {"max_states": 50}, "more than 50 states, such as 50"),
        (lambda s, a: (s, 0), {}, r"step\(0, 'go'\): it must return .* not \(0, 0\)"),
        (lambda s, a: (s, 0, False, False, {}), {}, "it must return"),
        (lambda s, a: None, {}, "it must return"),
        (lambda s, a: [(1, s, False, 0.5)], {}, "it must return"),
        (lambda s, a: ([s], 0, False), {}, r"the next state \[0\] is not hashable"),
        (lambda s, a: [(0.7, s, 0, False)], {}, "state 0, action 'go': .* sum to 0.7"),
        (lambda s, a: [(-1, s, 0, 0), (2, s, 0, 0)], {}, "-1.0 is not a probability"),
        (lambda s, a: (s, np.nan, False), {}, "state 0, action 'go': the reward is nan"),
        (lambda s, a: [], {}, "state 0 has no allowed action"),
        (None, {"start": [0, 1]}, r"the start \[0, 1\] is not hashable"),
        (None, {"start": {}}, "at least one start"),
        (None, {"actions": 4}, r"as range\(4\) does"),
    ],
)
def test_a_faulty_step_is_named(step, options, message):
    with pytest.raises(ValueError, match=message):
        fqi.MDP.from_step(step, **{"start": 0, "actions": ["go"]} | options)


def test_an_error_inside_a_generator_stays_its_own():
    def step(s, a):
        yield 1, s, len(s), False

    with pytest.raises(TypeError, match="has no len"):
        fqi.MDP.from_step(step, start=0, actions=[0])


def test_a_state_without_actions_is_told_of_done():
    with pytest.raises(ValueError, match=r"state 1 has no allowed action; .*set done"):
        fqi.MDP.from_step(lambda s, a: [] if s else (1, 0, False), start=0, actions=[0])
