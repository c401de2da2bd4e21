"""The contents of `meta` tensors, for the few places where a model reads them: masks, positions, counts, routing.

Each storage of integers remembers the op that made it, and that op runs on the CPU only if the contents are asked for.
What depends on weights or on random numbers is not known, and reads as zeros, with two exceptions:

- A choice among such numbers goes to each candidate in turn. So every expert gets an even share of the tokens.
- A test of such numbers, as in `x[gate > 0]`, is a gate. It could come out either way, so it has a second reading, at
  its most, in which both it and its negation pass every element. Sizes follow that reading. So does a choice between
  two candidates, since it is how a model says "keep" or "skip".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ...support.attributes import attribute_replaced
from ..compat import tree_leaves, tree_map_only

_CHOICES = frozenset({"argmax", "argmin", "argsort", "max", "min", "multinomial", "sort", "topk"})
_NEVER_TRUE = frozenset({"isinf", "isnan", "isneginf", "isposinf"})  # in a healthy step
_NEGATIONS = frozenset({"bitwise_not", "logical_not", "rsub"})
_CASTS = frozenset({"_to_copy", "copy_"})


class Contents:
    """Of one storage, between two writes."""

    def __init__(self, call: RecordedOp, result: Layout, at: int = 0) -> None:
        self._call, self._result, self._at = call, result, at
        self._storages: dict[bool, Any] = {}
        self.is_either_of_two = (
            call.is_choice and call.candidates(result.shape) == 2 and result.shape != call.args[0].shape
        )
        self.is_gate = call.makes_gate(result.dtype)
        self.has_gate: bool = self.is_gate or call.reads_gate
        is_cast_mask = call.name in _CASTS and any(operand.is_gates_mask for operand in call.operands[-1:])
        self.is_gates_mask: bool = self.is_gate or is_cast_mask or (self.has_gate and result.dtype is torch.bool)

    def storage(self, at_most: bool) -> Any:
        at_most, result = at_most and self.has_gate, self._result
        if at_most not in self._storages:
            blank = torch.zeros(result.nbytes, dtype=torch.uint8).untyped_storage()
            storage = result.contents.storage(at_most).clone() if result.contents else blank
            target = result.over(storage)
            if at_most and self.is_gate:
                target.fill_(1)
            elif at_most and self._call.name == "all":  # some elements may pass, and others not
                target.fill_(0)
            else:
                target.copy_(self._call.run(self._at, result, at_most).reshape(target.shape))
            self._storages[at_most] = storage
            if not self.has_gate:
                del self._call  # and with it the contents of its arguments
                self._result = result._replace(contents=None)
        return self._storages[at_most]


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

    @property
    def is_unknown(self) -> bool:
        return self.contents is None and self.dtype.is_floating_point

    @property
    def is_undecided(self) -> bool:
        """Whether a test of its elements could come out either way."""
        return bool(self.shape) and (self.contents is None or self.contents.is_either_of_two)

    @property
    def is_gates_mask(self) -> bool:
        """Whether it holds zeros and ones that follow from a gate."""
        return self.contents is not None and self.contents.is_gates_mask

    def over(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)

    def real(self, at_most: bool = True) -> Any:
        if self.contents is None:
            return torch.zeros((), dtype=self.dtype).expand(self.shape)
        return self.over(self.contents.storage(at_most))


class RecordedOp:
    """An op and its arguments. It holds no `meta` tensor, which would keep a storage alive."""

    def __init__(self, op: Any, args: Iterable[Any], kwargs: dict[str, Any], writes: bool = False) -> None:
        self.op, self.name, self.writes = op, op.overloadpacket.__name__, writes
        self.operands: list[Layout] = []
        self.args: list[Any] = list(map(self._held, args))
        self.kwargs = {name: self._held(item) for name, item in kwargs.items()}
        self.is_choice = self.name in _CHOICES and isinstance(self.args[0], Layout) and self.args[0].is_unknown
        self.reads_gate = any(operand.contents and operand.contents.has_gate for operand in self.operands)

    def _held(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.is_meta:
            self.operands.append(Layout.of(item))
            return self.operands[-1]
        return list(map(self._held, item)) if isinstance(item, list | tuple) else item

    def makes_gate(self, dtype: Any) -> bool:
        if self.reads_gate and self.operands[0].shape and self.operands[0].is_gates_mask:
            is_test_for_zero = self.name == "eq" and not isinstance(self.args[1], Layout) and not self.args[1]
            if is_test_for_zero or self.name in _NEGATIONS:
                return True
        if self.name in _CASTS:  # of what was rounded, or drawn, to 0 or 1
            source = self.operands[-1:]
            is_test = dtype is torch.bool or not (dtype.is_floating_point or any(each.contents for each in source))
            return is_test and any(each.is_undecided for each in source)
        is_test = dtype is torch.bool and self.name not in _NEVER_TRUE and torch.Tag.pointwise in self.op.tags
        return is_test and any(operand.is_undecided for operand in self.operands)

    def results(self, at_most: bool) -> Any:
        args = [_real(item, at_most) for item in self.args]
        kwargs = {name: _real(item, at_most) for name, item in self.kwargs.items()}
        if self.writes:
            args[0] = args[0].clone()
        return self.op(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs))

    def run(self, at: int, result: Layout, at_most: bool) -> Any:
        if self.is_choice:
            count, turns = self.candidates(result.shape), torch.arange(torch.Size(result.shape).numel())
            # A whole ranking starts one candidate later in each row.
            return (turns + turns // count if result.shape == self.args[0].shape else turns) % count
        made = self.results(at_most)
        return made[at] if isinstance(made, tuple | list) else made

    def candidates(self, chosen: tuple[int, ...]) -> int:
        """How many a choice is among, given the shape of its result."""
        offered: tuple[int, ...] = self.args[0].shape or (1,)
        narrowed = (length for length, left in zip(offered, (*chosen, 1), strict=False) if length != left)
        return next(narrowed, offered[-1])


def note_results(op: Any, args: Any, kwargs: dict[str, Any], results: Iterable[Any], writes: bool) -> None:
    call = RecordedOp(op, args, kwargs, writes)
    for at, tensor in enumerate(results):
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            is_chosen_number = tensor.is_floating_point() and call.name in _CHOICES
            tensor.untyped_storage().contents = None if is_chosen_number else Contents(call, Layout.of(tensor), at)


def on_meta(tensor: Any) -> Any:
    """A `meta` tensor that remembers this one's contents."""
    tensor = tensor.detach()
    stand_in = torch.empty_like(tensor, device="meta")
    if not tensor.is_meta:
        copy = RecordedOp(torch.ops.aten.to.device, (tensor, "cpu", tensor.dtype), {})
        stand_in.untyped_storage().contents = Contents(copy, Layout.of(stand_in))
    return stand_in


@contextmanager
def literals_remembered() -> Iterator[None]:
    """`torch.tensor([2], device=x.device)` runs no op, so on `meta` it would lose the numbers that it was given."""
    with torch.device("meta"):
        torch.empty(0)  # PyTorch lists its constructors when it first needs them, and must list its own
    with ExitStack() as stack:
        for name in ("tensor", "as_tensor"):
            stack.enter_context(attribute_replaced(torch, name, partial(_literal, getattr(torch, name))))
        yield


def _literal(make: Callable[..., Any], data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    is_for_card = device is not None and torch.device(device).type in ("meta", "cuda")
    if not is_for_card or isinstance(data, torch.Tensor):
        return make(data, *args, device=device, **kwargs)
    made = make(tree_map_only(torch.Tensor, torch.Tensor.cpu, data), *args, device="cpu", **kwargs)
    return on_meta(made).requires_grad_(made.requires_grad)


def has_gate(args: Any) -> bool:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    return any(getattr(getattr(storage, "contents", None), "has_gate", False) for storage in storages)


def run_on_contents(op: Any, args: Any, kwargs: dict[str, Any], stays_on_meta: bool, at_most: bool = True) -> Any:
    made = RecordedOp(op, args, kwargs).results(at_most)
    return tree_map_only(torch.Tensor, on_meta, made) if stays_on_meta else made


def _real(item: Any, at_most: bool) -> Any:
    if isinstance(item, Layout):
        return item.real(at_most)
    return [_real(child, at_most) for child in item] if isinstance(item, list) else item
