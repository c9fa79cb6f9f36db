"""A run folder of each format goes through every reader, and a newer one is refused untouched.

tests/samples/run_v1 is what SWEEP wrote for the first release, and run_v2 for the second. Never
write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

import fqi
from fqi import analysis
from fqi.cli import main

from examples import SAMPLES

MAP = "S.R\n"
SWEEP = "sweep --env corridor.txt --arch 4 --seed 0 --iterations 2 --snapshot-every 1"
RUN = Path("runs/corridor.txt-none-4-seed0-iterations_2-snapshot_every_1-0644d54d44")


@pytest.fixture(autouse=True)
def _sample(in_tmp_path):
    Path("corridor.txt").write_text(MAP)
    shutil.copytree(SAMPLES / "run_v1", RUN)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sweep_still_writes_all_of_it():
    assert main(f"{SWEEP} --ent-wt 0.1 --out today".split()) == 0
    (today,) = Path("today").glob("corridor*")
    assert {path.name for path in RUN.iterdir()} <= {path.name for path in today.iterdir()}
    then, now = (json.loads((run / "params.json").read_text()) for run in (RUN, today))
    del then["env_digest"]  # which was of the file's bytes
    assert then.items() <= now.items()
    then, now = (json.loads((run / "result.json").read_text()) for run in (RUN, today))
    assert {key: type(now.get(key)) for key in then} == {key: type(then[key]) for key in then}
    then, now = (pd.read_csv(run / "progress.csv") for run in (RUN, today))
    assert set(then) <= set(now)
    for column in then.filter(regex="^(step|returns_(expert|random|optimal)|tq_q.*)$"):
        assert then[column][0] == pytest.approx(now[column][0], abs=1e-5)  # no fit bears on these
    with np.load(RUN / "q.npz") as then, np.load(today / "q.npz") as now:
        for name, array in then.items():
            assert (now[name].shape, now[name].dtype) == (array.shape, array.dtype)


def test_the_table_of_results():
    results = fqi.load_results("runs")
    assert results[["run", "status", "env", "step"]].to_numpy().tolist() == [
        [RUN.name, "finished", "corridor.txt", step] for step in (0, 1)
    ]
    assert list(results.returns_optimal) == pytest.approx([98, 98])  # two steps to the reward


def test_the_network_gives_the_q_beside_it():
    nn, features = torch.nn, fqi.load_mdp("corridor.txt").features
    inputs = torch.eye(3) if features is None else torch.tensor(features)
    network = nn.Sequential(nn.Linear(inputs.shape[1], 4), nn.ReLU(), nn.Linear(4, 5))
    with np.load(RUN / "q.npz") as arrays:
        state = {name: torch.tensor(arrays[f"network.{name}"]) for name in network.state_dict()}
        network.load_state_dict(state)
        assert_allclose(network(inputs).detach(), arrays["q"], atol=1e-5)
        assert_allclose(arrays["snapshot_q"][-1], arrays["q"])


def test_status_plot_and_report(capsys):
    for command in ("status", "plot", "plot --kind grid --y value --out a.gif", "report"):
        assert main(command.split()) == 0
    out, err = capsys.readouterr()
    assert (out.split(",")[0], err) == ("runs: 1 finished", "")
    assert Path("runs/plot.png").read_bytes().startswith(b"\x89PNG")
    with Image.open("a.gif") as animation:
        assert animation.n_frames == 3
    score = pd.read_csv(RUN / "progress.csv").returns_normalized.mean()
    page = Path("runs/report.html").read_text(encoding="utf-8")
    assert f"<td>corridor.txt</td><td>none</td><td>1</td><td>{score:.2f}</td>" in page


def test_a_sweep_keeps_it_beside_the_run_of_todays_defaults():
    before = contents(RUN)
    assert main(SWEEP.split()) == 0
    assert contents(RUN) == before
    summary = pd.read_csv("runs/summary.csv").set_index("run")
    assert (summary.ent_wt[RUN.name], sorted(summary.ent_wt)) == (0.1, [0, 0.1])


@pytest.mark.parametrize("command", ["status", "plot", "report"])
@pytest.mark.parametrize(
    ("version", "message"), [(3, "version 3; upgrade fqi"), ("2.0", "must be a whole number")]
)
def test_another_format_is_refused_and_left_as_it_is(command, version, message, capsys):
    (RUN / "result.json").write_text(json.dumps({"format_version": version, "outcome": "done"}))
    (RUN / "params.json").write_text("[]")
    before = contents(Path())
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {RUN}/result.json: ")
    assert message in line
    assert contents(Path()) == before
    for read in (fqi.load_results, analysis.draw_grid):
        with pytest.raises(ValueError, match=message):
            read(RUN)


@pytest.mark.parametrize("rerun", ["", "--rerun"])
def test_a_sweep_stops_before_a_run_of_a_newer_format(rerun, capsys):
    shutil.copytree(SAMPLES / "run_v2", newer := Path("runs/newer-0123456789"))
    (newer / "result.json").write_text(json.dumps({"format_version": 3}))
    before = contents(Path())
    assert main(f"{SWEEP} {rerun}".split()) == 2
    assert "version 3; upgrade fqi" in capsys.readouterr().err
    assert contents(Path()) == before


def test_version_2_is_read_and_reused(capsys):
    shutil.copytree(SAMPLES / "run_v2", "second/run-0123456789")
    results = fqi.load_results("second")
    assert results[["status", "ent_wt", "step"]].to_numpy().tolist() == [
        ["finished", 0, step] for step in (0, 1)
    ]
    assert main(f"{SWEEP} --out second".split()) == 0
    assert "Skipping 1 finished run" in capsys.readouterr().out
