"""DisCor and AFM against their definitions, and the properties that they exist for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fqi

from dense import random_problem
from examples import from_rows, watch

PROBLEM = random_problem(3, ends=True, forbids=True)
MDP = PROBLEM.mdp(features=np.random.default_rng(0).normal(size=(11, 4)))


@pytest.mark.parametrize("name", ["discor", "discor_oracle"])
def test_discor_follows_its_definition(name):
    settings = {"env": MDP, "arch": "linear", "optimizer": "lstsq", "iterations": 6}
    settings |= {"ent_wt": 0.1, "max_project_steps": 50}
    history = watch("previous_q", "q", "target", "weights", **settings, wscheme=name)
    q_star, temperature = np.where(MDP.allowed, PROBLEM.q_star(0.1), 0), None
    delta = np.abs(history[0].previous_q - q_star) * (name == "discor_oracle")
    for seen in history:
        inherited = 0.9 * PROBLEM.P @ (PROBLEM.policy(seen.previous_q, 0.1) * delta).sum(axis=1)
        weights = np.exp(-inherited / (temperature or delta[MDP.allowed].mean() or 1)) * MDP.allowed
        assert_allclose(seen.weights, weights / weights.sum())
        delta = np.abs(seen.q - seen.target) + inherited * MDP.allowed
        if name == "discor_oracle":
            delta = np.abs(seen.q - q_star)
        mean = delta[MDP.allowed].mean()
        temperature = temperature or mean
        for _ in range(50):
            temperature = 0.995 * temperature + 0.005 * mean


@pytest.mark.filterwarnings("ignore:.*returns_normalized is nan")
@pytest.mark.parametrize("data", ["exact", "offline(recipe='random', steps=2000)"])
@pytest.mark.parametrize("name", ["discor", "discor_learned", "discor_oracle"])
def test_discor_shuns_a_target_that_rests_on_error(name, data):
    """States 0 and 1 share a feature. 0 ends for a reward of 1, and so in effect does 1.

    But 1 gets there through state 2, whose feature is 0: its value stays wrong by 2.
    """
    moves = [(0, 0, -1, 1), (1, 0, 2, 1), (2, 0, -1, 1)]
    mdp = from_rows(moves, [[1], [0], [2]], features=[[1], [1], [0]], discount=0.5)
    settings = {"env": mdp, "arch": "linear", "optimizer": "lstsq", "data": data, "iterations": 4}
    plain, corrected = (
        fqi.run(fqi.Settings(**settings, wscheme=wscheme)).q[0, 0]
        for wscheme in ("none", f"{name}(temperature=0.2, rate=0)")
    )
    assert plain == pytest.approx(0.5, abs=0.05)
    assert corrected == pytest.approx(1 / (1 + np.exp(-5)), abs=0.01)


def test_the_learned_error_tracks_the_exact_table():
    settings = {"env": MDP, "arch": "linear", "optimizer": "lstsq", "iterations": 8}
    exact, learned = (
        fqi.run(fqi.Settings(**settings, wscheme=name)).progress.discor_delta_mean
        for name in ("discor", "discor_learned")
    )
    assert_allclose(learned, exact, rtol=0.1)


@pytest.mark.parametrize("epsilon", [0.05, 0.3, 100])
def test_afm_finds_about_the_most_error_that_the_constraint_allows(epsilon):
    """Q stands still, so that the proposal can be compared with a general solver's."""
    history = watch(
        "batch",
        "batch_error",
        "weights",
        "hidden",
        env=MDP,
        arch="linear",
        optimizer="sgd",
        lr=1e-30,
        stop="none",
        iterations=10,
        wscheme=f"afm(epsilon={epsilon}, every=1)",
    )
    phi = history[-1].hidden[history[-1].batch.state]
    phi = (phi - phi.mean(axis=0)) / np.sqrt(phi.var(axis=0).sum())
    error = history[-1].batch_error ** 2

    def proposal(logits):
        return np.exp(logits) / np.exp(logits).sum()

    best = optimize.minimize(
        lambda logits: -proposal(logits) @ error,
        np.zeros(len(error)),
        bounds=[(-2, 2)] * len(error),
        constraints={
            "type": "ineq",
            "fun": lambda x: epsilon**2 - ((proposal(x) @ phi) ** 2).sum(),
        },
    )
    p = history[-1].weights[MDP.allowed]
    assert np.linalg.norm(p @ phi) < epsilon + 0.03
    assert p @ error - error.mean() > 0.7 * (-best.fun - error.mean()) > 0
