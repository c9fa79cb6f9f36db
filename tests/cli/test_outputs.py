"""No command replaces an input, a run's own file, or a file that it did not write."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

from fqi.analysis.saving import is_our_figure, write_figure
from fqi.cli import main

from folders import write_run

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SWEEP = "sweep --env maze.txt --arch 2 --iterations 2 --seed 0 --workers 1"
TABLE = "state,action,next_state,probability,reward\na,go,a,1,1\na,stay,a,1,0\n"


@pytest.fixture(autouse=True)
def _inputs(in_tmp_path):
    Path("maze.txt").write_text("SOR\n")
    write_run(Path("old"), [0, 1])


def fqi(command):
    return main(shlex.split(command))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(command, capsys):
    before = files()
    capsys.readouterr()
    assert fqi(command) == 2
    assert files() == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("solve maze.txt --out a.csv", "a.csv"),
        ("solve maze.txt --plot a.pdf", "a.pdf"),
        ("plot old --out a.svg", "a.svg"),
        ("plot old", "old/plot.png"),
        ("report old", "old/report.html"),
        (f"{SWEEP} --out .", "summary.csv"),
        (f"{SWEEP} --out old", "old/returns.png"),
    ],
)
def test_a_strangers_file_needs_the_flag_and_our_own_does_not(command, name, capsys):
    Path(name).write_text("run,state,my notes\n")
    line = refusal(command, capsys)
    assert f"{name} exists" in line
    assert "--overwrite" in line
    assert fqi(f"{command} --overwrite") == 0
    assert b"my notes" not in Path(name).read_bytes()
    assert fqi(command) == 0


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{SWEEP} --out .", "returns.png"),
        ("deep dqn --env maze.txt --out .", "summary.csv"),
        ("reproduce replay --out .", "quick/replay.csv"),
        ("reproduce replay --out .", "quick/replay.png"),
    ],
)
def test_a_dry_run_is_refused_too(command, name, capsys):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert f"{name} exists" in refusal(f"{command} --dry-run", capsys)


@pytest.mark.parametrize(
    "command",
    [
        "sweep --env summary.csv --out .",
        "sweep --env link.csv --out .",
        "sweep --env \"my.py:make(path='summary.csv')\" --out .",
        "solve summary.csv --out link.csv",
        "solve link.csv --out ./summary.csv",
        "solve hard.csv --out summary.csv",
    ],
)
def test_an_input_is_never_replaced(command, capsys, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("summary.csv").write_text(TABLE)
    Path("link.csv").symlink_to("summary.csv")
    Path("hard.csv").hardlink_to("summary.csv")
    Path("my.py").write_text("import fqi\ndef make(path):\n    return fqi.load_mdp(path)\n")
    assert "an input of this command" in refusal(f"{command} --overwrite", capsys)


def test_nor_is_a_runs_own_file_and_two_outputs_are_two_files(capsys):
    Path("link.csv").symlink_to("old/run000/progress.csv")
    for name in ("old/run000/progress.csv", "link.csv"):
        assert "a run's own file" in refusal(f"solve maze.txt --out {name} --overwrite", capsys)
    Path("b.png").symlink_to("b.csv")
    assert "are the same file" in refusal("solve maze.txt --out b.csv --plot b.png", capsys)


def test_a_folder_that_the_first_release_summed_up_takes_another_sweep(capsys):
    """Its figure has only matplotlib's name in it, as a user's own has."""
    Figure().savefig("old/returns.png", dpi=150)
    assert "returns.png exists" in refusal(f"{SWEEP} --out old", capsys)
    header = "run,env,wscheme,arch,seed,status,iterations_logged,returns,seconds,ent_wt,error"
    Path("old/summary.csv").write_text(f"{header}\n")
    assert fqi(f"{SWEEP} --out old") == 0
    assert len(pd.read_csv("old/summary.csv")) == 2
    Figure().savefig("old/returns.png", dpi=150)
    assert "returns.png exists" in refusal(f"{SWEEP} --out old", capsys)


@pytest.mark.parametrize("name", ["a.png", "a.pdf", "a.svg"])
def test_a_figure_is_ours_by_its_content(name):
    Figure().savefig(name)
    assert not is_our_figure(Path(name))
    write_figure(Figure(), name)
    assert is_our_figure(Path(name))
    Path(name).write_bytes(b"%PDF-1.5\n% a paper that includes it\n" + Path(name).read_bytes())
    assert not is_our_figure(Path(name))
