"""Plugins can do all that built-in agents do, and one loss or network serves both layers."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fqi
from fqi import deep
from fqi.deep.bodies import is_network, resolve_arch
from fqi.deep.plan import make_plan
from fqi.deep.runner import try_agent
from fqi.learning.plugins import is_body
from fqi.logger import Logger

from agents import Random, built, corridor, untimed

SHARED = """
import torch
from torch import nn

def conservative(prediction, target, q):
    return (prediction - target).square() + 0.1 * (q.logsumexp(-1) - prediction)

def network(num_features, num_actions):
    return nn.Sequential(nn.Linear(num_features, 5), nn.Tanh(), nn.Linear(5, num_actions))

class Body(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.table = nn.Embedding(observation_space.n, 5)

    def forward(self, states):
        return self.table(states)
"""
TINY = {"steps": 60, "warmup_steps": 0, "batch_size": 8, "eval_episodes": 0}


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shared.py").write_text(SHARED)


def forbidding():
    rewards = [[1, -np.inf], [0, 2]]
    return fqi.MDP.from_arrays(np.full((2, 2, 2), 0.5), rewards, layout="state_first")


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("arch", ["shared.py:network", "shared.py:Body"])
def test_one_file_serves_both_layers(arch):
    parts = {"env": forbidding(), "arch": arch, "loss": "shared.py:conservative"}
    fitted = fqi.run(fqi.Settings(**parts, iterations=2, max_project_steps=5))
    assert np.isfinite(fitted.progress.q_error_rms).all()

    result = deep.run("dqn", **parts, **TINY)
    assert result.status == "finished"
    builtin = deep.run("dqn", **parts | {"loss": "cql"}, **TINY)
    plain = deep.run("dqn", **parts | {"loss": "mse"}, **TINY)
    assert_allclose(result.progress.loss_total, builtin.progress.loss_total, rtol=1e-5)
    assert not np.allclose(result.progress.loss_total, plain.progress.loss_total, rtol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "arguments", "in_fitted", "in_deep"),
    [
        ("D, A", "", "network", "network"),
        ("obs, actions, width=32", "", "network", "network"),
        ("x", "", "body", "body"),
        ("x, width", "(width=3)", "body", "body"),
        ("observation_space, activation=None", "", "body", "body"),
        ("x, out_features=4", "", "network", "body"),
        ("D=3, n=4", "", "network", "body"),
        ("D, *rest", "", "network", "body"),
    ],
)
def test_each_layer_reads_an_unclear_arch_as_its_own_form(
    parameters, arguments, in_fitted, in_deep, tmp_path
):
    (tmp_path / "nets.py").write_text(f"def make({parameters}): ...")
    part = resolve_arch(f"{tmp_path}/nets.py:make{arguments}")
    assert is_body(part, if_unclear=False) == (in_fitted == "body")
    assert is_network(part) == (in_deep == "network")


def test_a_loss_sees_minus_infinity_at_forbidden_actions():
    seen = []

    def loss(prediction, target, *, q):
        seen.append((prediction.detach(), q.detach()))
        return (prediction - target).square()

    deep.run("dqn", env=forbidding(), arch="4", loss=loss, **TINY)
    predictions, q = (torch.cat(each) for each in zip(*seen[1:], strict=True))
    assert q[:, 0].isfinite().all()
    assert set(q[:, 1].isneginf().tolist()) == {True, False}
    assert (q == predictions[:, None]).any(1).all()


@pytest.mark.usefixtures("shared")
def test_a_sweeps_network_is_the_whole_q_network_and_loads_again():
    deep.run("dqn", env="gym:FrozenLake-v1", arch="shared.py:network", **TINY).save("agent.pt")
    agent = deep.load("agent.pt", trust=True)
    first, first_bias, second, second_bias = (x.detach() for x in agent.network.parameters())
    expected = (first.T + first_bias).tanh() @ second.T + second_bias
    assert_allclose(agent.q_values(np.arange(len(expected))), expected, atol=1e-6)


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize(
    ("name", "env", "outputs"),
    [
        ("c51", "gym:CartPole-v1", 2 * 51),
        ("rainbow", "cliffwalk", 64),
        ("a2c", "cliffwalk", 64),
        ("sac", "gym:Pendulum-v1", 64),
        ("gcsl", "grid16onehot", 64),
    ],
)
def test_every_kind_of_agent_takes_a_sweeps_network(name, env, outputs):
    with built(name, env=env, arch="shared.py:network") as (agent, ctx):
        assert (outputs, 5) in [x.shape for x in agent.network.parameters()]
        action = agent.act(np.array([ctx.observation_space.sample()]), greedy=True)[0]
        assert action in ctx.action_space


def test_a_network_of_the_wrong_shape_is_refused():
    def network(num_features, num_actions):
        return torch.nn.Linear(num_features, 7)

    with pytest.raises(ValueError, match=r"must map \(B, 4\) features to \(B, 2\) values"):
        deep.run("dqn", env=corridor(), arch=network, **TINY)


@pytest.mark.usefixtures("shared")
def test_an_installed_network_has_its_name_in_both_layers(monkeypatch):
    Path("lab-1.dist-info").mkdir()
    Path("lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    Path("lab-1.dist-info/entry_points.txt").write_text("[fqi.networks]\ntanh = lab_nets:network\n")
    Path("lab_nets.py").write_text(SHARED)
    monkeypatch.syspath_prepend(Path.cwd())
    settings = fqi.Settings(env=corridor(), arch="tanh", iterations=1, max_project_steps=1)
    assert len(fqi.run(settings).progress) == 1
    assert deep.run("dqn", env=corridor(), arch="tanh", **TINY).status == "finished"


class OwnLoop(Random):
    """Does by hand what the runner would do."""

    closed = False

    def own_loop(self):
        ctx, score = self.ctx, 0.0
        with closing(ctx.plan.problem.make(1, ctx.plan.seed("envs"))) as envs:
            try:
                while True:
                    step = envs.step(self.act(envs.observation))
                    score += step.score[0]
                    ctx.count(1, [score] if step.reset[0] else [])
                    if step.reset[0]:
                        score = 0.0
                    yield
            finally:
                self.closed = True


def test_an_own_loop_gives_the_runners_log_and_is_closed():
    own, usual = (deep.run(agent, env=corridor(), steps=50) for agent in (OwnLoop, Random))
    assert untimed(own.progress).equals(untimed(usual.progress))
    assert own.agent.closed
    assert own.agent.steps == []


def test_an_own_loop_that_ends_early_is_an_error():
    class Brief(Random):
        def own_loop(self):
            self.ctx.count(1)
            yield

    with pytest.raises(ValueError, match="own_loop must go on"):
        deep.run(Brief, env=corridor(), steps=5)


def test_own_scores_and_files(tmp_path):
    class Scoring(Random):
        goal_conditioned = True

        def own_scores(self, evaluate):
            return {"returns_eval": self.ctx.env_steps} if evaluate else {}

        def own_files(self, folder):
            (folder / f"{self.ctx.env_steps}.txt").write_text(str(folder == self.ctx.folder))

    periods = {"eval_period_steps": 4, "log_period_steps": 2, "checkpoint_period_steps": 6}
    logger = Logger(snapshot_dir=tmp_path)
    result = deep.run(Scoring, env="grid16onehot", horizon=5, steps=8, logger=logger, **periods)
    assert_allclose(result.progress.returns_eval, [0, np.nan, 4, np.nan, 8])
    assert {x.name: x.read_text() for x in tmp_path.glob("*.txt")} == {
        "6.txt": "True",
        "8.txt": "True",
    }
    steps_left = [step.observation[0, -1] for step in result.agent.steps]
    assert steps_left == [5, 4, 3, 2, 1, 5, 4, 3]


def test_kept_and_reserved_bytes_add_up():
    class Buffer:
        nbytes = 100

    class Keeping(Random):
        def __init__(self, ctx):
            super().__init__(ctx)
            ctx.keep(Buffer())
            ctx.reserve(23)

    assert try_agent(make_plan(Keeping, {"env": corridor()})) == 123


def test_an_input_is_read_once_before_the_run(tmp_path):
    class Reading(Random):
        @dataclass(frozen=True, kw_only=True)
        class Settings(deep.Settings):
            table: str | None = deep.as_input(deep.setting(None, "a file"))

    path = tmp_path / "table.txt"
    path.write_text("1 2")
    with built(Reading, env=corridor(), table=str(path)) as (_, ctx):
        path.unlink()
        assert ctx.plan.inputs["table"].code == b"1 2"
    with pytest.raises(ValueError, match=r"input file .*table\.txt: No such file"):
        make_plan(Reading, {"env": corridor(), "table": str(path)})
