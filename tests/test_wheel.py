"""The sdist, the wheel that is built from it, and the main job run from that wheel."""

import json
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from fqi.runs.job import source_digest

from builds import copy_of_checkout, run

pytestmark = pytest.mark.slow

PIP = sys.executable, "-m", "pip", "--quiet"


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_of_checkout(tmp_path_factory.mktemp("source") / "checkout")


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=source)
    (archive,) = folder.iterdir()
    return archive


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    (archive,) = folder.iterdir()
    return archive


def authored(source, *folders):
    """The files in these folders, without what a build has left there."""
    names = {f"{folder}/{name}" for folder in folders for name in files_in(source / folder)}
    return {name for name in names if not name.endswith((".so", ".pyc"))}


def test_the_sdist_has_all_that_building_and_testing_need(source, sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    folders = "fqi", "tests", "docs", "envs", "experiments", "plots", "benchmarks"
    written = {"PKG-INFO", "setup.cfg"} | authored(source, "fqi.egg-info")
    at_the_top = {
        *("CHANGELOG.md", "CITATION.cff", "LICENSE", "MANIFEST.in", "Makefile", "README.md"),
        *("constraints.txt", "mkdocs.yml", "pyproject.toml", "setup.py"),
    }
    assert names - written == authored(source, *folders) | at_the_top


def test_the_wheel_has_the_package_and_its_types_but_no_kernel_source(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if name.partition("/")[0].endswith(".dist-info")}
    package, suffix = authored(source, "fqi"), sysconfig.get_config_var("EXT_SUFFIX")
    kernels = {name for name in package if name.endswith((".pyx", ".pxd", ".hpp"))}
    modules = [name.removesuffix(".pyx") for name in kernels if name.endswith(".pyx")]
    assert names - metadata == package - kernels | {module + suffix for module in modules}
    assert {"fqi/py.typed", *(module + ".pyi" for module in modules)} <= names
    assert any(name.endswith("/licenses/LICENSE") for name in metadata)


def test_the_main_job_runs_from_the_wheel(wheel, in_tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home, python = in_tmp_path / "venv", in_tmp_path / "venv/bin/python"
    venv.create(home, symlinks=True)
    run(*PIP, "--python", python, "install", "--no-deps", wheel, cwd=in_tmp_path)
    # The dependencies are borrowed. Their folder comes last, and its own .pth files are not read.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import sys, fqi; assert fqi.__file__.startswith(sys.prefix), fqi.__file__"
    run(python, "-c", where, cwd=in_tmp_path)

    job = "sweep", "--wscheme", "robust_adversarial", "--iterations", "3"
    run(home / "bin/fqi", *job, cwd=in_tmp_path)
    results = [json.loads(path.read_text()) for path in Path("runs").glob("*/result.json")]
    made_by = [(each["status"], each["backend"], each["source_digest"]) for each in results]
    assert made_by == [("finished", "fused", source_digest())] * 9
    assert {"summary.csv", "returns.png"} <= files_in(Path("runs"))
