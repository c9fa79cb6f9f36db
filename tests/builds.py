"""Copies of the checkout, to build in other ways without disturbing its own kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from examples import ROOT

_NOT_SOURCE = ".*", "*.egg-info", "__pycache__"
_OUTPUTS = {"build", "dist", "runs", "wheelhouse"}  # only at the top: fqi/runs is source


def copy_of_checkout(folder, *also_without):
    by_pattern = shutil.ignore_patterns(*_NOT_SOURCE, *also_without)

    def ignored(parent, names):
        outputs = _OUTPUTS if Path(parent) == ROOT else set()
        return by_pattern(parent, names) | outputs

    return shutil.copytree(ROOT, folder, ignore=ignored)


def run(*command, cwd, **environment):
    """Run a command that must succeed. What it prints becomes part of the test's output."""
    subprocess.run(command, cwd=cwd, env=os.environ | environment, check=True)


def rebuilt(tmp_path, **environment):
    """A copy whose kernels were compiled afresh, with these variables set."""
    checkout = copy_of_checkout(tmp_path / "checkout", "*.so")
    run(sys.executable, "setup.py", "-q", "build_ext", "--inplace", cwd=checkout, **environment)
    return checkout
