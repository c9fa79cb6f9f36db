"""Sweeps that are interrupted, killed, short of room, or run side by side."""

import errno
import fcntl
import os
import resource
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import fqi
from fqi.cli import main
from fqi.runs import pool
from fqi.runs.fitted import plan_jobs
from fqi.runs.job import Job, Outcome

from watching import (
    HELD,
    SCHEME,
    Counting,
    held_processes,
    is_gone,
    launch,
    started_seeds,
    statuses,
    untimed,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@contextmanager
def holding(flags=""):
    """A sweep that has finished seed 0, and waits in the middle of seed 1."""
    Path("my.py").write_text(SCHEME)
    with launch(f"{HELD} {flags}") as sweep:
        try:
            sweep.descendants = held_processes()
            yield sweep
        finally:
            sweep.kill()


def ending(sweep):
    """The sweep's output, once nothing is left of it."""
    output = sweep.communicate(timeout=60)[0]
    wait_until(lambda: all(map(is_gone, sweep.descendants)))
    assert "Traceback" not in output
    return output


def assert_resumes(capsys):
    assert main(HELD.split()) == 0
    assert "Skipping 1 finished run" in capsys.readouterr().out
    assert started_seeds() == [0, 1, 1, 2]
    values = {"env": ["cliffwalk"], "arch": ["4"], "wscheme": ["my.py:waiting"], "iterations": [5]}
    Path("whole").mkdir()
    for job in plan_jobs(values | {"seed": range(3)}, Path("whole")):
        job.perform(lambda row: None, rerun=False)
    assert untimed("runs").equals(untimed("whole"))


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_stopped_sweep_leaves_no_process_and_resumes(number, code, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with holding() as sweep:
        os.killpg(sweep.pid, number)
        ending(sweep)
    assert sweep.returncode == code
    assert statuses() == ["finished", "unfinished"]
    (folder,) = Path("runs").glob("*seed1*")
    with (folder / "progress.csv").open("a") as log:
        log.write("2,0.1")  # as if it had been cut off in mid-row
    (folder / ".1234.partial").touch()
    assert_resumes(capsys)
    assert not list(folder.glob(".*.partial"))


def test_a_killed_worker_fails_only_its_run(capsys):
    with holding("--shard 0/1") as sweep:
        sweep.descendants[0].kill()
        assert "its worker died (Killed" in ending(sweep)
    assert sweep.returncode == 1
    assert statuses() == ["finished", "failed", "finished"]
    assert main(HELD.split()) == 0
    assert started_seeds() == [0, 1, 2, 1]


def test_two_sweeps_share_a_folder_and_see_each_other(capsys):
    with holding():
        assert main([*HELD.split(), "--dry-run"]) == 0
        assert "0 unfinished, 1 running, 1 not started" in capsys.readouterr().out
        assert main(HELD.split()) == 0
        assert "Another sweep took 1 run" in capsys.readouterr().out
        assert main(["status"]) == 0
        assert (
            "2 finished, 0 diverged, 0 failed, 0 unfinished, 1 running" in capsys.readouterr().out
        )
    assert started_seeds() == [0, 1, 2]


def test_ctrl_z_holds_the_workers_too():
    with holding() as sweep:
        everyone = [psutil.Process(sweep.pid), *sweep.descendants]
        sweep.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in everyone))
        sweep.send_signal(signal.SIGCONT)
        wait_until(lambda: sweep.descendants[1].status() != psutil.STATUS_STOPPED)


def test_a_full_disk_stops_the_sweep_and_loses_nothing():
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    command = "sweep --env cliffwalk --arch 4 --iterations 5 --workers 1 --seed 0"
    assert main(command.split()) == 0
    before = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    for flags in ("1 2", "--rerun"):
        sweep = launch(f"{command} {flags}", preexec_fn=fill_up)
        output = sweep.communicate(timeout=60)[0]
        assert sweep.returncode == 1
        assert output.splitlines()[-1].startswith("error: no room in runs (File too large), with")
        assert statuses() == ["finished", "unfinished"]  # seed 2 was never started
        assert {path: path.read_bytes() for path in before} == before
    assert main([*command.split(), "1", "2"]) == 0
    assert statuses() == ["finished"] * 3
    assert list(fqi.load_results("runs").step) == [0, 1, 2, 3, 4] * 3


def test_a_full_disk_behind_another_error_is_no_failure_of_the_run():
    def on_row(row):
        try:
            raise OSError(errno.ENOSPC, "No space")
        except OSError as error:
            raise ValueError("as a plugin's errors are wrapped") from error

    assert Job(Counting(1), Path("run"), {}).perform(on_row, rerun=False).status == "no room"
    assert statuses(".") == ["unfinished"]


def test_a_rerun_replaces_a_finished_run_only_once_it_is_finished_too():
    def files():
        return {str(path): path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    def interrupt(row):
        raise KeyboardInterrupt

    assert Job(Counting(1), Path("run"), {}).perform(print, rerun=False) == Outcome("finished")
    names = files().keys()
    Path("run/resume.pt").touch()
    before, again = files(), Job(Counting(2), Path("run"), {})
    with pytest.raises(KeyboardInterrupt):
        again.perform(interrupt, rerun=True)
    assert "earlier run is kept" in again.perform(lambda row: 1 / 0, rerun=True).error
    assert again.record_death("its worker died").status == "failed"
    assert files().items() >= before.items()
    assert again.perform(print, rerun=True) == Outcome("finished")
    assert files().keys() == names
    assert Path("run/deep/checkpoint").read_text() == "from0 from0 "


def test_a_look_at_the_status_costs_no_run():
    Path("run").mkdir()
    with Path("run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        (release := threading.Timer(0.1, fcntl.flock, [lock, fcntl.LOCK_UN])).start()
        assert Job(Counting(1), Path("run"), {}).perform(print, rerun=False).status == "finished"
        release.join()


@pytest.mark.parametrize(
    ("runs", "workers", "cores"), [(1, 1, 1), (1, 3, 3), (1, 9, 4), (2, 4, 2), (3, 2, 1)]
)
def test_runs_share_the_cores_that_would_be_idle(runs, workers, cores, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 4)
    jobs, messages = [Job(Counting(1), Path(f"run{i}"), {}) for i in range(runs)], []
    pool.run_jobs(jobs, lambda job, message: messages.append(message), workers=workers, rerun=False)
    assert [row["cores"] for row in messages if isinstance(row, dict)] == [cores] * runs
