"""Runs calls of a tape again, with the arguments, the global settings and the random numbers that they first had."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import compat
from ..global_settings import GlobalSettings
from .op_info import tensors_in
from .structure import Program
from .wrapped import local


class Operand:
    """A tensor, as a view of a value's storage. So views need no place on the tape."""

    def __init__(self, value: int, dtype: torch.dtype, requires_grad: bool) -> None:
        self.value, self.dtype, self.requires_grad = value, dtype, requires_grad
        self.shape: torch.Size | None = None  # it stays None for a weight that the tape holds as it was passed
        self.strides: tuple[int, ...] = ()
        self.offset = 0
        self.is_repeated = False  # it stands in several places, as one tensor did


@dataclass(frozen=True)
class GeneratorState:
    """Stands for a generator that was passed as an argument."""

    copy: torch.Generator


@dataclass(unsafe_hash=True)
class Ambient:
    """All that a call reads besides its arguments."""

    settings: GlobalSettings
    function_modes: tuple[Any, ...]
    dispatch_modes: tuple[Any, ...]
    _found_unchanged: Any = field(default=None, compare=False)

    @staticmethod
    def now() -> Ambient:
        return Ambient(GlobalSettings.now(), *compat.foreign_modes())

    def restore(self, stack: ExitStack) -> None:
        # Reading every setting is slow. Within one backward pass, a few that are quick to read speak for the rest.
        quick = [probe() for probe in compat.ALL_KERNEL_PROBES]
        moment = compat.backward_id(), compat.is_any_autocast_enabled(), torch.get_default_dtype(), quick
        if moment != self._found_unchanged or moment[0] == -1:
            if GlobalSettings.now() == self.settings:
                self._found_unchanged = moment
            else:
                stack.enter_context(self.settings.restored())
        if self.function_modes or compat.function_mode_count():
            stack.enter_context(compat.function_modes_replaced(self.function_modes))
        for mode in self.dispatch_modes:
            if mode not in compat.dispatch_modes():
                stack.enter_context(compat.dispatch_mode_pushed(mode))


# A call on a tape: its function, its arguments and keywords, whether grad mode was on, whether its result ignores
# that, its Ambient, and what gives a context in which it draws the same random numbers, if it may have drawn any.
Call = tuple[Any, Sequence[Any], dict[str, Any] | None, bool, bool, Ambient, Any]


def replay(program: Program, calls: Sequence[Call], values: dict[int, torch.Tensor]) -> None:
    """`values` has the program's sources, and is left with what it makes."""
    saved: list[torch.Tensor] = []
    with ExitStack() as outer, ExitStack() as inner:
        outer.enter_context(compat.as_in_forward())
        # A call builds a graph only so that it runs the same kernels, and saves the same tensors, as it first did.
        outer.enter_context(torch.autograd.graph.saved_tensors_hooks(saved.append, _never_unpacked))
        present = None
        for number, writable, copied, made, written, freed in program.reruns:
            function, args, kwargs, with_grad, ignores_grad_mode, ambient, draws = calls[number]
            if ambient is not present:
                inner.close()
                ambient.restore(inner)
                present = ambient
            is_exact = not ignores_grad_mode or (bool(made) and made[-1][1] < 0)
            compat.set_grad_enabled(with_grad and is_exact)
            given = values | {value: copy_of(values[value]) for value in copied} if copied else values
            args = _arguments(args, given, is_exact, writable)
            kwargs = kwargs and dict(zip(kwargs, _arguments(kwargs.values(), given, is_exact, writable), strict=True))
            if draws is None:
                result = function(*args, **kwargs) if kwargs else function(*args)
            else:
                with draws():
                    result = function(*args, **(kwargs or {}))
            results = (result,) if type(result) is torch.Tensor else tensors_in([result])
            for value, place in made:
                tensor = results[place] if place >= 0 else local(saved[~place])
                values[value] = tensor.detach() if tensor.requires_grad else tensor
            for before, after in written:
                values[after] = given[before]
            for value in freed:
                del values[value]
            saved.clear()
            args = kwargs = result = results = tensor = given = None  # type: ignore[assignment]


def _arguments(items: Any, values: dict[int, torch.Tensor], is_exact: bool, writable: tuple[int, ...]) -> list[Any]:
    arguments: list[Any] = []
    for place, item in enumerate(items):
        kind = type(item)
        if kind is Operand and item.is_repeated and (first := list(items).index(item)) < place:
            item = arguments[first]
        elif kind is Operand:
            operand = item
            value, shape, dtype, requires_grad = operand.value, operand.shape, operand.dtype, operand.requires_grad
            item = values[value]
            if shape is not None:
                if item.requires_grad or item.dtype is not dtype:
                    item = over(item, shape, operand.strides, operand.offset, dtype)
                else:
                    item = item.as_strided(shape, operand.strides, operand.offset)
            if value in writable:
                item = _writable(item, requires_grad and torch.is_grad_enabled())
            elif is_exact and item.requires_grad != requires_grad:
                item = (item.detach() if shape is None else item).requires_grad_(requires_grad)
        elif kind is tuple or kind is list:
            item = kind(_arguments(item, values, is_exact, writable))
        elif kind is GeneratorState:
            item = item.copy.clone_state()
        arguments.append(item)
    return arguments


def over(base: torch.Tensor, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> torch.Tensor:
    """Another view of its storage."""
    if base.dtype is dtype:
        return (base.detach() if base.requires_grad else base).as_strided(shape, strides, offset)
    return torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage(), offset, shape, strides)


def copy_of(
    tensor: torch.Tensor, storage: torch.UntypedStorage | None = None, is_inference: bool = False
) -> torch.Tensor:
    """The same view of a copy of its whole storage, which may have been made already."""
    storage = tensor.untyped_storage().clone() if storage is None else storage
    with torch.inference_mode(is_inference), torch.no_grad():
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _writable(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Autograd lets nobody write into a leaf that requires a gradient."""
    tensor = tensor.detach()
    return _NoLeaf.apply(tensor, torch.empty(0, device="cpu", requires_grad=True)) if requires_grad else tensor


class _NoLeaf(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def _never_unpacked(_: None) -> torch.Tensor:
    raise RuntimeError("a call that ran again for its results has run a backward pass of its own")
