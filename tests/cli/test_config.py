"""Flags in a TOML file."""

import dataclasses
import shlex
from pathlib import Path

import pytest

from fqi.cli import main
from fqi.cli.flags import Parser
from fqi.cli.sweeps import add_options
from fqi.fitted import Settings

from examples import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def parse(text, flags="", settings=Settings):
    Path("study").mkdir(exist_ok=True)
    Path("study/a.toml").write_bytes(text.encode())
    parser = Parser("sweep", None)
    add_options(parser)
    parser.add_settings(dataclasses.fields(settings), {})
    return vars(parser.parse(shlex.split(f"--config study/a.toml {flags}")))


def test_a_file_says_what_flags_say():
    lines = ["\ufeffent-wt = [0, 1e-2]", "n_steps = 2", "arch = 64", "weight_states_only = true"]
    lines += ["discount = ['none', '0.9']  # a comment", "workers = 3", "shard = '1/2'"]
    flags = "--ent-wt 0 0.01 --n-steps 2 --arch 64 --weight-states-only --discount none 0.9"
    assert parse("\r\n".join(lines)) == parse("n_steps = 9", f"{flags} --workers 3 --shard 1/2")


def test_flags_override_the_file():
    values = parse("seed = [1, 2]\nlr = 0.1\nout = 'there'\nworkers = 3", "--seed 7 --out runs")
    assert (values["seed"], values["lr"]) == ([7], [0.1])
    assert (values["out"], values["workers"]) == (Path("runs"), 3)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("my.py:f(file='a.csv')", "study/my.py:f(file='a.csv')"),
        ("../maze (1).TXT(noise=0.1)", "study/../maze (1).TXT(noise=0.1)"),
        ("/data/a.npz", "/data/a.npz"),
        ("~/a.npz", str(Path.home() / "a.npz")),
        ("~old/a.npz", "study/~old/a.npz"),
        ("best.pt", "study/best.pt"),
        ("lab.map:make", "lab.map:make"),
        ("gym:Lake-v1(file='a.txt')", "gym:Lake-v1(file='a.txt')"),
        ("cliffwalk", "cliffwalk"),
    ],
)
def test_paths_start_from_the_files_folder(name, meaning):
    values = parse(f'env = "{name}"\nout = "results"', "--data steps.csv")
    assert (values["env"], values["out"]) == ([meaning], Path("study/results"))
    assert values["data"] == ["steps.csv"]


def test_any_dataclass_can_be_read():
    @dataclasses.dataclass
    class Other:
        target_period: int = dataclasses.field(default=1, metadata={"help": "steps"})

    assert parse("target-period = [5, 6]", settings=Other)["target_period"] == [5, 6]


def test_the_example(capsys):
    assert main(["sweep", "--config", str(ROOT / "experiments/weighting.toml"), "--dry-run"]) == 0
    assert capsys.readouterr().out.startswith("36 runs in ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = 0.1\nenv = cliffwalk", "Invalid value (at line 2"),
        ("wshceme = 'pi'", "wshceme: unknown key 'wshceme'; did you mean 'wscheme'?"),
        ("lr = -1", "lr: lr must be a number above 0"),
        ("seed = '0 1'", "seed: '0 1' is not a number"),
        ("seed = true", "seed: 'True' is not a number"),
        ("seed = []", "seed: the list is empty"),
        ("seed = [[0, 1]]", "seed: a value is a number"),
        ("ent_wt = 0\nent-wt = 1", "ent-wt: it is given twice"),
        ("[sweep]\nseed = 1", "sweep: tables are not read"),
        ("out = ['a', 'b']", "out: it takes one value"),
        ("workers = 0", "workers: workers must be"),
        ("rerun = true", "rerun: give this on the command line"),
        ("env = 'caf\xe9'", "it is not UTF-8"),
        ("# empty", "it sets nothing"),
        (None, "No such file"),
    ],
)
def test_errors_name_the_file_and_the_place(text, message, capsys):
    if text is not None:
        Path("a.toml").write_bytes(text.encode("latin-1"))
    assert main(["sweep", "--config", "a.toml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: a.toml: {message}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wscheme = ['pi', 'unifrom']", "unknown wscheme 'unifrom'; did you mean 'uniform'?"),
        ("env = 'none.npz'", "study/none.npz: No such file"),
    ],
)
def test_a_name_in_a_file_is_checked_as_a_flags_is(text, message, capsys):
    Path("study").mkdir()
    Path("study/a.toml").write_text(text)
    assert main(["sweep", "--config", "study/a.toml"]) == 2
    assert capsys.readouterr().err.startswith(f"error: {message}")


def test_an_absurd_product_in_a_file_is_refused(capsys):
    many = list(range(1, 1001))
    Path("a.toml").write_text(f"seed = {many}\niterations = {many}\nn_steps = {many}")
    assert main(["sweep", "--config", "a.toml", "--dry-run"]) == 2
    assert "3,000,000,000 runs, and the limit is 100,000" in capsys.readouterr().err
