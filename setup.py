"""Declares the compiled extensions. The metadata is in pyproject.toml."""

import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("fqi/_core")
SOURCES = runpy.run_path(str(CORE / "sources.py"))

# No -march: each kernel is compiled for several instruction sets and chosen at run time.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-pthread"]

extensions = [
    Extension(
        f"fqi._core.{path.stem}",
        [str(path)],
        language="c++",
        include_dirs=[str(CORE)],
        depends=[str(source) for source in SOURCES["kernel_sources"](CORE)],
        define_macros=[("FQI_SOURCE_DIGEST", f'"{SOURCES["kernel_digest"](CORE)}"')],
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
    )
    for path in sorted(CORE.glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False},
    ),
    options={"build_ext": {"parallel": len(extensions)}},
)
