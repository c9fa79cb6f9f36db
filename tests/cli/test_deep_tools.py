"""`fqi deep probe`, `states`, `distill` and `mask`."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fqi import deep, load_mdp
from fqi.cli import main
from fqi.runs.deep import plan_deep_jobs

QUICK = {"arch": "8", "steps": 160, "horizon": 6, "eval_episodes": 0}


def fqi_deep(command):
    return main(["deep", *shlex.split(command)])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("actors")
    (folder / "runs").mkdir()
    (folder / "room.txt").write_text("S..\n..R\n")
    room = str(folder / "room.txt")
    values = QUICK | {"env": room, "n_steps": 5, "checkpoint_period_steps": 80}
    values = {name: [x] for name, x in values.items()} | {"seed": [1, 0]}
    for job in plan_deep_jobs("a2c", values | {"predict_frames": [True]}, folder / "runs"):
        job.folder.mkdir()
        assert job.perform(lambda row: None, rerun=False).error is None
    deep.run("empowerment", env=room, **QUICK).save(folder / "empowered.pt")
    deep.run("dqn", env=room, **QUICK).save(folder / "dqn.pt")
    deep.run("a2c", env="gym:CartPole-v1", **QUICK).save(folder / "pole.pt")
    deep.run("a2c", env="cliffwalk", arch="8", steps=1, eval_episodes=0).save(folder / "cliff.pt")
    assert fqi_deep(f"states {folder}/runs --out {folder}/states.npz --episodes 2") == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(made, in_tmp_path):
    shutil.copytree(made, in_tmp_path, dirs_exist_ok=True)


def test_a_state_set_has_the_games_of_each_run_in_order():
    parts = []
    for run in sorted(Path("runs").iterdir()):
        assert fqi_deep(f"play {run} --out one.npz --episodes 2 --epsilon 0.05 --overwrite") == 0
        with np.load("one.npz") as file:
            parts.append(file["actions"])
    with np.load("states.npz") as file:
        assert file["lengths"].tolist() == [6] * 4
        np.testing.assert_array_equal(file["actions"], np.concatenate(parts))


def test_probing_gives_a_row_for_each_checkpoint_and_the_same_again():
    command = "probe runs --states states.npz --epochs 1 --episodes 2"
    assert fqi_deep(f"{command} --out a.csv --plot a.png") == 0
    assert fqi_deep(f"{command} --out b.csv") == 0
    table = pd.read_csv("a.csv")
    assert table.equals(pd.read_csv("b.csv"))
    assert table.env_steps.tolist() == [80, 160] * 2
    columns = "entropy reward_variance prediction_error grad_variance value_error elbo"
    assert np.isfinite(table[columns.split()]).all(axis=None)
    with Image.open("a.png") as image:
        assert image.width > image.height


def test_a_film_has_a_frame_for_each_step():
    run = min(Path("runs").iterdir())
    assert fqi_deep(f"probe {run} --gif a.gif --states states.npz --epochs 1") == 0
    with Image.open("a.gif") as image:
        assert image.n_frames == 6


def test_an_actor_without_a_critic_has_no_columns_of_one():
    assert fqi_deep("probe empowered.pt --out a.csv --gif a.gif") == 0
    assert list(pd.read_csv("a.csv"))[2:-1] == ["reward_variance", "entropy"]


def test_a_student_is_a_checkpoint():
    assert fqi_deep("distill empowered.pt --states states.npz --arch 3 --out s.pt --epochs 2") == 0
    assert deep.load("s.pt").network[-1].in_features == 3


def test_masks_are_drawn_for_features():
    assert fqi_deep("states pole.pt --out pole.npz --episodes 1") == 0
    assert fqi_deep("mask pole.pt --states pole.npz --plot mask.svg --epochs 1") == 0
    assert "feature" in Path("mask.svg").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("probe dqn.pt", "dqn.pt: dqn has no softmax actor"),
        ("probe nothing", "nothing: No such file"),
        ("probe .", "holds no checkpoint"),
        ("probe runs --gif a.gif", "--gif films one run, not 2"),
        ("probe runs --episodes 1", "episodes must be a whole number of at least 2"),
        ("probe runs --out a.txt", "must end in .csv"),
        ("probe pole.pt --states states.npz", "states.npz: for this environment"),
        ("states runs", "required: --out"),
        ("mask empowered.pt --states states.npz --plot a.png", "no parts to mask"),
        ("distill empowered.pt --states states.npz --out empowered.pt", "an input of"),
        ("distill empowered.pt --states states.npz --out s.pt --arch cnn", "needs images"),
        ("distill empowered.pt --states states.npz --out s.pt --lr 0", "lr must be a number"),
    ],
)
def test_bad_input_gets_one_line(command, message, capsys):
    assert fqi_deep(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "command",
    [
        "play dqn.pt --out a.npz --gif a.gif",
        "states pole.pt --out a.npz",
        "distill empowered.pt --states states.npz --out a.pt --epochs 1",
    ],
)
def test_only_the_same_command_replaces_games_or_a_student_unasked(command, capsys):
    assert [fqi_deep(command), fqi_deep(command)] == [0, 0]
    assert fqi_deep(f"{command} --seed 5") == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert fqi_deep(f"{command} --seed 5 --overwrite") == 0


def test_a_probe_replaces_its_own_table():
    assert [fqi_deep(f"probe pole.pt --out a.csv --episodes {n}") for n in (2, 3)] == [0, 0]


def test_a_tool_spares_the_mdp_that_a_checkpoint_names_and_a_runs_files(capsys):
    load_mdp("cliffwalk").save("my.npz")
    deep.run("a2c", env="my.npz", arch="8", steps=1, eval_episodes=0).save("mine.pt")
    run = min(Path("runs").iterdir())
    best = next(run.glob("checkpoints/best-*.pt"))
    for command, path, message in [
        ("play mine.pt", Path("my.npz"), "an input of this command"),
        (f"probe {run}", run / "progress.csv", "a run's own file"),
        ("distill empowered.pt --states states.npz", best, "a run's own file"),
    ]:
        before = path.read_bytes()
        assert fqi_deep(f"{command} --out {path} --overwrite") == 2
        assert message in capsys.readouterr().err
        assert path.read_bytes() == before


def test_experts_of_different_problems_make_no_state_set(capsys):
    Path("runs/other/checkpoints").mkdir(parents=True)
    Path("cliff.pt").rename("runs/other/checkpoints/step-0000000001.pt")
    assert fqi_deep("states runs --out a.npz") == 2
    assert "differ in their observations or actions" in capsys.readouterr().err
