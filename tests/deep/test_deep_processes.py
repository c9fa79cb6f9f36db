"""Real processes: what they are given, and how they end."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from fqi import deep
from fqi.cli import main

from agents import Counting, corridor, untimed
from watching import is_gone, launch, wait_until

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# Each process notes what it has at its first step. The first to make 20 steps meets its fate.
ENV = """
import ctypes, json, os, pathlib, subprocess
import gymnasium, numpy as np, torch

class Fated(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(1000)

    def __init__(self, fate=None):
        self.fate, self.actions = fate, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        self.actions.append(int(action))
        if len(self.actions) == 3:
            draws = [self.np_random.random(), torch.rand(1).item(), str(self.actions)]
            note = {"pid": os.getpid(), "threads": torch.get_num_threads(), "draws": draws}
            pathlib.Path(f"{os.getpid()}.new").write_text(json.dumps(note))
            os.rename(f"{os.getpid()}.new", f"{os.getpid()}.note")
        if len(self.actions) == 20 and self.fate:
            try:
                os.mkdir("struck")
            except FileExistsError:
                pass
            else:
                getattr(self, self.fate)()
        return np.float32([0]), 1, len(self.actions) % 5 == 0, False, {}

    def fail(self):
        raise KeyError("no such lever")

    def die(self):
        os.kill(os.getpid(), 9)

    def hang(self):
        pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        os.rename("child", "held")
        ctypes.PyDLL(None).sleep(100)

    def close(self):
        if self.actions:
            pathlib.Path(f"{os.getpid()}.closed").touch()
"""
SMALL = {"arch": "4", "num_envs": 1, "processes": 2, "eval_episodes": 0}
ENDLESS = "--arch 4 --num-envs 1 --processes 2 --steps 100000000"


@pytest.fixture(autouse=True)
def plugin(in_tmp_path):
    Path("my.py").write_text(ENV)


@pytest.fixture
def no_child_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, which their children would inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def notes():
    return [json.loads(path.read_text()) for path in Path().glob("*.note")]


@pytest.mark.usefixtures("no_child_is_left")
def test_each_process_has_one_thread_and_its_own_random_numbers_and_closes_its_envs():
    log = deep.run("a3c", env="my.py:Fated", **SMALL, steps=600, micro_batch_size=5).progress
    first, second = notes()
    assert first["threads"] == second["threads"] == 1
    assert all(a != b for a, b in zip(first["draws"], second["draws"], strict=True))
    assert len(list(Path().glob("*.closed"))) == 2
    last = log.iloc[-1]
    assert last.returns == last.returns_process_0 == last.returns_process_1 == 5
    assert last.episodes == pytest.approx(last.env_steps / 5, abs=2)


@pytest.mark.usefixtures("no_child_is_left")
@pytest.mark.parametrize(
    ("agent", "processes", "fate", "message"),
    [
        ("a3c-grad", 2, "fail", r"(?s)process \d raised KeyError: 'no such lever'.*my.py.*in fail"),
        ("elastic", 1, "die", r"process \d died \(Killed"),
    ],
)
def test_a_process_that_fails_or_dies_fails_the_run(agent, processes, fate, message):
    settings = SMALL | {"env": f"my.py:Fated(fate='{fate}')", "processes": processes}
    with pytest.raises(RuntimeError, match=message):
        deep.run(agent, **settings, steps=10**8)


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "message"), [("fail", "no such lever"), ("die", "died (Killed")])
def test_the_command_records_the_error_of_a_process(fate, message):
    assert main(["deep", "a3c", "--env", f"my.py:Fated(fate='{fate}')", *ENDLESS.split()]) == 1
    (path,) = Path("runs").glob("*/result.json")
    result = json.loads(path.read_text())
    assert result["status"] == "failed"
    assert message in result["error"]
    assert not any(psutil.pid_exists(note["pid"]) for note in notes())


def from_the_command_line():
    return launch(f"deep elastic --env \"my.py:Fated(fate='hang')\" {ENDLESS}")


def from_python():
    settings = SMALL | {"env": "my.py:Fated(fate='hang')", "steps": 10**8}
    script = f"import fqi.deep; fqi.deep.run('elastic', **{settings})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes)


@pytest.mark.parametrize(
    ("start", "number"),
    [
        (from_python, signal.SIGINT),
        pytest.param(from_python, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(from_the_command_line, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(from_the_command_line, signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("interruptible")
def test_nothing_outlives_the_parent(start, number):
    """One process is stuck with the GIL held, and has a child. The other plays on."""
    with start() as parent:
        try:
            wait_until(lambda: Path("held").exists() and len(notes()) == 2)
            family = psutil.Process(parent.pid).children(recursive=True)
            known = {int(Path("held").read_text()), *(note["pid"] for note in notes())}
            assert known <= {each.pid for each in family}
            parent.send_signal(number)
            output, _ = parent.communicate(timeout=60)
        finally:
            parent.kill()
    assert parent.returncode in (-number, 128 + number), output
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.usefixtures("no_child_is_left")
def test_an_env_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"env and arch must go to other processes: .*lock"):
        deep.run("elastic", env=lambda: lock and Counting(3), **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["a3c", "a3c-grad", "elastic"])
def test_one_process_gives_the_same_log_each_time(agent):
    settings = SMALL | {"env": lambda: corridor(), "processes": 1, "steps": 600}
    first, second = (untimed(deep.run(agent, **settings).progress) for _ in range(2))
    assert first.equals(second)
