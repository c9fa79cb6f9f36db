"""The files in envs/, and every kind of source on the command line."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import fqi
from fqi.cli import main

from dense import Dense
from examples import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ENVS = ROOT / "envs"


def start_value(name, discount=0.95):
    mdp = fqi.load_mdp(f"{ENVS}/{name}", discount)
    return mdp.initial @ fqi.solve(mdp).v


@pytest.mark.parametrize(
    ("name", "discount", "steps", "reward"),
    [
        ("four_rooms.txt", 0.95, 20, 1),
        ("lava_bridge.txt", 0.95, 8, 1),
        ("near_and_far.txt", 0.8, 2, 1),
        ("near_and_far.txt", 0.95, 11, 4),
    ],
)
def test_a_maps_value_is_that_of_its_best_path(name, discount, steps, reward):
    assert start_value(name, discount) == pytest.approx(reward * discount**steps / (1 - discount))


@pytest.mark.parametrize(("noise", "first"), [(0, "right"), (0.1, "up")])
def test_noise_makes_the_bridge_too_risky(noise, first):
    mdp = fqi.load_mdp(f"{ENVS}/lava_bridge.txt(noise={noise})")
    assert mdp.action_names[fqi.solve(mdp).policy[mdp.initial.argmax()].argmax()] == first


def test_the_machine():
    # One inequality V(s) ≥ r + γ P V for each of run, run, service, repair and scrap.
    P = np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0.9, 0.1, 0], [0.25, 0.75, 0], [0, 0, 0]])
    reward = np.array([10, 3.7, -4, -30, 5])
    best = linprog(np.ones(3), 0.95 * P - np.eye(3)[[0, 1, 1, 2, 2]], -reward, bounds=(None, None))
    mdp = fqi.load_mdp(ENVS / "machine.csv")
    assert mdp.state_names == ("new", "worn", "broken")
    assert_allclose(fqi.solve(mdp).v, best.x, atol=1e-6)


def test_the_inventory():
    demand = [[0.3, 0.5, 0.2, 0, 0], [0, 0, 0.4, 0.4, 0.2]]
    days = np.array([[0.8, 0.2], [0.4, 0.6]])
    P, R = np.zeros((4, 2, 4, 4, 2)), np.full((4, 2, 4), -np.inf)
    for stock, day, order in itertools.product(range(4), range(2), range(4)):
        if stock + order <= 3:
            sold = np.minimum(stock, range(5))
            R[stock, day, order] = sold @ demand[day] - 0.4 * order - 0.5 * bool(order) - stock / 20
            P[stock, day, order] = np.outer(
                np.bincount(stock - sold + order, demand[day], 4), days[day]
            )
    expected = Dense(P.reshape(8, 4, 8), R.reshape(8, 4), None, discount=0.95).q_star(0)
    mdp = fqi.load_mdp(f"{ENVS}/inventory.py:make(capacity=3)")
    names = map(str, itertools.product(range(4), ["quiet", "busy"]))
    assert_allclose(fqi.solve(mdp).q[list(map(mdp.state_names.index, names))], expected, atol=2e-8)


def test_a_sweep_takes_every_kind_of_source():
    names = ["machine.csv", "lava_bridge.txt", "lava_bridge.txt(noise=0.1)", "inventory.py:make"]
    sources = [*(f"{ENVS}/{name}" for name in names), "gym:CliffWalking-v1"]
    flags = "--arch tabular --optimizer lstsq --ent-wt 0 --discount 0.8 --iterations 80 --max-q 999"
    assert main(["sweep", "--env", *sources, "--seed", "0", "--workers", "1", *flags.split()]) == 0
    last = fqi.load_results("runs").groupby("run").last()
    assert len(last) == len(sources)
    assert last.q_error_max.max() < 1e-4


def test_a_broken_file_is_one_line_and_exit_code_2(capsys):
    Path("bad.csv").write_text("s,a,next,p,r\na,go,end,0.7,1\n")
    assert main(["sweep", "--env", "bad.csv"]) == 2
    assert capsys.readouterr().err == (
        "error: bad.csv: line 2: state 'a', action 'go': the probabilities sum to 0.7, not to 1\n"
    )
