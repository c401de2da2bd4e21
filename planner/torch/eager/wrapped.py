"""Saved tensors and operands that are a plain tensor inside something else: a DTensor, or a hook's own packing.

The tape deals only with the plain tensor, and puts the rest around it again for whoever reads it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from .. import compat
from .op_info import is_plain, mapped, tensors_in

Unwrapped = tuple[torch.Tensor, Callable[[torch.Tensor, int], torch.Tensor]]  # the second also gets the first's version
MOVED = torch.empty(0, device="cpu")  # stands for a tensor that a hook has taken away


@compat.untraced
def through_hooks(hooks: tuple[Callable[..., Any], Callable[..., Any]], tensor: torch.Tensor) -> Unwrapped:
    """Someone else's hooks see every saved tensor, as in eager.

    If they leave it where it is, as `save_on_cpu` does on a CPU, it can still be dropped. What they move is theirs.
    """
    pack, unpack = hooks
    packed = pack(tensor)
    with compat.overrides_off():
        inside = tensors_in([packed])
        if len(inside) == 1 and is_plain(tensor) and is_plain(inside[0]) and _is_same_view(inside[0], tensor):
            shell = mapped(packed, torch.Tensor, lambda _: MOVED)
            if tensors_in([shell])[0] is MOVED:
                return inside[0], lambda kept, _: unpack(mapped(shell, torch.Tensor, lambda _: kept))
    return MOVED, lambda *_: unpack(packed)


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype is other.dtype and one.untyped_storage() is other.untyped_storage() and one.is_set_to(other)


@dataclass(frozen=True)
class Placement:
    """All of a DTensor but its local tensor."""

    spec: Any
    requires_grad: bool


class Shards:
    """Of tensor parallelism. A call on DTensors may run again if it spoke to no other process, which may not do so."""

    def __init__(self) -> None:
        self.kind, self.count_collectives = compat.dtensor_class(), compat.collective_counter()

    def operands(self, args: Any, kwargs: Any) -> list[Any]:
        return [each for each in tensors_in((*args, *(kwargs or {}).values())) if type(each) is self.kind]

    def is_alone(self, args: Any, kwargs: Any) -> bool:
        """A plain tensor beside a DTensor is allowed only in a context, which may have ended by backward."""
        return all(type(each) is self.kind or not each.dim() for each in tensors_in((*args, *(kwargs or {}).values())))

    def taken_apart(self, item: Any) -> Any:
        return mapped(item, self.kind, lambda each: (Placement(compat.spec_of(each), each.requires_grad), local(each)))

    def unwrap(self, tensor: torch.Tensor) -> Unwrapped:
        placement, token = Placement(compat.spec_of(tensor), False), compat.version_token(tensor)
        version = token._version

        def rewrap(kept: torch.Tensor, kept_version: int) -> torch.Tensor:
            compat.unchanged((token, version))
            return _put_together((placement, compat.unchanged((kept, kept_version))))

        return local(tensor), rewrap


def local(tensor: torch.Tensor) -> torch.Tensor:
    return compat.inner_tensors(tensor)[0]


@lru_cache(maxsize=1024)
def on_local_tensors(function: Any) -> Callable[..., Any]:
    """The same call, for arguments that have been `taken_apart`."""
    call = partial(_call_put_together, function)
    call.__name__ = getattr(function, "__name__", "")  # type: ignore[attr-defined]
    return call


def _call_put_together(function: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    result = function(*_put_together(args), **{name: _put_together(item) for name, item in kwargs.items()})
    return [local(each) for each in tensors_in([result])]


def _put_together(item: Any) -> Any:
    if type(item) is tuple and item and type(item[0]) is Placement:
        return compat.dtensor_class()(item[1].detach(), item[0].spec, requires_grad=item[0].requires_grad)
    return type(item)(map(_put_together, item)) if type(item) in (tuple, list) else item
