"""Whatever arrays it is given, a public function answers or refuses: it never crashes.

`make test-sanitizers` runs this too, so that a stray read or write cannot pass unnoticed.
"""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import fqi
from fqi.gym import MDPEnv

from agents import Counting, Random, built, collect
from dense import random_problem
from examples import assert_same_mdp
from spoiling import Fickle, one_spoiled, refusal_or_success, spoiled, spoiled_sparse

S, A = 6, 2
STATE, ACTION = np.indices((S, A)).reshape(2, -1)
REWARD = np.array([[0, 1], [2, -np.inf], [-1, 0], [0, 0], [3, 1], [1, 1]])
LISTED = {
    "state": STATE,
    "action": ACTION,
    "next_state": [1, 2, 2, 0, 3, 0, 4, 1, 5, -1, 0, 5],
    "prob": np.ones(S * A),
    "reward": REWARD,
}
OPTIONS = {"initial": np.full(S, 1 / S), "features": np.arange(S * 3.0).reshape(S, 3) / 9}
LABELS = {"state_names": list("abcdef"), "action_names": ["x", "y"], "grid_shape": (2, 3)}
P = np.eye(S)[LISTED["next_state"]]
OBSERVED = {"state": [0, 2, 4], "action": [1, 0, 1], "reward": [1, -1, 1], "next_state": [2, 3, -1]}
COPIES = [
    copy.copy,
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x, 4)),
    lambda x: pickle.loads(pickle.dumps(x, 5)),
]


def small_mdp():
    return fqi.MDP(**LISTED, **OPTIONS, **LABELS, horizon=5)


def uniform(mdp):
    return mdp.allowed / mdp.allowed.sum(axis=1, keepdims=True)


def run(mdp, **settings):
    few = {"iterations": 2, "min_project_steps": 1, "max_project_steps": 3, "num_samples": 9}
    return fqi.run(fqi.Settings(env=mdp, **{"arch": "3", **few, **settings}))


def play(mdp):
    env = MDPEnv(mdp, render_mode="rgb_array" if mdp.grid_shape else None)
    env.reset(seed=0)
    while not any(env.step(0)[2:4]):
        env.render()


def exercise(mdp):
    """Put an MDP that was accepted through every kernel."""
    for use in (
        lambda: fqi.solve(mdp, max_iterations=40, allow_unconverged=True),
        lambda: fqi.solve(mdp, ent_wt=0.1, max_iterations=40, allow_unconverged=True),
        lambda: fqi.evaluate_policy(mdp, uniform(mdp), max_iterations=40, allow_unconverged=True),
        lambda: fqi.solve_horizon(mdp),
        lambda: fqi.solve_adversary(mdp, mdp.rewards),
        lambda: run(mdp, data="replay", iterations=1),
        lambda: play(mdp),
    ):
        with refusal_or_success():
            use()


@given(st.data())
def test_the_constructor(data):
    with refusal_or_success():
        exercise(fqi.MDP(**one_spoiled(data, **LISTED, **OPTIONS, **LABELS), horizon=5))


@given(st.data())
def test_dense_matrices(data):
    R = data.draw(st.sampled_from([REWARD, REWARD[:, 0], P.reshape(S, A, S)]))
    arrays = one_spoiled(data, P=P.reshape(S, A, S), R=R)
    with refusal_or_success():
        exercise(fqi.MDP.from_arrays(**arrays, layout="state_first", horizon=5))


@pytest.mark.parametrize("form", ["P", "R", "dense R", "P per action", "mixed P"])
@given(st.data())
def test_sparse_matrices(form, data):
    arrays = {
        "P": lambda: (spoiled_sparse(data, P), REWARD),
        "R": lambda: (csr_array(P), spoiled_sparse(data, P)),
        "dense R": lambda: (csr_array(P), spoiled(data, REWARD.ravel())),
        "P per action": lambda: ([csr_array(P[::2]), spoiled_sparse(data, P[1::2])], REWARD),
        "mixed P": lambda: ([spoiled(data, P[::2]), csr_array(P[1::2])], REWARD),
    }[form]()
    with refusal_or_success():
        exercise(fqi.MDP.from_arrays(*arrays, horizon=5))


@given(st.data())
def test_a_step_function(data):
    arrays = one_spoiled(data, outcomes=[[1, 1, 2, 0]], features=[1.0, 2.0])
    with refusal_or_success():
        mdp = fqi.MDP.from_step(
            lambda s, a: [(1, 0, 0, False)] if s or a else arrays["outcomes"],
            start=0,
            actions=range(2),
            features=lambda s: [0, 1] if s else arrays["features"],
            horizon=5,
        )
        exercise(mdp)


TABLE_FUNCTIONS = {
    "backup": lambda mdp, x, ent_wt: fqi.backup(mdp, x, ent_wt, steps=3),
    "soft_policy": fqi.soft_policy,
    "error": fqi.solve_adversary,
    "q_init": lambda mdp, x, ent_wt: fqi.solve_adversary(mdp, mdp.rewards, ent_wt, x),
    "visitation": lambda mdp, x, _: fqi.visitation(mdp, x),
    "expected_return": lambda mdp, x, _: fqi.expected_return(mdp, x),
    "evaluate_policy": lambda mdp, x, _: fqi.evaluate_policy(
        mdp, x, max_iterations=40, allow_unconverged=True
    ),
    "replace": lambda mdp, x, _: run(mdp.replace(features=x), iterations=1),
    "features": lambda mdp, x, _: fqi.load_mdp(mdp, features=lambda _: x),
    "logger": lambda _, x, __: fqi.Logger().record_tabular_stats("x", x),
}


@pytest.mark.parametrize("name", TABLE_FUNCTIONS)
@given(data=st.data(), ent_wt=st.sampled_from([0, 5e-324, 0.1, 1e308]), size=st.integers(1, 20))
def test_functions_of_a_table(name, data, ent_wt, size):
    mdp = random_problem(size, size, 1 + size % 3, diagonals=size % 4).mdp()
    table = spoiled(data, uniform(mdp))
    with refusal_or_success():
        TABLE_FUNCTIONS[name](mdp, table, ent_wt)


@given(st.data(), st.sampled_from(["bellman", "double"]), st.sampled_from(["tabular", "3"]))
def test_samples(data, operator, arch):
    with refusal_or_success():
        samples = fqi.Samples(**one_spoiled(data, **OBSERVED, count=[1, 2, 3]))
        run(small_mdp(), data=lambda ctx: samples + samples[:1], operator=operator, arch=arch)


@given(st.data())
def test_an_index_of_samples(data):
    rows = spoiled(data, data.draw(st.sampled_from([[0, 2], [True, False, True]])))
    try:
        picked = fqi.Samples(**OBSERVED)[rows]
    except (IndexError, TypeError, ValueError, RuntimeError):  # as for any array
        return
    with refusal_or_success():
        run(small_mdp(), data=picked)


def relative(scheme):
    scheme.relative = True
    return scheme


PLUGINS = {
    "weights": lambda bad: {"wscheme": lambda ctx: bad(uniform(ctx.mdp))},
    "weights of rows": lambda bad: {"wscheme": relative(lambda ctx: bad(ctx.batch.weight))},
    "values": lambda bad: {"operator": lambda ctx, q: bad(q[:, 0])},
    "bonus": lambda bad: {"operator": lambda ctx, q: (q[:, 0], bad(q))},
    "data": lambda bad: {"data": lambda ctx: bad(STATE)},
    "stop": lambda bad: {"stop": lambda ctx: bad([True])},
    "column": lambda bad: {"diagnostic": lambda ctx: {"x": bad([1.0])}},
    "ctx.sample": lambda bad: {"data": lambda ctx: ctx.sample(bad(uniform(ctx.mdp)), 9)},
    "ctx.policy": lambda bad: {"wscheme": lambda ctx: ctx.policy(bad(ctx.q))},
    "ctx.visitation": lambda bad: {"wscheme": lambda ctx: ctx.visitation(bad(ctx.q))},
    "ctx.value": lambda bad: {"operator": lambda ctx, q: ctx.value(bad(q))},
    "ctx.expect": lambda bad: {"wscheme": lambda ctx: ctx.expect(bad(np.ones(S)))},
}


@pytest.mark.parametrize("name", PLUGINS)
@given(data=st.data(), source=st.sampled_from(["exact", "replay"]))
def test_plugins(name, data, source):
    plugin = PLUGINS[name](lambda good: spoiled(data, good))
    with refusal_or_success():
        run(small_mdp(), **{"data": source, "iterations": 1} | plugin)


@given(st.data())
def test_an_action(data):
    env = MDPEnv(small_mdp())
    env.reset(seed=0)
    with refusal_or_success():
        assert 0 <= env.step(spoiled(data, 1))[4]["state"] < S


@pytest.fixture(scope="module")
def context_and_steps():
    settings = {"env": lambda: Counting(4), "steps": 12}
    with built(Random, **settings) as (_, ctx):
        yield ctx, collect(**settings).steps


@given(data=st.data(), alpha=st.sampled_from([0, 0.5, 1]), newest=st.sampled_from([None, 3]))
def test_priorities(context_and_steps, data, alpha, newest):
    ctx, steps = context_and_steps
    replay = fqi.deep.Replay(ctx, 9, priority_alpha=alpha)
    for step in steps:
        replay.add(step)
    arrays = one_spoiled(data, slots=replay.sample(4).slot, priorities=np.ones(4))
    with refusal_or_success(FloatingPointError):  # which the runner reports as divergence
        replay.prioritize(**arrays)
    with np.errstate(all="ignore"):
        assert replay.sample(8, newest=newest).slot.min() >= 0


def assert_read_only(*arrays):
    for array in arrays:
        with pytest.raises(ValueError, match="read-only"):
            array.fill(0)


@pytest.mark.parametrize("copied", [lambda x: x, *COPIES])
def test_an_mdp_cannot_be_changed_through_its_arrays(copied):
    arrays = {name: np.array(values) for name, values in (LISTED | OPTIONS).items()}
    original = fqi.MDP(**arrays, **LABELS, horizon=5)
    assert original.reachable.all()
    mdp = copied(original)
    assert_read_only(mdp.rewards, mdp.allowed, mdp.initial, mdp.features, mdp.reachable)
    for array in arrays.values():
        array.fill(-7)
    assert_same_mdp(mdp, small_mdp())
    assert_array_equal(mdp.reachable, [True] * S, strict=True)
    assert_array_equal(run(mdp, data="replay").q, run(small_mdp(), data="replay").q)


@pytest.mark.parametrize("copied", [lambda x: x, lambda x: x[:], lambda x: x[:1] + x[1:], *COPIES])
def test_samples_cannot_be_changed_through_their_arrays(copied):
    arrays = {name: np.array(values) for name, values in OBSERVED.items()}
    samples = copied(fqi.Samples(**arrays))
    assert_read_only(*(getattr(samples, name) for name in [*OBSERVED, "count"]))
    for array in arrays.values():
        array.fill(-7)
    assert {name: getattr(samples, name).tolist() for name in OBSERVED} == OBSERVED
    assert samples.count.tolist() == [1, 1, 1]


def test_tensors_serve_as_arrays():
    tensors = {name: torch.tensor(x, dtype=torch.bfloat16) for name, x in LISTED.items()}
    mdp = fqi.MDP(**{name: tensor.requires_grad_() for name, tensor in tensors.items()})
    assert_same_mdp(mdp, fqi.MDP(**LISTED))


def test_the_policy_that_was_checked_is_the_one_that_is_sampled():
    def sampled(wrap):
        return run(small_mdp(), data=lambda ctx: ctx.sample(wrap(uniform(ctx.mdp)), 9)).q

    assert_array_equal(sampled(Fickle), sampled(np.array))


def test_a_reward_that_torch_cannot_read_is_refused():
    unreadable = torch.ones((), device="meta")
    with pytest.raises(ValueError, match=r"step\(0, 0\): it must return"):
        fqi.MDP.from_step(lambda s, a: (0, unreadable, False), start=0, actions=[0])
