"""The kernels' own tests, on builds other than the usual one. A warning fails the build."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from fqi import _core

from builds import rebuilt, run
from examples import ROOT

pytestmark = pytest.mark.slow

WITHOUT_TORCH = ["tests/test_dp.py", "tests/test_known_answers.py", "tests/test_solving.py"]
KERNEL_TESTS = [
    *WITHOUT_TORCH,
    "tests/core",
    "tests/deep/test_replay.py",
    "tests/fitted/test_data.py",
    "tests/fitted/test_weighting.py",
    "tests/test_any_arrays.py",
]
STRICT = "-Wall -Werror"
AARCH64 = ROOT / "build" / "aarch64"


def needs(*programs):
    missing = [str(program) for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def pass_tests(checkout, *arguments, python=sys.executable, **environment):
    # A crash would take with it whatever pytest had captured from the file descriptors.
    command = python, "-m", "pytest", "-q", "--capture=sys", *arguments
    run(*command, cwd=checkout, PYTHONPATH=str(checkout), **environment)


def asked(compiler, question):
    return subprocess.check_output([compiler, question], text=True).strip()


@needs("clang++")
def test_clang(tmp_path):
    """With Clang's own standard library where it is installed, since macOS has no other."""
    has_its_own = asked("clang++", "-print-file-name=libc++.so") != "libc++.so"
    flags = STRICT + " -stdlib=libc++" * has_its_own
    pass_tests(rebuilt(tmp_path, CXX="clang++", CXXFLAGS=flags), *KERNEL_TESTS)


@needs("g++")
@pytest.mark.skipif(sys.platform != "linux", reason="loads the sanitizers through LD_PRELOAD")
def test_sanitizers(tmp_path):
    checks = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    checkout = rebuilt(tmp_path, CXX="g++", CXXFLAGS=f"{checks} -g1 -D_GLIBCXX_ASSERTIONS")
    # Python links to neither, and ASan must find the C++ library at once to follow exceptions.
    libraries = [asked("g++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")]
    pass_tests(
        checkout,
        *KERNEL_TESTS,
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",  # Python frees little at exit
        UBSAN_OPTIONS="print_stacktrace=1",
    )


FIT = """
import sys, fqi, numpy as np
settings = [
    fqi.Settings(
        env=env, arch=arch, optimizer=optimizer, data=data, backend="fused", wscheme="uniform",
        iterations=1, stop="none", max_project_steps=10,
    )
    for env in ("cliffwalk", "garnet(states=37, actions=7)")
    for arch in ("tabular", "linear", "5x19", "64x64", "33x3x81")
    for optimizer, data in (("adam", "exact"), ("sgd", "replay"))
]
np.save(sys.argv[1], np.concatenate([fqi.run(each).q.ravel() for each in settings]))
"""


@needs("aarch64-linux-gnu-g++", "qemu-aarch64", AARCH64 / "python")
def test_aarch64(tmp_path):
    """`make test-aarch64` fetches the emulated Python. It has no torch, so its networks are
    compared with this machine's, which test_fused.py compares with torch's."""
    python, headers = AARCH64 / "python", AARCH64 / "usr" / "include"
    checkout = rebuilt(
        tmp_path,
        CXX="aarch64-linux-gnu-g++",
        CXXFLAGS=f"{STRICT} -I{headers}/python3 -idirafter {headers}",
        SETUPTOOLS_EXT_SUFFIX=".so",
    )
    pass_tests(checkout, *WITHOUT_TORCH, python=python)
    for interpreter, folder, name in (python, checkout, "there"), (sys.executable, ROOT, "here"):
        run(interpreter, "-c", FIT, tmp_path / name, cwd=folder)
    there, here = np.load(tmp_path / "there.npy"), np.load(tmp_path / "here.npy")
    np.testing.assert_allclose(there, here, atol=1e-4, equal_nan=False)


@pytest.mark.skipif(_core.simd.SUPPORTED[-1] != "avx2", reason="for CPUs with AVX2 only")
def test_the_widest_kernels_on_a_narrower_cpu(tmp_path):
    """The compiler splits each 512-bit vector in two, and the AVX-512 path's own code runs."""
    pass_tests(rebuilt(tmp_path, CPPFLAGS="-DFQI_WIDEST_ISA='\"avx2\"'"), "-k", "avx512")
