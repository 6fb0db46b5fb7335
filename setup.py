"""Compile every ``.pyx`` under ``layoutmath/`` to the extension module of the same name."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# LAYOUTMATH_DEBUG=1 restores Cython's own index checks and leaves the optimisation level to CFLAGS.
DEBUG = os.environ.get("LAYOUTMATH_DEBUG") == "1"
JOBS = os.cpu_count() or 1


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[".", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        # gcc only vectorises at -O3. Contracting a*b+c would make results depend on the CPU.
        extra_compile_args=["-ffp-contract=off", *([] if DEBUG else ["-O3", "-g0"])],
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("layoutmath").rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "annotation_typing": False,
            "auto_pickle": False,
            "autotestdict": False,
            "boundscheck": DEBUG,
            "wraparound": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": JOBS}},
)
