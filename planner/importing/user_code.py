"""Load a function from the user's script, and word the failures of their code."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ..support.errors import InputError, PlannerError, quote, require, suggest
from .locating import split_script

_OUR_FOLDER = Path(__file__).resolve().parents[1]
_LONGEST_CAUSE = 400
_EXTRAS = {"torch": "torch", "transformers": "huggingface", "jax": "jax"}


class Script:
    """A `train.py:build`. Loading one changes `sys.path` and `sys.argv`, so it belongs in a child process."""

    def __init__(self, source: str) -> None:
        self.source = source
        path, self.function = split_script(source)
        self.path = Path(path).resolve()
        self._found: Callable[..., Any] | None = None

    @property
    def takes_sizes(self) -> bool:
        """Whether the function, once called, has turned out to have a `batch` or a `seq` parameter."""
        return self._found is not None and not {"batch", "seq"}.isdisjoint(inspect.signature(self._found).parameters)

    def call(self, sizes: Mapping[str, int]) -> tuple[Any, dict[str, int]]:
        """The function's result, and those of `sizes` that it has no parameter for."""
        sys.path[:0] = [str(self.path.parent), os.getcwd()]
        sys.argv = [str(self.path)]
        with failures_explained(self.source):
            function = self._found = self._found or self._find(self._load())
            taken = {name: size for name, size in sizes.items() if name in inspect.signature(function).parameters}
            return function(**taken), {name: size for name, size in sizes.items() if name not in taken}

    def _load(self) -> ModuleType:
        name = self._module_name()
        spec = importlib.util.spec_from_file_location(name, self.path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _module_name(self) -> str:
        """Its dotted name if it is in a package, so that its relative imports work."""
        parts, folder = [self.path.stem.replace(".", "_")], self.path.parent
        while (folder / "__init__.py").exists() and folder.name.isidentifier():
            parts.insert(0, folder.name)
            folder = folder.parent
        if len(parts) > 1:
            sys.path.append(str(folder))
        name = ".".join(parts)
        return f"{name}_script" if name in sys.modules else name

    def _find(self, module: ModuleType) -> Callable[..., Any]:
        found = getattr(module, self.function, None)
        if callable(found):
            return found  # type: ignore[no-any-return]
        names = [name for name, item in vars(module).items() if inspect.isfunction(item)]
        hint = suggest(self.function, names) or " Name a function that returns a model and its example inputs."
        raise InputError(f"{self.source}: {self.path.name} has no function {quote(self.function)}.{hint}")


@contextmanager
def failures_explained(source: str, lead: str = "") -> Iterator[None]:
    """Turn any exception into an InputError that names the user's line. `lead` says what such a failure means."""
    try:
        yield
    except PlannerError:
        raise
    except SystemExit as error:
        hint = 'Put what only a real run should do under `if __name__ == "__main__":`.'
        raise InputError(f"{source}: {_place_of(error)}the script exits while it is loaded. {hint}") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            require(error.name, _EXTRAS[error.name])
        raise InputError(f"{source}: {lead}{_place_of(error)}{cause_of(error)}") from error


def cause_of(error: BaseException) -> str:
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    cause = f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}".removesuffix(": ")
    return " ".join([cause, *getattr(error, "__notes__", ())[:1]])


def place_in(frames: Iterable[traceback.FrameSummary]) -> str:
    """`model.py, line 12: ` for the innermost frame of the model's code."""
    chosen = [frame for frame in frames if is_models_code(frame.filename)]
    return f"{Path(chosen[-1].filename).name}, line {chosen[-1].lineno}: " if chosen else ""


@cache
def is_models_code(filename: str) -> bool:
    """Whether the file is the user's own, or one in which transformers defines a model."""
    if filename.startswith(("<", str(_OUR_FOLDER) + os.sep)):
        return False
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    is_installed = filename.startswith(libraries) or "site-packages" in filename
    return not is_installed or Path(filename).name.startswith("modeling")


def _place_of(error: BaseException) -> str:
    return place_in(traceback.extract_tb(error.__traceback__))
