"""Builds the C++ kernel, and names the packages. Everything else is in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

# Fused multiply-adds round differently from one processor to the next, and plans must not.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]

kernel = Pybind11Extension(
    "planner.solvers.search._kernel",
    ["planner/solvers/search/kernel/module.cpp"],
    depends=sorted(glob("planner/solvers/search/kernel/*.h")),
    cxx_std=17,
    extra_compile_args=FLAGS,
)
# Many projects have a `cli` folder, which an installed package of that name would hide.
FOLDERS = {
    "planner": "planner",
    "planner.sample_graphs": "sample_graphs",
    "recompute_cli": "cli",
    "recompute_planner": "recompute_planner",
}
packages = [*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))]
setup(ext_modules=[kernel], packages=packages, package_dir=FOLDERS)
