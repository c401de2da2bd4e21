"""The solvers. Each only chooses, with `solve(problem, task) -> Solution`; the pipeline verifies and measures."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from ..memory.problem import Problem
from . import or_tools
from .task import Solution, Task

# Modules by name, so that a plan loads only the engine that it uses.
SOLVERS = {
    "mincut": ".cut.mincut",
    "budget": ".search.budget",
    "exact": ".exact.refinement",
    "modules": ".modules.search",
}
_NEEDS = {
    "exact": (or_tools.CP_SAT, "the exact solver"),
    "modules": (or_tools.LINEAR, "choosing modules to checkpoint"),
}


def solver_named(name: str) -> Callable[[Problem, Task], Solution]:
    if name in _NEEDS:
        or_tools.require(*_NEEDS[name])
    solve: Callable[[Problem, Task], Solution] = import_module(SOLVERS[name], __name__).solve
    return solve
