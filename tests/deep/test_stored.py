"""What the first release stored must keep loading. Never make tests/samples/deep_v1 again."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

import fqi
from fqi import deep
from fqi.analysis import draw_panels
from fqi.analysis.deep import draw_cosines, draw_gains, draw_scores
from fqi.cli import main
from fqi.deep.checkpoints import pack, read_checkpoint, restore, write_agent
from fqi.deep.formats import GAINS, GRADIENTS, SCORES
from fqi.runs.deep import plan_deep_jobs

from examples import ROOT, SAMPLES

# A number that the stored weights gave, so that a change in the layers' meaning shows too.
FIRST_OUTPUTS = {
    "a2c.pt": -0.0086558,
    "a3c.pt": -0.0065187,
    "elastic.pt": -0.52074,
    "empowerment.pt": -0.57107,
    "rainbow.pt": 0.054314,
    "sac.pt": -0.50888,
    "td-lambda.pt": -0.43043,
    "runs/*-c51-*/resume.pt": -1.0121,
    "runs/*-gcsl-*/resume.pt": 0.45564,
}
FILES = {
    "gains.npz": (GAINS, lambda: draw_gains(Path())),
    "scores.npz": (SCORES, lambda: draw_scores(Path())),
    "gradients.npz": (GRADIENTS, lambda: draw_cosines(Path("gradients.npz"))),
}


@pytest.fixture(autouse=True)
def in_a_copy(in_tmp_path):
    shutil.copytree(SAMPLES / "deep_v1", in_tmp_path, dirs_exist_ok=True)


def planned(agent):
    """The job that a sweep with the sample's settings has, and the sample's folder."""
    (folder,) = Path("runs").glob(f"*-{agent}-*")
    asked = json.loads((folder / "params.json").read_text())
    left_out = {"agent"} | ({"horizon"} if agent == "c51" else set())
    settings = deep.load(folder / "resume.pt")._ctx.plan
    values = {k: [x] for k, x in asked.items() if k not in left_out and x != settings.defaults[k]}
    (job,) = plan_deep_jobs(agent, values, Path("runs"))
    return job, folder


def stored_run(agent):
    job, folder = planned(agent)
    return replace(job, folder=folder)


@pytest.mark.parametrize(("agent", "is_unchanged"), [("gcsl", True), ("c51", False)])
def test_a_sweep_goes_on_with_a_stored_run_unless_its_agent_was_revised(agent, is_unchanged):
    job, folder = planned(agent)
    assert (job.folder == folder) == is_unchanged


def rewrite(path, change):
    content = torch.load(path, weights_only=True)
    change(content)
    torch.save(content, path)


def tensors_and_numbers(state):
    """Without the optimisers' options, which differ between versions of torch."""
    if not isinstance(state, dict):
        return state
    return {k: tensors_and_numbers(x) for k, x in state.items() if k != "param_groups"}


@pytest.mark.parametrize(("pattern", "expected"), FIRST_OUTPUTS.items())
def test_a_checkpoint_of_each_agent_loads_whole(pattern, expected):
    (path,) = Path().glob(pattern)
    agent = deep.load(path)
    found, stored = (
        tensors_and_numbers(pack(x)) for x in (agent.get_state(), read_checkpoint(path)["state"])
    )
    assert found.pop("seconds", 0) >= stored.pop("seconds", 0)
    torch.testing.assert_close(found, stored, atol=0, rtol=0)
    network = agent.network["policy"] if path.stem == "elastic" else agent.network
    width = next(x for x in network.parameters() if x.ndim == 2).shape[1]
    output = network.eval()(torch.linspace(-2, 1, width)[None])
    assert output[0].flatten()[0].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("agent", "updates"), [("c51", 9), ("gcsl", 36)])
def test_a_stored_run_resumes_with_its_replay(agent, updates):
    """With an empty replay, DQN would warm up again."""
    job = stored_run(agent)
    before = pd.read_csv(job.folder / "progress.csv")
    assert job.perform(lambda row: None, rerun=False).status == "finished"
    log = pd.read_csv(job.folder / "progress.csv")
    pd.testing.assert_frame_equal(log[before.columns][:1], before, check_dtype=False)
    assert log[["env_steps", "resumes", "updates"]].iloc[-1].tolist() == [40, 1, updates]


def test_the_replays_of_stored_runs_are_read_whole():
    for agent in ("c51", "gcsl"):
        path = stored_run(agent).folder / "resume.pt"
        (replay,), (stored,) = deep.load(path)._ctx._state.buffers, read_checkpoint(path)["replays"]
        replay.set_state(stored)
        found = replay.get_state()
        if agent == "c51":  # the one transition that still gathered rewards can now be drawn
            assert (len(replay), replay.steps) == (20, 20)
            for state in (found, stored):
                del state["open"], state["arrays"]["ready"]
                state["masses"] = state["masses"][:19]
        np.testing.assert_equal(found, stored)


def test_a_stored_run_is_read_drawn_and_played(capsys):
    folder = stored_run("c51").folder
    results = fqi.load_results(folder)
    assert results.q_error_max.tolist() == pytest.approx([7.3703], abs=1e-4)
    line = draw_panels(results, "q_error_max").axes[0].lines[0]
    assert line.get_xydata().tolist() == [[20, results.q_error_max[0]]]
    assert main(["deep", "play", str(folder)]) == 0
    assert "Game 1: 0 in 50 steps" in capsys.readouterr().out


@pytest.mark.parametrize("name", FILES)
def test_stored_arrays_are_read_drawn_and_described(name):
    (kind, draw), manual = FILES[name], (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    shutil.copy(stored_run("c51").folder / "progress.csv", ".")
    with np.load(name) as file:
        stored = {key: file[key] for key in file if not key.startswith("gradient.")}
    assert [key for key in stored if f"`{key}`" not in manual] == []
    assert stored.pop("format_version") == 1
    np.testing.assert_equal(kind.read(Path(name)), stored)
    assert np.isfinite(draw().axes[0].lines[0].get_ydata()).any()

    np.savez(name, **stored, format_version=2)
    with pytest.raises(ValueError, match=f"{name}: it has format version 2; upgrade fqi"):
        draw()
    np.savez(name, format_version=1)
    with pytest.raises(ValueError, match=f"{name}: it lacks the arrays"):
        draw()


def test_the_probes_table_keeps_its_columns():
    assert main(shlex.split("deep probe a2c.pt --episodes 2 --out new.csv")) == 0
    new, stored = pd.read_csv("new.csv"), pd.read_csv("probe.csv")
    pd.testing.assert_frame_equal(new[stored.columns], stored, rtol=1e-3)


def test_version_1_keeps_the_discount_that_it_was_trained_with():
    (path,) = Path("runs").glob("*-c51-*/resume.pt")
    assert torch.load(path, weights_only=True)["settings"]["discount"] is None
    ctx = deep.load(path)._ctx
    assert (ctx.discount, ctx.mdp.discount) == (0.99, 0.99)
    assert deep.load(path, env=fqi.load_mdp("cliffwalk", discount=0.5))._ctx.discount == 0.5
    assert deep.load(path, discount=0.7)._ctx.discount == 0.7


def test_a_checkpoint_holds_the_discount_that_its_run_used():
    for env, discount in (("cliffwalk", 0.95), ("gym:CartPole-v1", 0.99)):
        deep.run("dqn", env=env, arch="2", steps=1, eval_episodes=0).save("new.pt")
        stored = torch.load("new.pt", weights_only=True)
        assert (stored["format_version"], stored["settings"]["discount"]) == (2, discount)
        assert deep.load("new.pt")._ctx.discount == discount


def test_a_checkpoint_of_version_2_loads():
    agent = deep.load(SAMPLES / "checkpoint_v2.pt")
    assert agent._ctx.discount == 0.95
    assert agent.q_values(agent._ctx.mdp.features[:1])[0] == pytest.approx(
        [-0.152205, 0.079399], rel=1e-4
    )


def test_version_1_keeps_dividing_bytes_by_255_also_when_it_is_saved_again():
    class Cue(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (2,), np.uint8)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.uint8([0, 1]), {}

        def step(self, action):
            return np.uint8([0, 1]), 0, True, False, {}

    result = deep.run("dqn", env=Cue, arch="4", steps=1)
    result.save("new.pt")
    rewrite("new.pt", lambda content: content.update(format_version=1))
    old, plan = restore("new.pt", {"env": Cue}, trust=False)
    write_agent(Path("again.pt"), plan, 1, old.get_state())
    expected = result.agent.q_values([[0, 1 / 255]])
    for name in ("new.pt", "again.pt"):
        assert deep.load(name, env=Cue).q_values(np.uint8([[0, 1]])) == pytest.approx(expected)


def test_a_setting_that_is_newer_than_a_checkpoint_takes_its_default():
    rewrite("a2c.pt", lambda content: content["settings"].pop("max_grad_norm"))
    assert deep.load("a2c.pt")._ctx.settings.max_grad_norm == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it["settings"].update(later=1), "its setting 'later' is unknown; upgrade fqi"),
        (lambda it: it.update(agent="ppo"), "its agent 'ppo' is unknown; upgrade fqi"),
    ],
)
def test_a_checkpoint_of_a_later_release_says_so(change, message):
    rewrite("a2c.pt", change)
    with pytest.raises(ValueError, match=rf"^a2c\.pt: {message}"):
        deep.load("a2c.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.update(format_version=3), "format version 3; upgrade fqi"),
        (lambda it: it.pop("runner"), "it is a checkpoint without a run's log"),
    ],
)
def test_a_resume_file_that_cannot_be_used_loses_nothing(change, message):
    job = stored_run("c51")
    rewrite(job.folder / "resume.pt", change)
    assert message in job.perform(print, rerun=False).error
    assert len(pd.read_csv(job.folder / "progress.csv")) == 1
    assert len(list(job.folder.glob("checkpoints/*"))) == 1


def as_version_1(mdp, source, **settings):
    """An agent of this MDP, and its checkpoint as version 1 wrote it for a run on `source`."""
    result = deep.run("dqn", env=mdp, arch="2", steps=1, eval_episodes=0)
    result.save("old.pt")
    content = torch.load("old.pt", weights_only=True) | {"format_version": 1, "objects": []}
    content["settings"] |= {"env": source, "discount": None} | settings
    torch.save(content, "old.pt")
    return result.agent, deep.load("old.pt")


@pytest.mark.parametrize("name", ["bridge.npz", "game_3_fs30.npz"])
@pytest.mark.parametrize("stated", [{}, {"horizon": 3}])
def test_version_1_keeps_the_states_of_a_bridge_file(name, stated):
    np.savez(name, transitions=[[1, 0], [2, 0], [2, 1]], rewards=[[0, 1], [0, 0], [3, 0]])
    trained, loaded = as_version_1(fqi.load_mdp(name, 0.99, 100), name, **stated)
    assert (loaded._ctx.discount, loaded._ctx.mdp.horizon) == (0.99, stated.get("horizon", 100))
    assert loaded.q_values([0, 1, 2]).tolist() == trained.q_values([0, 1, 2]).tolist()
    with pytest.raises(ValueError, match=r"knows 3 states, not 6; give the --discount 0\.99"):
        deep.run("td-lambda", env=name, horizon=3, expert="old.pt", steps=1)


@pytest.mark.filterwarnings("ignore:.*states without rows")
def test_version_1_loads_on_a_table_that_a_new_run_refuses():
    Path("clean.csv").write_text("s,a,to,p,r\nlow,0,goal,1,1\nlow,1,low,1,1\n")
    Path("odd.csv").write_text("s,a,to,p,r,safe\nlow,0,slow,0.995,1,0\nlow,1,low,1,1,1\n")
    trained, loaded = as_version_1(fqi.load_mdp("clean.csv"), "odd.csv")
    assert loaded.q_values([0]).tolist() == trained.q_values([0]).tolist()
