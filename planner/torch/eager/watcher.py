"""Watches a recorded step op by op, in both passes. A dispatch mode is far too slow for any other step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from .. import compat
from .autograd_graph import nodes_behind
from .device import RuntimeDevice
from .full_card import retried
from .op_calls import OpCall, guessed_result_bytes, guessed_workspace, layouts_of
from .op_info import OP_INFO, OpInfo, dispatches_itself, has_storage, tensors_in
from .tracker import FIXED, UNSEEN, Cell, Tracker

_MOST_SIGNATURES = 50_000
_ADD, _ADD_IN_PLACE = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor
_LIFT = torch.ops.aten.lift_fresh.default


class Watcher(compat.DispatchMode):
    def __init__(
        self,
        tracker: Tracker,
        device: RuntimeDevice,
        known: dict[Any, OpCall],
        before_op: Callable[[int], None],
        after_op: Callable[[OpCall], None],
        recover: Callable[[], bool],
    ) -> None:
        """`known` has the calls that earlier steps measured. `before_op` is told the bytes that the op will need."""
        super().__init__()
        self.tracker, self.device, self.known = tracker, device, known
        self.before_op, self.after_op, self.recover = before_op, after_op, recover
        self.fixed_shapes: Container[tuple[int, ...]] = ()  # a tensor of one of these is taken for a weight's kin
        self.collective_bytes = 0  # the largest operand of one
        self.underrated_bytes = 0  # the most that an op at new shapes has needed beyond our guess
        self._may_accumulate: Callable[[torch.Tensor, torch.Tensor], bool] | None = None
        self._made_in_backward: set[int] | None = None

    @compat.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if types and compat.is_faking():  # DTensor works out a result's shape so
            return op(*args, **kwargs)
        if types and info.kernel is not op and any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass turns it into plain ops, which come here
        if info.is_view:
            return info.kernel(*args, **kwargs)
        if self._may_accumulate and op is _ADD and not kwargs and self._may_accumulate(args[0], args[1]):
            op, info = _ADD_IN_PLACE, OP_INFO[_ADD_IN_PLACE]
        tracker, given = self.tracker, tensors_in((*args, *kwargs.values()))
        if given and "device" not in kwargs and self._is_on_other_card(given[0]):
            return info.kernel(*args, **kwargs)
        # What was there before the step is in the hidden bytes already: any storage on a card, and DDP's buckets.
        is_hidden = not self.device.has_allocator and tracker.hidden_bytes > 0 and compat.backward_id() != -1
        if op is _LIFT and has_storage(given[0]):  # as `torch.from_numpy` calls it
            tracker.leave_out_if_lent(given[0].untyped_storage())
        if not is_hidden:
            tracker.hidden_bytes -= self._meet(given) * self.device.has_allocator
        call = self._call_of(op, info, args, given)
        if call.need_bytes is None:
            self.device.try_aside(call, info, args, kwargs)
            expected_bytes = call.need_bytes or (
                guessed_result_bytes(info, call.operands, args, kwargs) + guessed_workspace(info, call.operands, ())
            )
            self.before_op(expected_bytes)
            made = self._run(partial(self.device.run_first, call, info, args, kwargs), info, args)
        else:
            self.before_op(expected_bytes := call.need_bytes)
            made = self._run(partial(info.kernel, *args, **kwargs), info, args)
        results = [made] if type(made) is torch.Tensor else tensors_in([made])
        new_bytes = self._meet([each for each in results if id(each) not in map(id, given)] if is_hidden else results)
        call.need_bytes = max(call.need_bytes or 0, new_bytes + call.workspace_bytes)
        self.underrated_bytes = max(self.underrated_bytes, call.need_bytes - expected_bytes)
        if info.has_out:
            for tensor in filter(has_storage, info.written_tensors(args, kwargs)):
                tracker.resized(tensor.untyped_storage())
        if info.is_collective:
            self.collective_bytes = max([self.collective_bytes, *(operand.nbytes for operand in call.operands)])
        self.after_op(call)
        return made

    def _run(self, run: Callable[[], Any], info: OpInfo, args: Any) -> Any:
        try:
            return run()
        except torch.OutOfMemoryError:
            if not info.is_pure_on(args):
                raise
        return retried(run, self.recover)

    def _is_on_other_card(self, tensor: torch.Tensor) -> bool:
        own = self.tracker.device
        if own.index is None or not has_storage(tensor):
            return False
        device = tensor.untyped_storage().device
        return bool(device.type == own.type and device != own)

    def _meet(self, tensors: list[torch.Tensor]) -> int:
        """Gives the bytes of those that are new."""
        tracker, new_bytes = self.tracker, 0
        for tensor in tensors:
            if has_storage(tensor) and tracker.get(storage := tensor.untyped_storage()) is None:
                is_fixed = not tensor.is_nested and tensor.shape in self.fixed_shapes
                cell: Cell = tracker.add(storage, UNSEEN | FIXED * is_fixed)
                new_bytes += cell.nbytes
                if self._made_in_backward is not None:
                    self._made_in_backward.add(id(cell))
        return new_bytes

    def _call_of(self, op: Any, info: OpInfo, args: Any, tensors: list[torch.Tensor]) -> OpCall:
        operands = layouts_of(tensors)
        # Sizes, axes and dtypes decide what is allocated. Rates and factors, which may change each step, do not.
        key = (op, operands, *[tuple(item) if type(item) is list else item for item in args if _is_setting(item)])
        if (call := self.known.get(key)) is None:
            if len(self.known) > _MOST_SIGNATURES:
                self.known.clear()
            call = self.known[key] = OpCall(info.type, operands, info.reads_contents_of(tensors))
        return call

    @contextmanager
    def summing_in_place(self, roots: Sequence[Any]) -> Iterator[None]:
        """The engine sums gradients in place, but not under a dispatch mode, which would raise the peak."""
        ended, fresh = [-1], set[int]()

        def end(number: int, *_: Any) -> None:
            ended[0] = number

        def may_accumulate(total: Any, term: Any) -> bool:
            node = compat.current_node()
            if node is None or compat.sequence_nr_of(node) != ended[0] or torch.is_grad_enabled():
                return False
            if not (isinstance(term, torch.Tensor) and has_storage(total) and has_storage(term)):
                return False
            # A storage that we met in forward has a Python object, which stops the engine in an unwatched pass too.
            if id(self.tracker.get(total.untyped_storage())) not in fresh:
                return False
            is_dense = total.nbytes == total.untyped_storage().nbytes() and 0 not in total.stride()
            return is_dense and (total.shape, total.dtype) == (term.shape, term.dtype) and _users(total) == sole_users

        sole_users, outer = _users_of_a_lone_gradient(), (self._may_accumulate, self._made_in_backward)
        handles: list[Any] = []
        with ExitStack() as undo:
            undo.callback(lambda: [handle.remove() for handle in handles])
            for node in nodes_behind(roots):
                handles.append(node.register_hook(partial(end, compat.sequence_nr_of(node))))
            self._may_accumulate, self._made_in_backward = may_accumulate, fresh
            try:
                yield
            finally:
                self._may_accumulate, self._made_in_backward = outer


def _is_setting(item: Any) -> bool:
    kind = type(item)
    return (
        kind is int
        or kind is bool
        or kind is torch.dtype
        or (kind is list and all(type(each) in (int, bool) for each in item))
    )


def _users(tensor: torch.Tensor) -> tuple[int, int, int]:
    storage_users = compat.storage_users(compat.storage_key(tensor.untyped_storage()))
    return sys.getrefcount(tensor), compat.tensor_users(tensor), storage_users


@cache
def _users_of_a_lone_gradient() -> tuple[int, int, int] | None:
    """The counts differ between versions of PyTorch and of Python, so they are read off a sum known to be safe."""
    found = []

    def note(total: Any, term: Any) -> None:
        found.append(_users(total))

    class Watch(compat.DispatchMode):
        @compat.untraced
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op is torch.ops.aten.add.Tensor:
                note(args[0], args[1])
            return op(*args, **(kwargs or {}))

    with compat.disable_current_modes(), compat.overrides_off(), torch.enable_grad():
        leaf = torch.ones(2, device="cpu", requires_grad=True)
        roots = ((leaf * 2).sum(), (leaf * 3).sum())
        with Watch():
            compat.run_engine(roots, tuple(map(torch.ones_like, roots)))
    return found[0] if found else None
