"""Builds the C++ kernel and the hot path of `planner.torch.apply`, and names the packages. See also pyproject.toml."""

import os
import sys
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, find_packages, setup

# Fused multiply-adds round differently from one processor to the next, and plans must not.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]

kernel = Pybind11Extension(
    "planner.solvers.search._kernel",
    ["planner/solvers/search/kernel/module.cpp"],
    depends=sorted(glob("planner/solvers/search/kernel/*.h")),
    cxx_std=17,
    extra_compile_args=FLAGS,
)
# Plain Python, each with its C types in a .pxd file beside it. They use only Python's own API, and none of PyTorch's.
hot_path = [
    Extension(
        ".".join(types.with_suffix("").parts),
        [str(types.with_suffix(".py"))],
        extra_compile_args=[] if sys.platform == "win32" else ["-O2", "-g0"],
    )
    for types in sorted(Path("planner/torch/eager").glob("*.pxd"))
]
DIRECTIVES = {"language_level": 3, "annotation_typing": False}
hot_path = cythonize(hot_path, build_dir="build", compiler_directives=DIRECTIVES, quiet=True)
# Cython imports a C type by its absolute name, which must be the one that a project's own `planner` cannot hide.
for source in (Path(extension.sources[0]) for extension in hot_path):
    code = source.read_bytes()
    if (renamed := code.replace(b'ImportModule("planner.', b'ImportModule("recompute_planner.')) != code:
        source.write_bytes(renamed)
# Many projects have a `cli` folder, which an installed package of that name would hide.
FOLDERS = {
    "planner": "planner",
    "planner.sample_graphs": "sample_graphs",
    "recompute_cli": "cli",
    "recompute_planner": "recompute_planner",
}
packages = [*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))]
setup(
    ext_modules=[kernel, *hot_path],
    packages=packages,
    package_dir=FOLDERS,
    options={"build_ext": {"parallel": os.cpu_count()}},
)
