"""Compile every ``.pyx`` under ``layoutmath/`` to the extension module of the same name."""

import os
import re
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# LAYOUTMATH_DEBUG=1 restores Cython's own index checks and leaves the optimisation level to CFLAGS.
DEBUG = os.environ.get("LAYOUTMATH_DEBUG") == "1"
JOBS = min(os.cpu_count() or 1, 16)
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "autotestdict": False,
    "boundscheck": DEBUG,
    "wraparound": False,
    "cdivision": True,
    "show_performance_hints": not DEBUG,  # each index check would be one
}
# Cython generates this module. It holds the support code that would otherwise be compiled into each of the others.
RUNTIME = Path("layoutmath/core/_cython_runtime.c")


def module_name(source: Path) -> str:
    return ".".join(source.with_suffix("").parts)


def extension(source: Path) -> Extension:
    level = "-O3" if source.parent.name == "kernels" else "-O2"  # gcc only vectorises at -O3, which compiles slowly
    return Extension(
        module_name(source),
        [str(source)],
        include_dirs=[".", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        # Contracting a*b+c would make results depend on the CPU.
        extra_compile_args=["-ffp-contract=off", *([] if DEBUG else [level, "-g0"])],
    )


def headers(source: Path) -> set[Path]:
    """Those of ours that a C file includes, at any depth. Cython sees only the first level."""
    found, unread = set(), [source]
    while unread:
        path = unread.pop()
        for name in re.findall(r'#[ \t]*include[ \t]*"(.+?)"', path.read_text(encoding="utf-8")):
            new = {header for header in (Path(name), path.parent / name) if header.is_file()} - found
            found |= new
            unread += new
    return found


class BuildExtensions(build_ext):
    """Runs Cython as a part of the build, so that making an sdist or reading the metadata does not wait for it."""

    def build_extensions(self) -> None:
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            shared_utility_qualified_name=module_name(RUNTIME),
            nthreads=self.parallel,
        )
        sources = {module.name: module.sources for module in translated}
        for module in self.extensions:
            module.sources = sources[module.name]
            module.depends = sorted(map(str, headers(Path(module.sources[0]))))
        # The longest first, so that no core is left alone with one at the end. The kernels are in headers.
        self.extensions.sort(key=lambda module: (len(module.depends), os.path.getsize(module.sources[0])), reverse=True)
        super().build_extensions()


if __name__ == "__main__":  # Cython's workers import this file again wherever they are not forked, as on macOS
    setup(
        ext_modules=[extension(source) for source in (RUNTIME, *sorted(Path("layoutmath").rglob("*.pyx")))],
        cmdclass={"build_ext": BuildExtensions},
        options={"build_ext": {"parallel": JOBS}},
    )
