"""The contents of `meta` tensors, for the few places where a model reads them: masks, positions, counts, routing.

Each storage of integers remembers the op that made it, and that op runs on the CPU only if the contents are asked for.
What depends on weights reads as zeros, except that a choice among such numbers goes to each candidate in turn. So every
expert gets an even share of the tokens.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..compat import tree_map_only

_CHOICES = frozenset({"argmax", "argmin", "argsort", "max", "min", "multinomial", "sort", "topk"})


class Contents:
    """Of one storage, between two writes."""

    def __init__(
        self, storage: Any = None, call: RecordedOp | None = None, result: Layout | None = None, at: int = 0
    ) -> None:
        self._storage, self._call, self._result, self._at = storage, call, result, at

    def storage(self) -> Any:
        if self._storage is None:
            assert self._call is not None and self._result is not None
            before = self._result.contents
            self._storage = (
                before.storage().clone()
                if before
                else torch.zeros(self._result.nbytes, dtype=torch.uint8).untyped_storage()
            )
            target, made = self._result.over(self._storage), self._call.run(self._at, self._result)
            target.copy_(made.reshape(target.shape))
            self._call = self._result = None
        return self._storage


class Layout(NamedTuple):
    contents: Contents | None
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int  # of the whole storage

    @staticmethod
    def of(tensor: Any) -> Layout:
        storage = tensor.untyped_storage()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Layout(getattr(storage, "contents", None), tensor.dtype, *place, storage.nbytes())

    def over(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)

    def real(self) -> Any:
        if self.contents is None:
            return torch.zeros((), dtype=self.dtype).expand(self.shape)
        return self.over(self.contents.storage())


class RecordedOp:
    """An op and its arguments. It holds no `meta` tensor, which would keep a storage alive."""

    def __init__(self, op: Any, args: Iterable[Any], kwargs: dict[str, Any], writes: bool = False) -> None:
        self.op, self.writes = op, writes
        self.args, self.kwargs = list(map(_held, args)), {name: _held(item) for name, item in kwargs.items()}

    def results(self) -> Any:
        args, kwargs = list(map(_real, self.args)), {name: _real(item) for name, item in self.kwargs.items()}
        if self.writes:
            args[0] = args[0].clone()
        return self.op(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs))

    def run(self, at: int, result: Layout) -> Any:
        first = self.args[0]
        is_unknown = isinstance(first, Layout) and first.contents is None and first.dtype.is_floating_point
        if is_unknown and self.op.overloadpacket.__name__ in _CHOICES:
            return self._in_turn(first.shape, result.shape)
        made = self.results()
        return made[at] if isinstance(made, tuple | list) else made

    def _in_turn(self, candidates: tuple[int, ...], chosen: tuple[int, ...]) -> Any:
        narrowed = [length for length, left in zip(candidates, (*chosen, 1), strict=False) if length != left]
        count = narrowed[0] if narrowed else candidates[-1]
        turns = torch.arange(torch.Size(chosen).numel())
        # A whole ranking starts one candidate later in each row.
        return (turns if narrowed else turns + turns // count) % count


def note_results(op: Any, args: Any, kwargs: dict[str, Any], results: Iterable[Any], writes: bool) -> None:
    call = RecordedOp(op, args, kwargs, writes)
    for at, tensor in enumerate(results):
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            is_choice = tensor.is_floating_point() and op.overloadpacket.__name__ in _CHOICES
            tensor.untyped_storage().contents = None if is_choice else Contents(None, call, Layout.of(tensor), at)


def on_meta(tensor: Any) -> Any:
    """A `meta` tensor that remembers this one's contents."""
    tensor = tensor.detach()
    stand_in = torch.empty_like(tensor, device="meta")
    if not tensor.is_meta:
        stand_in.untyped_storage().contents = Contents(
            None, RecordedOp(torch.ops.aten.to.device, (tensor, "cpu", tensor.dtype), {}), Layout.of(stand_in)
        )
    return stand_in


def run_on_contents(op: Any, args: Any, kwargs: dict[str, Any], stays_on_meta: bool) -> Any:
    made = RecordedOp(op, args, kwargs).results()
    return tree_map_only(torch.Tensor, on_meta, made) if stays_on_meta else made


def _held(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return Layout.of(item) if item.is_meta else item
    return list(map(_held, item)) if isinstance(item, list | tuple) else item


def _real(item: Any) -> Any:
    if isinstance(item, Layout):
        return item.real()
    return list(map(_real, item)) if isinstance(item, list) else item
