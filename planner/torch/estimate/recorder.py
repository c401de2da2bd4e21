"""Logs what a weightless run would allocate on a card, and how long it would take there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...cost.devices import Device
from ...cost.trace import LIBRARIES, Trace
from .. import compat
from ..eager.host_time import EAGER, HOST_US, HostCost
from .branches import Branches
from .op_costs import cost_of
from .weightless import CallResults, Weightless

aten = torch.ops.aten

_VIEW_US = 3.0  # of the host's time, in eager


class _Allocation(weakref.ref[Any]):
    __slots__ = ("number",)
    number: int


class Recorder(Weightless):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.scratch_bytes = 0  # of the latest op that had any
        self.restart(lambda: EAGER)

    def restart(self, host_cost: Callable[[], HostCost]) -> None:
        """`host_cost` is asked at each op."""
        self.trace, self._host_cost = Trace(), host_cost
        self.branches = Branches()
        self.host_us = self.card_us = self.link_us = 0.0
        self._allocations: dict[int, _Allocation] = {}  # by the id of the storage
        self._blas_threads: set[bool] = set()
        self._last_sum: tuple[int, _Allocation, _Allocation] | None = None

    def begin_step(self) -> None:
        self.trace.last_step_at = len(self.trace.events)
        self.host_us = self.card_us = self.link_us = 0.0

    def mark(self, tensors: Iterable[Any], role: str, stream: int = 0) -> None:
        """Say what these tensors are for. Those that were there before the recording are allocated now."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            number = (self._allocations.get(id(storage)) or self._add(storage)).number
            self.trace.roles[number] = role
            if stream:
                self.trace.streams[number] = stream

    def launch(self, time_us: float) -> None:
        """The card idles whenever it has caught up with the host."""
        self._charge_host(HOST_US)
        self.card_us = max(self.card_us, self.host_us) + time_us

    def _charge_host(self, eager_us: float) -> None:
        if self.device.card:
            cost = self._host_cost()
            self.host_us += eager_us * (cost.forward if compat.backward_id() == -1 else cost.backward)

    def waited(self) -> None:
        self.host_us = max(self.host_us, self.card_us)

    def viewed(self, op: Any) -> None:
        if op is not aten.detach.default:  # autograd detaches only because a mode is on
            self._charge_host(_VIEW_US)

    def ran(self, op: Any, args: Any, kwargs: Any, known: CallResults, results: Sequence[Any], is_new: bool) -> None:
        trace, cost = self.trace, known.cost
        if cost is None:
            cost = known.cost = cost_of(op, args, kwargs, results, self.device)
        self._last_sum, position = None, len(trace.events)
        if is_new:
            for tensor in results:
                if isinstance(tensor, torch.Tensor):
                    made = self._add(tensor.untyped_storage())
        if cost.uses_blas and self.device.card and (thread := (compat.backward_id() != -1)) not in self._blas_threads:
            self._blas_threads.add(thread)
            trace.allocate(self.device.card.blas_workspace_bytes, LIBRARIES)
        if cost.scratch:
            self.scratch_bytes = sum(cost.scratch)
            for number in [trace.allocate(size) for size in cost.scratch]:
                trace.free(number)
        if cost.time_us:
            self.launch(cost.time_us)
        if op is aten.add.Tensor and (compat.backward_id() != -1) and not torch.is_grad_enabled():
            first = self._allocations.get(id(args[0].untyped_storage()))
            if (
                first
                and is_new
                and not compat.is_view(args[0])
                and trace.sizes[first.number] == trace.sizes[made.number]
            ):
                self._last_sum = position, first, made

    def _add(self, storage: Any) -> _Allocation:
        key, allocations, trace = id(storage), self._allocations, self.trace
        allocation = allocations[key] = _Allocation(storage, lambda freed: self._free(allocations.pop(key), trace))
        allocation.number = trace.allocate(storage.nbytes())
        return allocation

    def _free(self, allocation: _Allocation, trace: Trace) -> None:
        if self._last_sum and self._last_sum[1] is allocation:
            # Autograd adds a gradient into an earlier one that nothing else holds, except under a mode such as this.
            position, _, made = self._last_sum
            trace.take_back(position)
            made.number, self._last_sum = allocation.number, None
        else:
            trace.free(allocation.number)
