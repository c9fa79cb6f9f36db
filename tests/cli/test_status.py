"""`fqi status`, `--dry-run` and `--shard`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fqi.cli import main
from fqi.runs.fitted import plan_jobs
from fqi.runs.job import locking
from fqi.runs.sweep import Shard

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SWEEP = "sweep --env cliffwalk --iterations 1 --workers 1"


def write_run(folder, status=None, error=None):
    folder.mkdir(parents=True)
    (folder / "params.json").write_text('{"env": "e", "wscheme": "w"}')
    if status:
        (folder / "result.json").write_text(json.dumps({"status": status, "error": error}))


def jobs(**values):
    return plan_jobs({"env": ["cliffwalk"], "iterations": [1]} | values, Path("runs"))


def test_status_lists_each_kind(capsys):
    write_run(Path("runs/a"), "finished")
    write_run(Path("runs/b"), "diverged")
    for name in "cd":
        write_run(Path("runs", name), "failed", "KeyError:\n'x'")
    for name in "ef":
        write_run(Path("runs", name))
    Path("runs/e/progress.csv").write_text("step\n0\n1\n2")
    with locking(Path("runs/f")):
        assert main(["status", "runs"]) == 0
    assert capsys.readouterr().out.split("\n\n") == [
        "runs: 1 finished, 1 diverged, 2 failed, 1 unfinished, 1 running",
        "finished\n  a",
        "diverged\n  b",
        "failed\n  KeyError: 'x' (2)\n    c\n    d",
        "unfinished\n  e  rows: 2",
        "running\n  f  rows: 0\n",
    ]


def test_status_fits_a_screen_and_still_shows_a_rare_error(capsys):
    for i in range(2000):
        error = "rare" if i == 1999 else "common"
        write_run(Path(f"runs/run{i:04}"), *(("failed", error) if i % 2 else ("finished",)))
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert len(out.splitlines()) < 30
    assert "common (999)" in out
    assert "rare (1)\n    run1999\n  and 994 more" in out
    assert main(["status", "--verbose"]) == 0
    assert capsys.readouterr().out.count("  run") == 2000


def test_a_dry_run_counts_and_writes_nothing(capsys):
    command = f"{SWEEP} --seed 0 1 2 3 4 --dry-run".split()
    assert main(command) == 0
    assert "5 not started\nWould make 5 runs" in capsys.readouterr().out
    assert not list(Path().iterdir())
    for job, status in zip(
        jobs(seed=range(4)), ["finished", "diverged", "failed", None], strict=True
    ):
        write_run(job.folder, status)
        (job.folder / "params.json").write_text(json.dumps(job.params))
    before = set(Path().rglob("*"))
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "1 finished, 1 diverged, 1 failed, 1 unfinished, 1 not started",
        "Would make 3 runs",
    ]
    assert main([*command, "--rerun"]) == 0
    assert "Would make 5 runs" in capsys.readouterr().out
    assert set(Path().rglob("*")) == before


def test_shards_are_an_even_partition_in_any_order_of_the_flags():
    def shards(planned):
        return [{job.folder for job in Shard(i, 4).select(planned)} for i in range(4)]

    planned = jobs(seed=range(5), lr=[0.1, 0.2])
    assert [len(shard) for shard in shards(planned)] == [3, 3, 2, 2]
    assert set().union(*shards(planned)) == {job.folder for job in planned}
    assert shards(jobs(lr=[0.2, 0.1], seed=[4, 3, 2, 1, 0])) == shards(planned)


def test_a_shard_keeps_its_runs_whatever_is_done(capsys):
    for shard, seeds in (("1/2", "1"), ("1/2", "1"), ("7/8", "1"), ("0/2", "012")):
        assert main(f"{SWEEP} --shard {shard}".split()) == 0
        made = sorted(Path("runs").glob("*/result.json"))
        assert "".join(path.parent.name.partition("seed")[2][0] for path in made) == seeds
    assert "Shard 7/8 has 0 of them" in capsys.readouterr().out
    assert not Path("runs/summary.csv").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("status nowhere", "there is no such folder"),
        ("status .", ". holds no runs"),
        ("sweep --shard 4/4", "with i from 0 to n - 1"),
        ("sweep --shard /4", "shard must be i/n"),
        ("sweep --scheduler slrum", "tls://HOST:PORT or slurm, not 'slrum'"),
        ("sweep a.toml", "write --config a.toml"),
    ],
)
def test_bad_input(command, message, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fqi", "sweep", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "fqi.runs.sweep" in imported
    assert not imported & {"dask", "distributed", "pandas", "torch"}
