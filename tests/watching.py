"""Sweeps that a test can hold still, and ways to see what their processes do."""

import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import fqi
from fqi.run_folder import read_result

# Seed 1 starts a child in its third iteration, and then sleeps with the GIL held.
SCHEME = """
import ctypes, os, pathlib, subprocess

HERE = pathlib.Path(__file__).parent

def waiting(ctx):
    if ctx.iteration == 0:
        with open(HERE / "starts", "a") as starts:
            print(ctx.settings.seed, os.environ["OMP_NUM_THREADS"], file=starts)
    if ctx.settings.seed == 1 and ctx.iteration == 2 and not (HERE / "held").exists():
        child = subprocess.Popen(["sleep", "100"], close_fds=False)
        (HERE / "pids").write_text(f"{os.getpid()} {child.pid}")
        (HERE / "pids").rename(HERE / "held")
        ctypes.PyDLL(None).sleep(100)
    return ctx.rng.random(ctx.q.shape)
"""
HELD = "sweep --env cliffwalk --arch 4 --wscheme my.py:waiting --iterations 5 --workers 1"


def launch(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    arguments = [sys.executable, "-m", "fqi", *shlex.split(command)]
    return subprocess.Popen(arguments, start_new_session=True, **pipes, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def held_processes():
    """The worker of seed 1 and its child, once it is held."""
    wait_until(Path("held").exists)
    return [psutil.Process(int(pid)) for pid in Path("held").read_text().split()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def started_seeds():
    seeds, threads = zip(*map(str.split, Path("starts").read_text().splitlines()), strict=True)
    assert set(threads) == {"1"}
    return list(map(int, seeds))


def statuses(out="runs"):
    return [read_result(path.parent)["status"] for path in sorted(Path(out).glob("*/params.json"))]


def untimed(out):
    return fqi.load_results(out).filter(regex="^(?!.*(time|second))")


@dataclass(frozen=True)
class Counting:
    """A task that resumes: it counts to `length` in a checkpoint, and may crash after each step."""

    length: int
    crashes: bool = False
    ballast_bytes: int = 0
    backend, device, packages = "numpy", "cpu", ()
    parts = ()

    def position(self, row):
        return row["count"]

    def run(self, folder, on_row, *, rerun, cores):
        checkpoint = folder / "deep" / "checkpoint"
        checkpoint.parent.mkdir(exist_ok=True)
        start = len(checkpoint.read_text().split()) if checkpoint.exists() and not rerun else 0
        earlier = checkpoint.read_text() if start else ""
        (folder / "ballast").write_bytes(bytes(self.ballast_bytes))
        (folder / "unfinished").touch()
        (folder / "progress.csv").touch()
        for count in range(start + 1, self.length + 1):
            checkpoint.write_text(earlier + f"from{start} " * (count - start))
            on_row({"count": count, "cores": cores})
            if self.crashes:
                psutil.Process().kill()
        (folder / "unfinished").unlink()
        return "finished"
