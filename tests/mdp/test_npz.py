import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import fqi

from dense import problems
from examples import FOREST_P, FOREST_R, SAMPLES, assert_same_mdp, forest, one_state


@given(problem=problems())
def test_saving_and_loading_changes_nothing(problem, tmp_path):
    num_states, num_actions = problem.R.shape
    mdp = problem.mdp(
        features=np.random.default_rng(0).random((num_states, 2)),
        state_names=[f"=ä{s}" for s in range(num_states)],
        action_names=list("abcdef"[:num_actions]),
        grid_shape=(1, num_states),
    )
    mdp.save(tmp_path / "saved.npz")
    loaded = fqi.load_mdp(tmp_path / "saved.npz")
    assert_same_mdp(loaded, mdp)
    assert_array_equal(fqi.solve(loaded, 0.1).q, fqi.solve(mdp, 0.1).q)


def test_defaults_are_not_saved_as_the_mdps_own(tmp_path):
    one_state([1]).save(tmp_path / "plain.npz")
    with np.load(tmp_path / "plain.npz") as arrays:
        assert not {"discount", "horizon", "features"} & set(arrays)


def test_format_1_opens():
    mdp = fqi.load_mdp(SAMPLES / "mdp_v1.npz")
    assert (mdp.state_names, mdp.action_names) == (("here", "there"), ("wait", "go"))
    assert (mdp.discount, mdp.horizon, mdp.grid_shape) == (0.5, 7, (1, 2))
    assert_array_equal(mdp.features, [[1], [2]])
    assert_array_equal(mdp.initial, [1, 0])
    assert_allclose(fqi.solve(mdp).q, [[1, 2], [4, -np.inf]], atol=1e-8)


@pytest.fixture
def arrays(tmp_path):
    forest().save(tmp_path / "forest.npz")
    with np.load(tmp_path / "forest.npz") as file:
        return dict(file)


def test_a_file_as_other_tools_write_it(arrays, tmp_path):
    """Floats for indices, big-endian numbers, scalars as 1 x 1 arrays and a capital suffix."""
    rewritten = {k: np.asarray(v, ">f8") if v.ndim else [[float(v)]] for k, v in arrays.items()}
    with (tmp_path / "My Forest (1).NPZ").open("wb") as file:
        np.savez(file, **rewritten)
    mdp = fqi.load_mdp(str(tmp_path / "My Forest (1).NPZ"))
    assert_array_equal(fqi.solve(mdp).q, fqi.solve(forest()).q)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3; upgrade"),
        ({"prob": None}, "lacks the arrays prob"),
        ({"state": np.array([{}], dtype=object)}, "cannot read the array state"),
        ({"discount": [0.5, 0.9]}, "discount must be a number"),
        ({"prob": np.ones(9)}, "state 0, action 0: the probabilities sum to 2"),
    ],
)
def test_a_broken_file_is_named(arrays, tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in (arrays | change).items() if v is not None})
    with pytest.raises(ValueError, match=f"bad.npz: .*{message}"):
        fqi.load_mdp(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feature": np.ones((3, 1))}, "'feature' is not read; did you mean 'features'"),
        ({"initial": [0.985, 0.006, 0]}, "the initial probabilities sum to 0.991"),
        ({"prob": [0.1, 0.891, 1, 0.1, 0.9, 1, 0.1, 0.9, 1]}, "action 0: .* sum to 0.991"),
    ],
)
def test_what_version_2_refuses_still_opens_as_version_1(arrays, tmp_path, change, message):
    np.savez(tmp_path / "old.npz", **arrays | change)
    with pytest.warns(UserWarning, match=message):
        assert fqi.load_mdp(tmp_path / "old.npz").num_states == 3
    np.savez(tmp_path / "new.npz", **arrays | change | {"format_version": 2})
    with pytest.raises(ValueError, match=message):
        fqi.load_mdp(tmp_path / "new.npz")


def test_damage_anywhere_gives_a_clear_error_or_the_same_mdp(tmp_path, recwarn):
    path = tmp_path / "damaged.npz"
    forest().save(path)
    whole, expected, errors = path.read_bytes(), fqi.solve(forest()).q, []
    for i in range(0, len(whole), 3):
        for content in (whole[:i], whole[:i] + bytes([whole[i] ^ 0xFF]) + whole[i + 1 :]):
            path.write_bytes(content)
            try:
                assert_array_equal(fqi.solve(fqi.load_mdp(path, discount=0.9)).q, expected)
            except ValueError as error:
                errors.append(str(error))
    assert errors
    assert all(error.startswith(str(path)) for error in errors)


def test_a_file_that_unpacks_past_the_limit_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("reward.npy", b"")
        archive.infolist()[0].file_size = 2**40
    with pytest.raises(ValueError, match="the limit is"):
        fqi.load_mdp(tmp_path / "bomb.npz")


def test_a_header_that_claims_a_huge_array_is_refused(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    with (
        zipfile.ZipFile(tmp_path / "lie.npz", "w") as archive,
        archive.open("reward.npy", "w") as f,
    ):
        np.lib.format.write_array_header_1_0(f, header)
    with pytest.raises(ValueError, match="cannot read the array reward"):
        fqi.load_mdp(tmp_path / "lie.npz")


def test_a_huge_state_number_is_out_of_range(arrays, tmp_path):
    np.savez(tmp_path / "huge.npz", **arrays | {"state": np.full(9, 10**12)})
    with pytest.raises(ValueError, match="state 1000000000000 is out of range"):
        fqi.load_mdp(tmp_path / "huge.npz")


def test_loading_takes_a_few_numbers_per_transition(tmp_path):
    rng = np.random.default_rng(0)
    state, action, _ = np.indices((20_000, 5, 5)).reshape(3, -1)
    listed = {"state": state, "action": action, "next_state": rng.permutation(state)}
    np.savez(
        tmp_path / "big.npz", prob=np.full(state.size, 0.2), reward=np.ones((20_000, 5)), **listed
    )
    forest()  # so that importing SciPy does not count
    tracemalloc.start()
    fqi.load_mdp(tmp_path / "big.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * state.size


def test_bridge_starts_in_state_0_and_ends_at_minus_1(tmp_path):
    rewards = np.float32([[0, 1], [0, 0], [8, 2]])
    np.savez(tmp_path / "bridge.npz", transitions=[[1, -1], [2, 0], [-1, -1]], rewards=rewards)
    mdp = fqi.load_mdp(tmp_path / "bridge.npz", discount=0.5, horizon=3)
    solution = fqi.solve(mdp)
    assert_allclose(solution.q, [[2, 1], [4, 1], [8, 2]], atol=1e-8)
    assert fqi.expected_return(mdp, solution.policy) == pytest.approx(8)


@pytest.mark.parametrize("name", ["game_3_fs30.npz", "game_3_fs30/consolidated.npz"])
def test_bridge_is_undiscounted_over_the_horizon_in_its_name(name, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    np.savez(path, transitions=[[1, -1], [-1, -1]], rewards=[[0, 1], [8, 2]], screens=np.zeros(4))
    mdp = fqi.load_mdp(path)
    assert (mdp.discount, mdp.horizon, mdp.state_names) == (1, 3, None)
    assert_allclose(fqi.solve(mdp).v, [8, 8])


@pytest.mark.parametrize("seed", range(8))
def test_bridges_optimum_is_that_of_its_best_sequence_of_actions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    successor, reward = rng.integers(-1, 6, (6, 2)), rng.integers(-1, 3, (6, 2))
    np.savez(tmp_path / "game.npz", transitions=successor, rewards=reward)

    def best(s, steps):
        if s < 0 or not steps:
            return 0
        return max(reward[s, a] + best(successor[s, a], steps - 1) for a in range(2))

    mdp = fqi.load_mdp(tmp_path / "game.npz", horizon=4)
    assert fqi.solve(mdp).v[0] == pytest.approx(best(0, 4))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"transitions": [[0, 5]], "rewards": [[0, 0]]}, "action 1: next state 5 is out of range"),
        ({"transitions": FOREST_P, "rewards": FOREST_R}, "as in BRIDGE, not"),
        ({"transitions": [[0]], "rewards": [[0]]}, "give it with --horizon"),
        ({"transitions": [[0]]}, "lacks the arrays rewards"),
        ({"P": FOREST_P, "R": FOREST_R}, "use fqi.MDP.from_arrays"),
    ],
)
def test_other_arrays_are_never_guessed_at(arrays, message, tmp_path):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        fqi.load_mdp(tmp_path / "other.npz")
