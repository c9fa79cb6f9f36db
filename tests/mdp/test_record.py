import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fqi

from examples import FOREST_P, FOREST_R, forest, from_rows

STATE_FIRST = FOREST_P.transpose(1, 0, 2)
ROWS = STATE_FIRST.reshape(6, 3)
PER_TRANSITION = FOREST_R[:, :, None] + (STATE_FIRST == 0.1) * 9 - (STATE_FIRST == 0.9)


@pytest.mark.parametrize(
    ("P", "R", "layout"),
    [
        (STATE_FIRST, FOREST_R, "state_first"),
        (STATE_FIRST.astype(np.float32), FOREST_R.tolist(), "state_first"),
        (FOREST_P.transpose(1, 2, 0), np.asfortranarray(FOREST_R), "action_last"),
        (sparse.csr_matrix(ROWS), FOREST_R, None),
        (sparse.coo_array(ROWS), FOREST_R, None),
        ([sparse.csc_array(p) for p in FOREST_P], FOREST_R, None),
        (STATE_FIRST, PER_TRANSITION, "state_first"),
        (sparse.csr_array(ROWS), sparse.csr_array(PER_TRANSITION.reshape(6, 3)), None),
    ],
)
def test_every_form_gives_the_same_q(P, R, layout):
    mdp = fqi.MDP.from_arrays(P, R, layout=layout, discount=0.9)
    assert_allclose(fqi.solve(mdp).q, fqi.solve(forest()).q, rtol=1e-7)


def test_rewards_per_state():
    mdp = fqi.MDP.from_arrays(sparse.csr_array(ROWS), [1, 2, 3])
    assert_array_equal(mdp.rewards, [[1, 1], [2, 2], [3, 3]])


def test_a_reward_per_transition_forbids_an_empty_row():
    P, R = STATE_FIRST.copy(), PER_TRANSITION.copy()
    P[1, 0], R[1, 0] = 0, -np.inf
    assert not fqi.MDP.from_arrays(P, R, layout="state_first").allowed[1, 0]


@pytest.mark.parametrize(
    ("P", "R", "layout", "message"),
    [
        (FOREST_P, FOREST_R, None, "needs a layout"),
        (FOREST_P, FOREST_R, "state_first", "does not fit layout"),
        (FOREST_P, FOREST_R, "actionfirst", "did you mean 'action_first'"),
        (FOREST_P, FOREST_R.T, "action_first", r"R must have shape \(3,\) or \(3, 2\)"),
        (sparse.csr_array(ROWS[:5]), FOREST_R, None, r"shape \(S \* A, S\)"),
    ],
)
def test_arrays_are_never_guessed_at(P, R, layout, message):
    with pytest.raises(ValueError, match=message):
        fqi.MDP.from_arrays(P, R, layout=layout)


GOOD = [(0, 0, 0, 1), (0, 1, 1, 1), (1, 0, 1, 1)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([(1, 1, 2, 1)], {}, "state 1, action 1: next state 2 is out of range"),
        ([(1, 1, -2, 1)], {}, "state 1, action 1: next state -2 is out of range"),
        ([(1, 1, 2**32, 1)], {}, "next state 4294967296 is out of range"),
        ([(1, 1, 0.5, 1)], {}, "transition 3: next_state 0.5 is not an index"),
        ([(2, 1, 0, 1)], {}, "transition 3: state 2 is out of range"),
        ([(1, 1, 0, 1.5), (1, 1, 0, -0.5)], {}, "state 1, action 1: -0.5 is not a probability"),
        ([(1, 1, 0, np.nan)], {}, "state 1, action 1: nan is not a probability"),
        ([(1, 1, 0, 0.7)], {}, "state 1, action 1: the probabilities sum to 0.7"),
        ([], {"state_names": ["a", "b"]}, "state 'b', action 1: the probabilities sum to 0,"),
        ([], {"reward": [[0, 0], [-np.inf] * 2]}, "state 1 has no allowed action"),
        ([], {"reward": [[0, np.inf], [0, 0]]}, "state 0, action 1: the reward is inf"),
        ([], {"reward": 0}, r"reward must have shape \(states, actions\)"),
        ([], {"reward": np.broadcast_to(0, (10**9, 2))}, "the limit is 100,000,000"),
        ([], {"discount": 1.1}, "discount must be a number of at least 0 and at most 1"),
        ([], {"horizon": 0}, "horizon must be a whole number"),
        ([], {"features": [[1], [1e300]]}, "state 1: feature 0 is 1e"),
        ([], {"features": [[1, 2]]}, r"features must have shape \(2, D\)"),
        ([], {"grid_shape": (2, 2)}, "does not match the 2 states"),
        ([(1, 1, 0, 1)], {"initial": [1, 1]}, "the initial probabilities sum to 2"),
        ([(1, 1, 0, 1)], {"initial": [2, -1]}, "state 1: -1.0 is not a probability"),
    ],
)
def test_a_fault_is_named_with_its_place(rows, options, message):
    with pytest.raises(ValueError, match=message):
        from_rows(GOOD + rows, **({"reward": np.zeros((2, 2))} | options))


def test_rounded_probabilities_are_renormalised():
    rough = from_rows([(0, 0, 0, 0.333)] * 2 + [(0, 0, -1, 0.333)], [[1]], discount=0.9)
    close = from_rows([(0, 0, 0, 0.3333333)] * 2 + [(0, 0, -1, 0.3333333)], [[1]], discount=0.9)
    for mdp in (rough, close):
        assert fqi.solve(mdp, tol=1e-12).v == pytest.approx(2.5, abs=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_rounding_is_rescaled_in_arrays(dtype):
    def load(row):
        P = np.tile(np.array(row, dtype), (len(row), 1, 1))
        return fqi.MDP.from_arrays(P, np.ones(len(row)), layout="state_first", discount=0.5)

    weights = np.random.default_rng(0).random(300, dtype=np.float32)
    for row in ([0.333] * 3, weights / weights.sum(), weights / weights.cumsum()[-1]):
        assert_allclose(fqi.solve(load(row), tol=1e-12).v, 2, rtol=1e-11)
    with pytest.raises(ValueError, match=r"state 0, action 0: the probabilities sum to 0\.991"):
        load([0.985, 0.006])


def test_a_list_of_rewards_may_have_a_vector_for_each_action():
    mdp = fqi.MDP.from_arrays(list(FOREST_P), list(FOREST_R.T), layout="action_first")
    assert_array_equal(mdp.rewards, FOREST_R)
    P, R = [np.eye(2), np.eye(2)[::-1]], [[0, 1], [5, 0]]
    for matrices in (P, list(map(sparse.csr_array, P))):
        with pytest.raises(ValueError, match=r"row per state or per action; .* np.transpose\(R\)"):
            fqi.MDP.from_arrays(matrices, R, layout="action_first")
    mdp = fqi.MDP.from_arrays(P, np.transpose(R), layout="action_first", discount=0.5)
    assert_allclose(fqi.solve(mdp).v, [20 / 3, 10 / 3])


def test_defaults():
    mdp = from_rows([*GOOD, (1, 1, 0, 1)], np.zeros((2, 2)))
    assert (mdp.discount, mdp.horizon, mdp.features) == (0.95, 100, None)
    assert_array_equal(mdp.initial, [0.5, 0.5])


def test_an_mdp_is_immutable_and_owns_its_arrays():
    reward, prob = np.ones((1, 1)), np.ones(1)
    mdp = fqi.MDP([0], [0], [0], prob, reward, discount=0.5)
    reward[:], prob[:] = 7, 7
    for each in (mdp, pickle.loads(pickle.dumps(mdp))):
        assert fqi.solve(each).v == pytest.approx(2)
        with pytest.raises(ValueError, match="read-only"):
            each.rewards[0] = 0
        with pytest.raises(AttributeError, match="immutable"):
            each.discount = 0.1
    assert fqi.solve(mdp.replace(discount=0.75)).v == pytest.approx(4)
    assert mdp.discount == 0.5


def test_a_long_chain_stays_sparse():
    size = 200_000
    s = np.arange(size)
    chain = sparse.csr_array((np.ones(size), (s, np.minimum(s + 1, size - 1))))
    tracemalloc.start()
    mdp = fqi.MDP.from_arrays(chain, s == size - 1, discount=0.5)
    v, reachable = fqi.solve(mdp).v, mdp.reachable
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(v[-3:], [0.5, 1, 2], atol=1e-8)
    assert reachable.all()
    assert peak < 300 * size


def test_the_same_successor_twice_adds_up():
    twice = sparse.coo_array(([0.25, 0.25, 0.5, 1], ([0, 0, 0, 1], [1, 1, 0, 1])))
    assert_allclose(fqi.solve(fqi.MDP.from_arrays(twice, [0, 1], discount=0.5)).v, [2 / 3, 2])


@pytest.mark.parametrize("form", ["fortran", "strided", "sparse"])
def test_awkward_arrays_are_accepted_and_never_modified(form):
    rough = STATE_FIRST * (1 + 1e-9)  # so that the rows have to be renormalised
    P = {
        "fortran": np.asfortranarray(rough),
        "strided": np.repeat(rough, 2, axis=2)[:, :, ::2],
        "sparse": sparse.coo_array(rough.reshape(6, 3)),
    }[form]
    R = FOREST_R[::-1].copy()[::-1]
    R.flags.writeable = (P.data if form == "sparse" else P).flags.writeable = False
    mdp = fqi.MDP.from_arrays(P, R, layout="state_first", discount=0.9)
    assert_allclose(fqi.solve(mdp).v, [26.244, 29.484, 33.484], rtol=0, atol=1e-8)


def test_a_huge_sparse_shape_is_refused_at_once():
    empty = sparse.coo_array((10**10, 10**10))
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        fqi.MDP.from_arrays(empty, empty)


def test_a_layout_that_contradicts_a_sparse_form_is_refused():
    stacked = sparse.vstack([sparse.csr_array(matrix) for matrix in FOREST_P])
    with pytest.raises(ValueError, match="not layout 'action_first'; pass a list"):
        fqi.MDP.from_arrays(stacked, FOREST_R, layout="action_first")
    with pytest.raises(ValueError, match="one per action, not layout 'state_first'"):
        fqi.MDP.from_arrays([sparse.eye_array(2)] * 2, np.zeros(2), layout="state_first")


def test_object_arrays_and_rewards_by_row():
    boxed = np.empty(2, dtype=object)
    boxed[:] = [sparse.csr_array(matrix) for matrix in FOREST_P]
    by_row = sparse.csr_array(FOREST_P.transpose(1, 0, 2).reshape(6, 3))
    flat = FOREST_R.ravel()
    for P, R in [(boxed, FOREST_R), (by_row, flat), (by_row, np.tile(flat[:, None], 3))]:
        v = fqi.solve(fqi.MDP.from_arrays(P, R, discount=0.9)).v
        assert v == pytest.approx([26.244, 29.484, 33.484])


def broken(form, **arrays):
    matrix = sparse.eye_array(2, format=form)
    vars(matrix).update({name: np.array(values) for name, values in arrays.items()})
    return matrix


def overfull_lil():
    matrix = sparse.eye_array(2, format="lil")
    matrix.data[0] = [1.0] * 10**5
    return matrix


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.csr_array(([1.0, 1], [0, 1], [0, 10**8, 2]), shape=(2, 2)),
        lambda: broken("csr", indptr=[0, 10**8, 0]),
        lambda: broken("csc", indices=[0, -(10**8)]),
        lambda: broken("bsr", indptr=[0, 10**8, 2]),
        lambda: broken("coo", data=[1.0]),
        lambda: broken("dia", offsets=[0, 1]),
        overfull_lil,
    ],
)
def test_a_malformed_sparse_matrix_is_refused_before_scipy_reads_it(make):
    good = sparse.eye_array(2)
    for P, R in [(make(), [0, 0]), ([good, make()], [0, 0]), (good, make())]:
        with pytest.raises(ValueError, match="is a malformed sparse matrix"):
            fqi.MDP.from_arrays(P, R)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.longdouble])
def test_sparse_rewards_of_any_real_type_are_summed_in_float64(dtype):
    R = sparse.coo_array((np.array([100, 100], dtype), ([0, 0], [0, 0])), shape=(1, 1))
    assert fqi.MDP.from_arrays(sparse.eye_array(1, dtype=dtype), R).rewards == 200
