"""What is done to each row. An expression evaluates to a tensor with one entry for each row that it is given."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ... import compat

_NOTHING = contextlib.nullcontext()


class Modes(NamedTuple):
    """The grad mode, the autocast and the default dtype that a call was made under."""

    with_grad: bool
    device_type: str
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    is_inference: bool

    @staticmethod
    def present(device_type: str) -> Modes:
        is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        autocast = torch.get_autocast_dtype(device_type) if is_on else None
        return Modes(
            torch.is_grad_enabled(), device_type, autocast, torch.get_default_dtype(), torch.is_inference_mode_enabled()
        )

    def restored(self, with_grad: bool = True) -> contextlib.AbstractContextManager[None]:
        present = Modes.present(self.device_type)
        return (
            _NOTHING if present == self and (with_grad or not self.with_grad) else self._in_place_of(present, with_grad)
        )

    @contextlib.contextmanager
    def _in_place_of(self, present: Modes, with_grad: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if present.is_inference and not self.is_inference:
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.with_grad and with_grad))
            if present.default_dtype != self.default_dtype:
                stack.callback(torch.set_default_dtype, present.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            if present.autocast != self.autocast:
                stack.enter_context(torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None))
            yield


@dataclass(eq=False)
class Leaf:
    tensor: torch.Tensor

    def __post_init__(self) -> None:
        self.version: int | None = version_of(self.tensor)  # None once it is a copy, which nobody else can write to

    @property
    def has_changed(self) -> bool:
        return self.version is not None and version_of(self.tensor) != self.version


@dataclass(eq=False)
class Rows(Leaf):
    """A tensor whose first axis is the rows, or from which `index` picks them."""

    index: torch.Tensor | None = None


@dataclass(eq=False)
class Weight(Leaf):
    """A product's matrix or bias. It is cast once, and its gradient is summed in place."""

    dtype: torch.dtype = torch.float32


@dataclass(eq=False)
class RowOp:
    run: Callable[..., Any]
    inputs: tuple[Expression, ...]
    modes: Modes
    site: Any = field(default=None, repr=False)  # for the wide product that starts a stretch


Expression = Leaf | RowOp


def in_order(results: Sequence[Expression]) -> list[Expression]:
    """Every part once, each after its inputs."""
    order: dict[Expression, None] = {}
    stack = list(reversed(results))
    while stack:
        inputs = stack[-1].inputs if isinstance(stack[-1], RowOp) else ()
        if missing := [inner for inner in inputs if inner not in order]:
            stack.append(missing[0])
        else:
            order[stack.pop()] = None
    return list(order)


def select(expression: Expression, index: torch.Tensor) -> Expression:
    """The same expression for other rows. Picking them from the narrow inputs spares picking them from the wide."""
    picked: dict[Expression, Expression] = {}
    for part in in_order([expression]):
        if isinstance(part, RowOp):
            picked[part] = replace(part, inputs=tuple(picked[inner] for inner in part.inputs))
        elif isinstance(part, Rows):
            picked[part] = rows = Rows(part.tensor, index if part.index is None else part.index[index])
            rows.version = part.version
        else:
            picked[part] = part
    return picked[expression]


def evaluate(
    parts: list[Expression], results: Sequence[Expression], given: dict[Any, Any], with_grad: bool
) -> list[Any]:
    """`given` has the leaves. Each intermediate is freed at its last use."""
    readers = Counter([*results, *(inner for part in parts if isinstance(part, RowOp) for inner in part.inputs)])
    for part in parts:
        if isinstance(part, RowOp):
            with part.modes.restored(with_grad):
                given[part] = part.run(*(given[inner] for inner in part.inputs))
            for inner in part.inputs:
                readers[inner] -= 1
                if not readers[inner]:
                    del given[inner]
    return [given[result] for result in results]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version_of(tensor)
