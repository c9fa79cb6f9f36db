from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fqi
from fqi.envs.datasets import read_dataset

from examples import from_rows

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ROWS = [(0, 0, 0, 0.5), (0, 0, 1, 0.5), (0, 1, 1, 1), (1, 0, 0, 0.5), (1, 0, -1, 0.5)]
REWARD = [[1, 2], [3, -np.inf]]
NAMED = from_rows(ROWS, REWARD, state_names=["NA", "café"], action_names=["wait", "go"])
OBSERVED = [[0, 0, 1], [0, 1, 0], [0.5, -2, 1250], [1, 1, -1]]  # s, a, r, s'


def read(text, mdp=NAMED, encoding="utf-8"):
    Path("data.csv").write_bytes(text.encode(encoding))
    return read_dataset("data.csv", mdp)


def fields(samples):
    return [samples.state, samples.action, samples.reward, samples.next_state]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "state,action,reward,next_state\nNA,wait,.5,café\nNA,go,-2,café\ncafé,wait,1250,-1\n",
        "s,a,r,s',done\n0,0,0.5,1,0\n0,1,-2,1,0\n1,0,1250,0,1\n",
        "Log\r\n\r\nT;Obs;Act;Next obs;Rew;Terminal\r\n0;NA;0;1.0;0,5;\r\n;;;;;\r\n"
        "1;0;go;café;-2;False\r\n2;1;0;;1.250,0;TRUE",
        "s,a,r,next,done,terminated\n0,0,1/2,1,1,0\n0,1,-2,1,0,0\n1,0,1250,0,1,1\n",
    ],
)
def test_a_table_by_name_or_by_index(text, encoding):
    samples = read(text, encoding=encoding)
    assert_array_equal(fields(samples), OBSERVED)
    assert [field.dtype for field in fields(samples)] == [np.int64, np.int64, float, np.int64]


@pytest.mark.parametrize(
    "arrays",
    [
        dict(zip(["state", "action", "reward", "next_state"], OBSERVED, strict=True)),
        {
            "observations": [[0.0], [0.0], [1.0]],
            "actions": [b"wait", b"go", b"wait"],
            "rewards": np.float32([0.5, -2, 1250]),
            "next_observations": ["café", "café", "NA"],
            "terminals": [False, False, True],
            "infos": np.array([{}, {}, {}]),  # pickled, and so never read
        },
    ],
)
def test_arrays(arrays):
    np.savez("data.npz", **arrays)
    assert_array_equal(fields(read_dataset("data.npz", NAMED)), OBSERVED)


def test_rewards_default_to_the_expected_ones():
    assert_array_equal(read("s,a,next\n1,0,0\n0,1,1\n").reward, [3, 2])


def test_names_that_are_integers_are_never_taken_for_indices():
    mdp = from_rows(ROWS, REWARD, state_names=["1", "-1"])
    assert_array_equal(fields(read("s,a,next\n1.0,1,-1\n", mdp)), [[0], [1], [2], [1]])
    with pytest.raises(ValueError, match=r"unknown state '0'; the MDP's states are '1', '-1'$"):
        read("s,a,next\n0,0,1\n", mdp)


def test_a_long_log_keeps_its_order():
    mdp, rng = fqi.load_mdp("cliffwalk"), np.random.default_rng(0)
    s, a, r = rng.integers(25, size=3000), rng.integers(2, size=3000), rng.normal(size=3000)
    columns = [s, a, r, a * (s + 1)]
    np.savetxt("log.csv", np.transpose(columns), delimiter=",", header="s,a,r,s_next")
    assert_array_equal(fields(read_dataset("log.csv", mdp)), columns)


@pytest.mark.parametrize(
    "text",
    [
        "obs,act,rew,terminated,truncated,done,obs_next\n0,0,.5,False,True,True,1\n"
        "0,1,-2,False,False,False,1\n1,0,1250,True,False,True,0\n",
        "obs_t,action_t,reward_t,obs_tp1,done,TimeLimit.truncated\n0,0,.5,1,1,1\n0,1,-2,1,0,0\n"
        "1,0,1250,0,1,0\n",
        "state,action,reward,nextState,absorbing,last\n0,0,.5,1,0,1\n0,1,-2,1,0,0\n1,0,1250,0,1,1",
    ],
)
def test_a_time_limit_is_no_end(text):
    assert_array_equal(fields(read(text)), OBSERVED)


def test_columns_can_be_named_in_any_kind_of_file():
    table = pd.DataFrame(dict(zip(["s", "a", "pay", "after"], OBSERVED, strict=True)))
    table.to_csv("data.csv")
    table.to_parquet("data.parquet")
    np.savez("data.npz", **table)
    for name in ("data.csv", "data.parquet", "data.npz"):
        samples = read_dataset(f"{name}(next_state='after', reward='pay')", NAMED)
        assert_array_equal(fields(samples), OBSERVED)


def test_a_flag_is_ignored_where_the_mdp_cannot_end():
    assert len(read("s,a,next,explored\n0,0,0,1\n1,0,0,0\n")) == 2


def test_a_log_may_end_where_the_mdp_enters_a_final_state():
    Path("mdp.csv").write_text("s,a,next,p,r\na,go,goal,1,5\n")
    assert_array_equal(read("s,a,next,done\na,go,goal,1\n", fqi.load_mdp("mdp.csv")).next_state, -1)


def test_impossible_samples_from_python_are_refused_too():
    samples = fqi.Samples([0, 0], [1, 1], [0, 0], [1, 7])
    with pytest.raises(ValueError, match="sample 1: in the MDP, state 0, action 1 never leads to"):
        fqi.run(fqi.Settings(env="cliffwalk", data=samples, iterations=1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("0,0,1\n", "no header was found"),
        ("s,a,next\n\n", "there are no transitions"),
        (
            "s,a,next\n0,0,0\n1,0,1\n0,1,0\n",
            "line 3: .* never leads to state 'café', and 2 of the 3",
        ),
        ("s,a,next,done\n0,0,0,1\n", "line 2: .* never ends the episode"),
        ("s,a,next,rewrd\n0,0,0,1\n", "line 1: 'rewrd' may be the reward"),
        ("s,a,next,over\n1,0,0,1\n1,0,0,0\n", "the column 'over' holds true and false"),
        ("s,a,r\n0,0,1\n", "line 1: there is no column for next_state"),
        ("s,a,next\n0,0,1\n\ncafe,0,1\n", "line 4: unknown state 'cafe'; .*'NA', 'café' or 0 to 1"),
        ("s,a,next\n-1,0,1\n", "line 2: unknown state '-1'"),
        ("s,a,next\n0,2,1\n", "line 2: unknown action '2'"),
        ("s,a,next\n0,0,99999999999999999999\n", "line 2: unknown next_state"),
        ("s,a,next\n0,0,0.5\n", "line 2: unknown next_state '0.5'"),
        ("s,a,next\n0,0,\n", "line 2: the next_state is empty"),
        ("s,a,next\n1,1,0\n", "line 2: state 'café', action 'go' is forbidden"),
        ("s,a,next,r\n0,0,0,-inf\n", "line 2: the reward is -inf"),
        ("s,a,next,done\n0,0,0,2\n", "line 2: done must be true or false"),
    ],
)
def test_a_broken_table_names_the_line_and_the_cause(text, message):
    with pytest.raises(ValueError, match=f"^data.csv: {message}"):
        read(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": [0]}, "action has 1 entries, and state 2"),
        ({"state": np.eye(2)}, r"state must have an entry per transition, not shape \(2, 2\)"),
        ({"state": [0, 2]}, "transition 1: unknown state '2'"),
        ({"state": [0j, 1j]}, "state must hold numbers or names"),
        ({"state": np.array([0, None])}, "cannot read the array state"),
        ({"reward": [0, np.nan]}, "transition 1: the reward 'nan' is not a number"),
        ({"state": [], "action": [], "next_state": []}, "there are no transitions"),
    ],
)
def test_broken_arrays(change, message):
    np.savez("data.npz", **{"state": [0, 0], "action": [0, 0], "next_state": [0, 1]} | change)
    with pytest.raises(ValueError, match=f"^data.npz: {message}"):
        read_dataset("data.npz", NAMED)


@pytest.mark.parametrize(
    ("name", "message"), [("none.csv", "No such file"), ("data.pkl", "a data set must be .csv")]
)
def test_other_files(name, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        read_dataset(name, NAMED)


@pytest.mark.parametrize("done", ["terminated", "terminated or truncated", None])
def test_a_log_from_gymnasium_ends_where_the_lake_does(done):
    env, log = gymnasium.make("FrozenLake-v1", max_episode_steps=4), []
    state, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=300):
        next_state, _, terminated, truncated, _ = env.step(action)
        log.append((state, action, next_state, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else next_state
    log = pd.DataFrame(log, columns=["s", "a", "next", "terminated", "truncated"])
    assert (log.terminated & log.truncated).any()
    saved = log.assign(done=log.eval(done)) if done else log
    samples = read(saved.drop(columns="terminated").to_csv(), fqi.load_mdp("gym:FrozenLake-v1"))
    assert_array_equal(samples.next_state, np.where(log.terminated, -1, log.next))


def test_done_is_an_end_at_a_time_limit_if_it_is_false_at_another():
    samples = read("s,a,next,done,truncated\n1,0,0,1,1\n1,0,0,0,1\n")
    assert_array_equal(samples.next_state, [-1, 0])


def test_an_array_that_could_mark_the_ends_is_not_dropped():
    log = {"s": [1, 1], "a": [0, 0], "next": [0, 0], "info": np.array([{}, {}]), "seed": 3}
    np.savez("log.npz", **log, pixels=np.ones((2, 4)), score=[0.5, 1])
    assert_array_equal(read_dataset("log.npz", NAMED).next_state, [0, 0])
    np.savez("log.npz", **log, finished=[False, True])
    with pytest.raises(ValueError, match="'finished' holds true and false"):
        read_dataset("log.npz", NAMED)
