"""Sweeps that are interrupted, killed, or run side by side."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fqi

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SCHEME = """
import os, pathlib, time

def waiting(ctx):
    if ctx.iteration == 0:
        with open("starts", "a") as starts:
            print(ctx.settings.seed, os.getpid(), os.environ["OMP_NUM_THREADS"], file=starts)
    if ctx.settings.seed == 1 and ctx.iteration == 2:
        pathlib.Path("waiting").touch()
        for _ in range(3000):
            if pathlib.Path("go").exists():
                break
            time.sleep(0.02)
    return ctx.data_distribution
"""


def start():
    Path("my.py").write_text(SCHEME)
    flags = "sweep --env cliffwalk --arch 4 --wscheme my.py:waiting --iterations 5 --workers 1"
    command = [sys.executable, "-m", "fqi", *flags.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, start_new_session=True, **pipes)


@pytest.fixture
def held_sweep():
    """A sweep that has finished seed 0, and waits in the middle of seed 1."""
    with start() as sweep:
        deadline = time.monotonic() + 60
        while not Path("waiting").exists():
            assert sweep.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        yield sweep
        Path("go").touch()


def starts():
    return [tuple(map(int, line.split())) for line in Path("starts").read_text().splitlines()]


def statuses():
    return list(fqi.load_results("runs").groupby("seed").status.first())


def assert_resumes():
    assert statuses() == ["finished", "unfinished"]
    Path("go").touch()
    assert "Skipping 1 finished run" in start().communicate(timeout=60)[0]
    assert [seed for seed, *_ in starts()] == [0, 1, 1, 2]
    assert list(fqi.load_results("runs").step) == [0, 1, 2, 3, 4] * 3


def test_ctrl_c(held_sweep):
    os.killpg(held_sweep.pid, signal.SIGINT)
    output = held_sweep.communicate(timeout=60)[0]
    assert held_sweep.returncode == 130
    assert "Traceback" not in output
    with pytest.raises(ProcessLookupError):
        os.kill(starts()[0][1], 0)
    with next(Path("runs").glob("*seed1*/progress.csv")).open("a") as log:
        log.write("2,0.1")  # as if it had been cut off in mid-row
    assert_resumes()


def test_a_killed_parent_leaves_no_worker(held_sweep):
    held_sweep.kill()
    held_sweep.wait()
    Path("go").touch()
    assert "Traceback" not in held_sweep.communicate(timeout=60)[0]  # the worker holds the pipe
    assert_resumes()


def test_a_killed_worker_fails_only_its_run(held_sweep):
    os.kill(starts()[0][1], signal.SIGKILL)
    assert "its worker died" in held_sweep.communicate(timeout=60)[0]
    assert held_sweep.returncode == 1
    assert statuses() == ["finished", "failed", "finished"]


def test_two_sweeps_share_a_folder(held_sweep):
    assert "Another sweep took 1 run" in start().communicate(timeout=60)[0]
    Path("go").touch()
    held_sweep.communicate(timeout=60)
    assert statuses() == ["finished"] * 3
    assert [(seed, threads) for seed, _, threads in starts()] == [(0, 1), (1, 1), (2, 1)]
