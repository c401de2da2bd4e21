"""Which `autograd.Function`s and custom ops may run again.

Running unknown code twice can repeat a collective, advance a private generator or read a schedule that has moved on,
and no trial run can rule that out for later steps. So the code itself is read. Code is *closed* if all that it can
reach is its arguments, constants, Triton kernels, other closed code, and libraries that are known to keep no state.
"""

from __future__ import annotations

import dis
import inspect
import weakref
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .. import compat


class Reach(IntEnum):
    """What a piece of code can get at. Each takes in the one before."""

    ARGUMENTS = 0  # it is closed, so it may run again as a whole
    STATE = 1  # it may read or change Python's state, but all that it does to tensors goes through PyTorch
    ANYTHING = 2  # it may call native code, which reads and writes tensors out of our sight


# Their kernels are functions of their arguments and of PyTorch's own generators.
_KNOWN_LIBRARIES = ("bitsandbytes", "flash_attn", "liger_kernel", "torchvision", "trl.kernels")
_STATELESS_LIBRARIES = ("einops", "functools", "itertools", "math", "numpy", "operator", "torch", "triton", "typing")
_STATEFUL_NAMES = frozenset(
    ["default_generator", "distributed", "load", "manual_seed", "random", "save", "seed", "set_rng_state"]
)
_NATIVE_NAMES = frozenset(["ctypes", "ctypeslib", "ops"])
_PURE_BUILTINS = frozenset(
    """
    abs all any bool dict divmod enumerate filter float hasattr int isinstance len list map max min pow range reversed
    round set slice sorted str sum tuple type zip
    """.split()  # noqa: SIM905
)
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DATA = (*_CONSTANTS, dict, list, set, tuple, torch.Tensor, torch.Generator)

_REACHES: weakref.WeakKeyDictionary[type, Reach] = weakref.WeakKeyDictionary()


def reach_of_function(kind: Any) -> Reach:
    """Of an `autograd.Function`'s forward."""
    if kind not in _REACHES:
        if is_known_function(kind):
            _REACHES[kind] = Reach.ARGUMENTS
        elif _library(kind.__module__) == "torch" or getattr(kind, "is_transparent", False):
            _REACHES[kind] = Reach.STATE
        else:
            _REACHES[kind] = max(_reach(kind.forward, set()), _reach(kind.setup_context, set()))
    return _REACHES[kind]


def is_users_function(kind: Any) -> bool:
    """Whether an `autograd.Function` is neither ours, PyTorch's nor a known library's."""
    return not (hasattr(kind, "is_transparent") or _library(kind.__module__) == "torch" or is_known_function(kind))


def may_rerun_custom_op(op: Any) -> bool:
    if is_known_library(op.namespace):
        return True
    kernels = compat.python_kernels_of(op)
    return bool(kernels) and all(_reach(kernel, set()) is Reach.ARGUMENTS for kernel in kernels)


def is_known_function(kind: Any) -> bool:
    """Whether an `autograd.Function` comes from a known library or from the compiler."""
    return is_known_library(kind.__module__) or compat.is_compiled_function(kind)


def is_known_library(name: str) -> bool:
    return name.lstrip("_").startswith(_KNOWN_LIBRARIES)


def _library(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _reach(item: Any, seen: set[int], names: frozenset[str] = frozenset()) -> Reach:
    """`names` are the attributes that the code which refers to it may look up."""
    if (
        isinstance(item, FunctionType)
        and hasattr(item, "__wrapped__")
        and _library(item.__globals__.get("__name__")) == "torch"
    ):
        return _reach(item.__wrapped__, seen)  # under a decorator such as `custom_fwd`
    if inspect.ismethod(item) or isinstance(item, staticmethod | classmethod):
        return max(_reach(item.__func__, seen), _reach(getattr(item, "__self__", None), seen, names))
    if isinstance(item, partial):
        return max(_reach(each, seen) for each in (item.func, *item.args, *item.keywords.values()))
    if item is None or isinstance(item, _CONSTANTS):
        return Reach.ARGUMENTS
    if isinstance(item, _DATA):
        inner = item.values() if isinstance(item, dict) else item if isinstance(item, list | set | tuple) else ()
        return Reach.STATE if all(isinstance(each, _DATA) for each in inner) else Reach.ANYTHING
    if compat.is_operator(item):
        return Reach.STATE
    is_code = isinstance(item, ModuleType | type) or inspect.isroutine(item)
    home = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None) if is_code else None
    if home is not None and (_library(home) in _STATELESS_LIBRARIES or is_known_library(home)):
        words = {*home.split("."), getattr(item, "__name__", "")}
        return Reach.ARGUMENTS if _STATEFUL_NAMES.isdisjoint(words) else Reach.STATE
    if _library(type(item).__module__) == "triton":
        return Reach.ARGUMENTS
    if isinstance(item, FunctionType):
        return _reach_of_code(item, seen)
    if isinstance(item, ModuleType | type):
        if (key := hash((id(item), names))) in seen:
            return Reach.ARGUMENTS
        seen.add(key)
        found = ((name, inspect.getattr_static(item, name)) for name in names if name in dir(item))
        least = Reach.STATE if isinstance(item, ModuleType) else Reach.ARGUMENTS
        return max((_reach_of_variable(name, each, seen, names) for name, each in found), default=least)
    return Reach.ANYTHING


def _reach_of_variable(name: str, item: Any, seen: set[int], names: frozenset[str]) -> Reach:
    """A number in a global may be a schedule. Only a name in capitals is taken for a constant."""
    if isinstance(item, _CONSTANTS) and not name.isupper():
        return Reach.STATE
    return _reach(item, seen, names)


def _reach_of_code(function: FunctionType, seen: set[int]) -> Reach:
    if id(function) in seen:
        return Reach.ARGUMENTS
    seen.add(id(function))
    codes = list(_nested(function.__code__))
    names = frozenset(name for code in codes for name in code.co_names)
    reach = Reach.ARGUMENTS if _STATEFUL_NAMES.isdisjoint(names) and _NATIVE_NAMES.isdisjoint(names) else Reach.STATE
    closure = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    found = [reach, *(_reach(each, seen) for each in defaults)]
    found += (_reach_of_variable(name, each, seen, names) for name, each in closure.items())
    for code in codes:
        previous = ""
        for instruction in dis.get_instructions(code):
            action, name = instruction.opname, str(instruction.argval)
            if action == "IMPORT_NAME" and _library(name) not in _STATELESS_LIBRARIES:
                return Reach.ANYTHING
            if action == "LOAD_GLOBAL" and name in function.__globals__:
                found.append(_reach_of_variable(name, function.__globals__[name], seen, names))
            elif (
                (action == "LOAD_GLOBAL" and name not in _PURE_BUILTINS and not name.endswith("Error"))
                or action == "STORE_GLOBAL"
                or (action == "STORE_ATTR" and not previous.startswith("LOAD_FAST"))
            ):
                found.append(Reach.STATE)
            previous = action
    return max(found)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
