"""Importing, building and interrupting the compiled core."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fqi
from fqi import _core

from examples import ROOT


def python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "fqi", tmp_path / "fqi")
    return tmp_path


def test_an_unbuilt_checkout_says_how_to_build(checkout):
    for extension in checkout.glob("fqi/_core/*.so"):
        extension.unlink()
    result = python(ROOT / "experiments/fqi_sweep.py", PYTHONPATH=str(checkout))
    assert result.returncode == 1
    assert "not built" in result.stderr
    assert "make build" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_stale_checkout_says_how_to_build(checkout):
    assert python("-c", "import fqi", cwd=checkout).returncode == 0
    with (checkout / "fqi/_core/runtime/vector.hpp").open("a") as header:
        header.write("// edited\n")
    error = python("-c", "import fqi", cwd=checkout).stderr
    assert "built from other source" in error
    assert "make build" in error


def test_the_script_says_how_to_install():
    assert "make build" in python("-S", ROOT / "experiments/fqi_sweep.py").stderr


def test_fqi_simd_forces_a_path():
    program = "import fqi; print(fqi._core.simd.active())"
    assert python("-c", program, FQI_SIMD="baseline").stdout == "baseline\n"
    assert python("-c", program, FQI_SIMD="").stdout == _core.simd.SUPPORTED[-1] + "\n"
    assert "choose from baseline" in python("-c", program, FQI_SIMD="mmx").stderr


HELP_OF_EVERY_COMMAND = """
import contextlib, fqi.cli
for command in [*fqi.cli._COMMANDS, "deep play"]:
    with contextlib.suppress(SystemExit):
        fqi.cli.main([*command.split(), "--help"])
fqi.cli.main(['list'])"""


@pytest.mark.parametrize(
    ("program", "allowed"),
    [
        (HELP_OF_EVERY_COMMAND, []),
        ("import fqi; fqi.run(fqi.Settings(iterations=1, wscheme='online'))", ["scipy"]),
    ],
)
def test_heavy_libraries_load_only_when_needed(program, allowed):
    heavy = "{'torch', 'scipy', 'pandas', 'matplotlib', 'tabulate', 'tqdm'}"
    result = python("-c", f"{program}; import sys; print(sorted({heavy} & set(sys.modules)))")
    assert result.stdout.splitlines()[-1] == str(allowed)


@pytest.mark.parametrize(
    "endless",
    [
        lambda mdp: fqi.backup(mdp, mdp.rewards, steps=10**9),
        lambda mdp: fqi.run(fqi.Settings(env=mdp, stop="none", max_project_steps=10**9)),
    ],
)
def test_a_signal_interrupts_a_long_kernel(endless):
    def interrupt(*_):
        raise TimeoutError

    mdp = fqi.load_mdp("grid16randomobs")
    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(TimeoutError):
        endless(mdp)
    signal.signal(signal.SIGALRM, before)


def test_threads_may_share_an_mdp():
    mdp = fqi.load_mdp("grid64onehot")
    errors = np.random.default_rng(0).random((8, *mdp.rewards.shape))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda error: fqi.solve_adversary(mdp, error).q, errors))
    np.testing.assert_array_equal(together, [fqi.solve_adversary(mdp, e).q for e in errors])
