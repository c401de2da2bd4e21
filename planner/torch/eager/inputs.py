"""The shapes that a call of the model is given. They are a hint for choosing a mode, and never a promise."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import torch

from .op_info import tensors_in

_DEEPEST, _MOST_ITEMS = 4, 4096


class Inputs(NamedTuple):
    kind: tuple[Any, ...]  # steps of different kinds share no record
    shapes: tuple[tuple[int, ...], ...]

    @property
    def elements(self) -> int:
        return sum(map(prod, self.shapes))

    def growth_over(self, other: Inputs) -> float:
        """How many times larger an activation may be, if it is linear in each axis. An axis that shrank is no help."""
        pairs = (zip(own, others, strict=True) for own, others in zip(self.shapes, other.shapes, strict=True))
        return max((prod(max(1.0, size / max(1, before)) for size, before in axes) for axes in pairs), default=1.0)

    def shrinkage_from(self, other: Inputs) -> float:
        """The largest share that is left of any tensor whose size has changed."""
        pairs = zip(self.shapes, other.shapes, strict=True)
        return max((prod(own) / max(1, prod(before)) for own, before in pairs if own != before), default=1.0)


def tensors_behind(items: Any) -> list[torch.Tensor]:
    """Also inside mappings, dataclasses and caches, down to a modest depth."""
    found, level, count = [], list(items), 0
    for _ in range(_DEEPEST):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif isinstance(item, list | tuple):
                inner += item
            elif isinstance(item, Mapping):
                inner += item.values()
            elif not (item is None or callable(item)):
                slots = getattr(type(item), "__slots__", ())
                inner += getattr(item, "__dict__", {}).values()
                inner += (getattr(item, name, None) for name in slots if isinstance(slots, tuple | list))
        if not inner or (count := count + len(inner)) > _MOST_ITEMS:
            break
        level = inner
    return found


def inputs_of(context: tuple[Any, ...], tensors: list[torch.Tensor], kwargs: Mapping[str, Any]) -> Inputs:
    dense = [tensor for tensor in tensors if not tensor.is_nested]
    flags = [(name, item) for name, item in kwargs.items() if item is None or isinstance(item, bool)]
    kinds = [(tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in dense]
    return Inputs((*context, *flags, *kinds), tuple([tuple(tensor.shape) for tensor in dense]))


def given_bytes(tensors: list[torch.Tensor]) -> tuple[int, int]:
    """Two measures of a pass's arguments: the first, which is most often the activation, and all together."""
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors if type(tensor) is not torch.nn.Parameter]
    return (sizes[0], sum(sizes)) if sizes else (0, 0)


def arguments_of(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors of a call, looked for inside other objects only if there are no others."""
    return tensors_in((*args, *kwargs.values())) or tensors_behind((*args, *kwargs.values()))
