"""The errors that users can act on, and helpers for wording them."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_QUOTE = 80
_MOST_CANDIDATES = 2000


class PlannerError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(PlannerError):
    """A file, model or option that cannot be used as given."""


class InvalidSchedule(PlannerError):
    """A schedule that breaks a rule of the memory model."""


class BudgetError(PlannerError):
    """A budget that no plan found can meet."""


def quote(item: object) -> str:
    """Spell a piece of the user's input as JSON would, cut to a readable length."""
    if isinstance(item, list | tuple):
        return "a list"
    if isinstance(item, dict):
        return "an object"
    text = json.dumps(item, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean "x"?' for the closest known word, or '' when none is close."""
    import difflib

    word = word[:_LONGEST_QUOTE].strip().lower()
    spelled = {name.lower(): name for name in known if abs(len(name) - len(word)) <= max(4, len(word))}
    candidates = list(spelled)
    if len(candidates) > _MOST_CANDIDATES:
        letters = set(word)
        candidates.sort(key=lambda name: len(letters.symmetric_difference(name)) + abs(len(name) - len(word)))
    close = difflib.get_close_matches(word, candidates[:_MOST_CANDIDATES], n=1)
    return f" Did you mean {quote(spelled[close[0]])}?" if close else ""


def no_such_file(path: str, otherwise: str = "") -> InputError:
    """With the closest name in its folder or, if none is close, the hint `otherwise`."""
    folder, name = os.path.split(path)
    try:
        neighbours = sorted(os.listdir(folder or os.curdir))
    except (OSError, ValueError):
        neighbours = []
    return InputError(f"{path}: no such file.{suggest(name, neighbours) or otherwise}")


def require(module: str, extra: str) -> Any:
    """Import an optional framework, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        missing = isinstance(error, ModuleNotFoundError) and (error.name or package).partition(".")[0] == package
        state = "is not installed" if missing else f"failed to import ({error})"
        raise PlannerError(
            f'{package} {state}. In the recompute-planner folder, run: pip install ".[{extra}]"'
        ) from None


def require_installed(module: str, extra: str) -> None:
    """As `require`, for a framework that only a child process will import."""
    from importlib.util import find_spec

    if find_spec(module) is None:
        require(module, extra)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Prefix the place to any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
