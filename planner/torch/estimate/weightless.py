"""A dispatch mode under which any model runs on `meta` tensors, and quickly.

PyTorch works out most shapes in Python, at about 100 us an op. A model repeats its layers, so each distinct call is
worked out once, and later ones get new tensors of the same layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import compat
from ..eager.op_info import OP_INFO, OpInfo
from . import values
from .branches import Branches

aten = torch.ops.aten
Tensor = torch.Tensor

_META = torch.device("meta")
_EMPTY = aten.empty.memory_format
_ALMOST_ONE = 0.999


class CallResults:
    """What one distinct call returns."""

    __slots__ = ("container", "cost", "has_integers", "layouts")

    def __init__(self, made: Any) -> None:
        self.container = type(made) if isinstance(made, tuple | list) else None
        results = made if self.container else [made]
        self.layouts = [(t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else [t] for t in results]
        tensors = [tensor for tensor in results if isinstance(tensor, Tensor)]
        self.has_integers = any(not (tensor.is_floating_point() or tensor.is_complex()) for tensor in tensors)
        self.cost: Any = None  # for a subclass to fill in


class Weightless(compat.DispatchMode):
    only_looks = False

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[Any, CallResults] = {}
        self.branches = Branches()
        self.has_read_gate = False

    def viewed(self, op: Any) -> None:
        """Called for each op that makes a view."""

    def ran(self, op: Any, args: Any, kwargs: Any, known: CallResults, results: Sequence[Any], is_new: bool) -> None:
        """Called for each other op on the device. `is_new` is false if it wrote its results in place."""

    def waited(self) -> None:
        """Called when the host reads a result."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if info.is_view or info.changes_layout:
            self.viewed(op)
            return info.kernel(*args, **kwargs)
        if op is _EMPTY and args[0] == [0]:  # for a tensor that is then set over a storage
            return info.kernel(*args, **kwargs)
        tensors: list[Any] = []
        key = (op, _signature(args, tensors), (*kwargs, _signature(kwargs.values(), tensors)) if kwargs else ())
        if (known := self.known.get(key)) is None:
            return self._first_call(op, info, key, args, kwargs, tensors)
        if info.writes_first:
            results = [args[0]]
        else:
            results = [
                torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=_META)
                if len(layout) == 3
                else layout[0]
                for layout in known.layouts
            ]
        self._note(op, info, args, kwargs, tensors, known, results)
        return known.container(results) if known.container else results[0]

    def _first_call(self, op: Any, info: OpInfo, key: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        target = kwargs.get("device")
        on_device = any(tensor.is_meta for tensor in tensors)
        if not (on_device or target == _META):
            return _on_host(op, info, args, kwargs)
        if info.writes_first and not args[0].is_meta:  # a copy to the host
            return op(args[0], *(values.Layout.of(a).real() if _is_meta(a) else a for a in args[1:]), **kwargs)
        if target not in (None, _META):
            self.waited()
            self.has_read_gate |= values.has_gate(args)
            return values.run_on_contents(op, args, kwargs, stays_on_meta=False)
        # Batch norm updates its statistics without counting a version, and its `meta` kernel must not count one.
        writes_unseen = bool(info.written) and not compat.schema_of(op).is_mutable
        is_repeatable = info.writes_first or not info.written or writes_unseen
        try:
            made = (op if writes_unseen else info.kernel)(*_all_on_meta(args), **kwargs)
        except (RuntimeError, NotImplementedError):
            if not info.reads_contents:
                made = _without_meta_kernel(op, args, kwargs)
            else:
                self.waited()
                made, is_repeatable = self._read(op, args, kwargs), False
        known = CallResults(made)
        results = list(made) if known.container else [made]
        storages = {compat.storage_key(tensor.untyped_storage()) for tensor in tensors}
        is_new = not any(_is_meta(t) and compat.storage_key(t.untyped_storage()) in storages for t in results)
        if is_repeatable and (is_new or info.writes_first):
            self.known[key] = known
            self._note(op, info, args, kwargs, tensors, known, results)
        else:
            self.ran(op, args, kwargs, known, results, is_new)
        return made

    def _read(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result of an op that depends on its arguments' contents."""
        if op is aten.nonzero.default and values.Layout.of(args[0]).is_undecided:
            self.has_read_gate = True
            return values.on_meta(torch.ones(args[0].shape, dtype=torch.bool).nonzero())
        made = _by_contents(op, args, kwargs)
        if not values.has_gate(args):
            return made
        if isinstance(made, bool):
            at_zero = values.run_on_contents(op, args, kwargs, stays_on_meta=True, at_most=False)
            made = self.branches.answer(made, at_zero)
            self.has_read_gate |= made != at_zero
        else:
            self.has_read_gate = True
        return made

    def _note(
        self, op: Any, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], known: CallResults, results: Any
    ) -> None:
        if not (info.may_draw or info.is_uninitialized) and (known.has_integers or all(map(_has_contents, tensors))):
            values.note_results(op, args, kwargs, results, info.writes_first)
        elif info.writes_first:
            args[0].untyped_storage().contents = None
        self.ran(op, args, kwargs, known, results, not info.writes_first)


def _signature(items: Any, tensors: list[Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            tensors.append(item)
            parts.append((item.shape, item.stride(), item.dtype, item.is_meta))
        elif isinstance(item, list | tuple):
            parts.append(_signature(item, tensors))
        else:
            parts.append((item, type(item)))  # 1 and 1.0 are equal, but promote differently
    return tuple(parts)


def _is_meta(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_meta


def _has_contents(tensor: Any) -> bool:
    return not tensor.is_meta or getattr(tensor.untyped_storage(), "contents", None) is not None


def _all_on_meta(args: Any) -> Any:
    """Code that was written for a CPU mixes tensors of its own with the model's."""
    return compat.tree_map_only(Tensor, lambda t: t if t.is_meta or not t.dim() else t.to(_META), args)


def _on_host(op: Any, info: OpInfo, args: Any, kwargs: Any) -> Any:
    # Layer drop skips a layer when its draw is below some rate. The peak comes in a step that skips none.
    if op is aten.rand.default and torch.Size(args[0]).numel() == 1:
        return aten.full(args[0], _ALMOST_ONE, **kwargs)
    return info.kernel(*args, **kwargs)


def _by_contents(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten.index.Tensor and not _has_contents(args[0]):
        # Only the masks are needed, and the tensor itself may be far too large for this machine.
        indices: list[Any] = []
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices += (
                values.run_on_contents(aten.nonzero.default, (index,), {}, True).unbind(1) if is_mask else [index]
            )
        return op(args[0], _all_on_meta(indices))
    return values.run_on_contents(op, args, kwargs, stays_on_meta=True)


def _without_meta_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """For an op whose `meta` kernel refuses what the real one takes. Any other raises its error again."""
    if op.overloadpacket.__name__ == "_grouped_mm":
        left, right, offsets = args[:3]
        groups = (len(offsets),) if left.dim() == right.dim() == 2 else left.shape[:-2] if right.dim() == 3 else ()
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
    return op(*_all_on_meta(args), **kwargs)
