"""OR-Tools is the extra `exact`, because it would replace the NumPy and protobuf of a training environment.

The exact solver and the choice of modules cannot do without it. The default search uses it only if it is there.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module

from ..support.errors import PlannerError
from .task import Control

CP_SAT, LINEAR = "ortools.sat.python.cp_model", "ortools.linear_solver.pywraplp"

_OLDEST = (9, 15)  # as in pyproject.toml
# A briefer search never loads it. That of `planner.torch.apply` is one, so its plans are the same with and without it.
_LEAST_EFFORT = 0.05
_HOW_TO_GET = 'In the recompute-planner folder, run: pip install ".[exact]"'


def require(engine: str, purpose: str) -> None:
    if reason := _why_unusable(engine):
        raise PlannerError(f"{purpose} needs OR-Tools, which {reason}. {_HOW_TO_GET}")


def may_help(control: Control) -> bool:
    """Whether the default search is to use CP-SAT. Ask last, since it is slow to load."""
    return control.effort >= _LEAST_EFFORT and _why_unusable(CP_SAT) is None


def hint(control: Control, gain: str) -> str:
    """What the exact solver would add to this search and how to get it, or '' if it is not what is missing."""
    reason = control.effort >= _LEAST_EFFORT and _why_unusable(CP_SAT)
    return f"The exact solver {gain}, but it needs OR-Tools, which {reason}. {_HOW_TO_GET}" if reason else ""


@cache
def _why_unusable(engine: str) -> str | None:
    """A user's environment may hold any version of it, for some other purpose."""
    try:
        version = import_module("ortools").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            return f"is too old here ({version})"
        import_module(engine)
    except Exception as error:  # beside the wrong protobuf, it raises that library's own errors
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "ortools"
        return "is not installed" if is_absent else f"failed to import ({error})"
    return None
