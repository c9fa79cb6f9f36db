import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal

import fqi
from fqi.analysis.solutions import draw_solution
from fqi.cli import main
from fqi.envs.grids import find_directions

from examples import forest, from_rows, one_state

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def solve(capsys):
    """Run the command on a name or an MDP, and return what it printed."""

    def run(source, flags="", code=0):
        if isinstance(source, fqi.MDP):
            source.save("mdp.npz")
            source = "mdp.npz"
        assert main(["solve", source, *shlex.split(flags)]) == code
        return capsys.readouterr()

    return run


def named(states, actions):
    """Both actions stay. In state 0 the first pays 1; in state 1 the second alone is allowed."""
    rows = [(0, 0, 0, 1), (0, 1, 0, 1), (1, 1, 1, 1)]
    rewards = [[1, 0], [-np.inf, -2]]
    return from_rows(rows, rewards, state_names=states, action_names=actions, discount=0.5)


def test_the_report_names_states_and_actions(solve):
    out, err = solve(named(["home", "007"], ["rest", "work"]), "--horizon 10")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {"start value -1.000000", "converged yes"} <= set(lines)
    assert lines[-2:] == ["home 2.000000 rest", "007 -4.000000 work"]
    assert "return -5.000000 " in " ".join(lines)
    assert not err


def test_the_report_shows_ties_and_leaves_out_most_of_a_large_mdp(solve):
    assert solve(one_state([1, 0, 1])).out.rstrip().endswith("0 (50%), 2 (50%)")
    assert "... and 156 more" in solve("grid16onehot").out


def test_json(solve):
    found = json.loads(solve(forest(0.5), "--json --discount 0.96").out)
    assert_allclose(found.pop("v"), [74.6496, 78.1056, 82.1056], rtol=0, atol=1e-8)
    assert 0 < found.pop("error_bound") <= 1e-8
    assert found == {
        "start_value": pytest.approx(78.2869333),
        "converged": True,
        "states": [0, 1, 2],
        "actions": [0, 1],
        "policy": [[1, 0]] * 3,
    }


def test_the_entropy_weight_counts(solve):
    found = json.loads(solve(one_state([0, 0], discount=0.5), "--json --ent_wt 3").out)
    assert found["start_value"] == pytest.approx(6 * np.log(2))


@pytest.mark.parametrize(
    ("rows", "action"),
    [
        ("a,wait,a,1,0,0 a,go,a,1,1,1", "go"),
        ("a,try,a,0.999999999,0,0 a,try,a,0.000000001,1,1 a,quit,a,1,0.5,1", "try"),
    ],
)
def test_at_discount_one_the_action_earns_the_value_beside_it(solve, rows, action):
    lines = ["state,action,next_state,probability,reward,done", *rows.split()]
    Path("a.csv").write_text("\n".join(lines))
    found = json.loads(solve("a.csv", "--discount 1 --json --out values.csv").out)
    assert abs(found["start_value"] - 1) <= found["error_bound"] <= 1e-8
    assert found["policy"] == [[name == action for name in found["actions"]]]
    assert Path("values.csv").read_text().splitlines()[1].split(",")[2] == action


@pytest.mark.parametrize(
    ("source", "flags", "advice"),
    [
        ("gym:FrozenLake-v1", "--discount 0.999 --max-iterations 3", "after 3 iterations"),
        ("gym:FrozenLake-v1", "--tol 1e-30 --json", "raise tol"),
    ],
)
def test_an_unconverged_solve_fails_and_writes_nothing(solve, source, flags, advice):
    solve(source, "--out values.csv")
    before = Path("values.csv").read_bytes()
    out, err = solve(source, f"{flags} --out values.csv --plot values.png", code=1)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("error: not converged")
    assert advice in err
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"values.csv": before}


def test_an_endless_cost_is_refused_with_its_state(solve):
    assert "state 0 has no finite value" in solve(one_state([-1], discount=1), code=2).err


def test_huge_values_converge_and_show_no_false_digits(solve):
    assert "start value  6.66666666667e+12" in solve(one_state([1e12 / 3])).out


def test_the_table_keeps_names_as_text(solve):
    solve(named(["=1+1", 'Zürich, "old"\n<script>'], ["@rest", "work"]), "--out values.csv")
    with Path("values.csv").open(encoding="utf-8", newline="") as file:
        header, first, second = csv.reader(file)
    assert ",".join(header) == "state,value,action,q_@rest,q_work,policy_@rest,policy_work"
    assert (first[0], first[2]) == ("'=1+1", "'@rest")
    assert (second[0], second[2], second[3]) == ('Zürich, "old"\n<script>', "work", "")
    assert_allclose(np.array([first[1], *first[3:]], float), [2, 2, 1, 1, 0], atol=1e-8)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF")])
def test_a_grid_is_drawn_in_the_format_of_its_name(solve, name, start):
    solve("gym:FrozenLake-v1", f"--plot {name}")
    assert Path(name).read_bytes().startswith(start)


def test_the_figure_has_the_values_and_an_arrow_per_best_move():
    Path("tiny.txt").write_text("SO#\nLOR\n#O#\n")
    mdp = fqi.load_mdp("tiny.txt", discount=0.5)
    axes = draw_solution(mdp, fqi.solve(mdp), "$").axes[0]
    expected = [[0.25, 0.5, np.nan], [-2, 1, 2], [np.nan, 0.5, np.nan]]
    assert_allclose(axes.images[0].get_array().filled(np.nan), expected, atol=1e-8)
    assert [text.get_text() for text in axes.texts] == ["0.25", "0.5", "-2", "1", "2", "0.5"]
    (arrows,) = (part for part in axes.collections if isinstance(part, Quiver))
    drawn = np.stack([arrows.X, arrows.Y.round(), np.sign(arrows.U), np.sign(arrows.V)], axis=1)
    assert_array_equal(drawn[:3], [[0, 0, 1, 0], [1, 0, 0, 1], [1, 1, 1, 0]])
    assert_array_equal(drawn[-1], [1, 2, 0, -1])


def test_the_figure_keeps_tiny_values():
    mdp = from_rows([(0, 0, -1, 1), (1, 0, -1, 1)], [[2e-9], [0]], grid_shape=(1, 2))
    axes = draw_solution(mdp, fqi.solve(mdp), "").axes[0]
    assert [text.get_text() for text in axes.texts] == ["2e-09", "0"]


@pytest.mark.parametrize("source", ["grid16onehot", "gym:FrozenLake-v1", "gym:CliffWalking-v1"])
def test_directions_are_read_off_the_transitions(source):
    steps = {"stay": [0, 0], "up": [-1, 0], "down": [1, 0], "left": [0, -1], "right": [0, 1]}
    mdp = fqi.load_mdp(source)
    assert_array_equal(find_directions(mdp), [steps[name] for name in mdp.action_names])


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("clifwalk", "", "did you mean 'cliffwalk'"),
        ("missing.csv", "", "missing.csv"),
        ("cliffwalk", "--tol 0", "tol must be a number above 0"),
        ("cliffwalk", "--discount 0,9", "use a decimal point"),
        ("cliffwalk", "--max-iterations 2.5", "max_iterations must be a whole number"),
        ("cliffwalk", "--plot a.png", "only a grid can be drawn"),
        ("cliffwalk", "--out a.xlsx", "must end in .csv"),
        ("cliffwalk", "--out nowhere/a.csv", "cannot write there"),
        ("mine.csv", "--out ./mine.csv", "an input of this command"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(solve, source, flags, message):
    table = "state,action,next_state,probability,reward\na,go,a,1,1\n"
    Path("mine.csv").write_text(table)
    out, err = solve(source, flags, code=2)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"mine.csv": table}


def test_what_a_users_code_prints_stays_out_of_the_json(capsys):
    Path("my.py").write_text(
        "import fqi\ndef f():\n    print('hi')\n    return fqi.load_mdp('baird')"
    )
    assert main(["solve", "my.py:f", "--json"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["converged"], err) == (True, "hi\n")


def test_tiny_values_keep_their_digits(capsys):
    one_state([2e-9], discount=0).save("tiny.npz")
    assert main(["solve", "tiny.npz"]) == 0
    assert "start value  2e-09" in capsys.readouterr().out


def test_a_bare_gymnasium_id_gets_a_hint(capsys):
    assert main(["solve", "Taxi-v4"]) == 2
    assert "write 'gym:Taxi-v4'" in capsys.readouterr().err
