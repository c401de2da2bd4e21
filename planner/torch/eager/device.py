"""All that the runtime asks of the device that it plans for: its allocator, streams, generators and rates.

`estimate` puts a model of a card behind this interface, and the tests put a simulated one there.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from ...cost.allocator import usable_bytes
from ...cost.devices import DEFAULT_DEVICE, Device
from ...ir.optypes import Kind, kind_of
from ...support.errors import InputError
from .. import compat, generators
from ..rates import rates
from .offloading.link import Link
from .op_calls import OpCall, guessed_workspace, layouts_of
from .op_info import OpInfo, mapped, tensors_in

_LOG = logging.getLogger("recompute")
_HOSTS = ("cpu", "meta")


class RuntimeDevice:
    """A CPU, whose allocator tells nothing. There the runtime's own count of storages stands in for it."""

    has_allocator = False
    module: Any = None  # such as `torch.cuda`

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device

    def allocated_bytes(self) -> int:
        raise NotImplementedError

    def highest_bytes(self) -> int | None:
        """The allocator's record, which is the user's to reset. None if it keeps none."""
        return None

    def cache_flushes(self) -> int:
        """How often the allocator has found the card full, and has emptied its cache to try again."""
        return 0

    def may_be_filled_by(self, budget_bytes: int) -> bool:
        return False

    def split_bytes(self) -> int:
        """That the allocator has free between tensors, and cannot give back."""
        return 0

    def available_bytes(self, held_bytes: int) -> int:
        """What a step may hold in all, of which it has `held_bytes` already."""
        if self.torch_device.type == "meta":
            raise InputError('a model on the meta device needs a budget, such as "24GiB"')
        import psutil

        free_bytes = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container may have far less than its host
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
            free_bytes = min(free_bytes, limit - min(used, psutil.Process(os.getpid()).memory_info().rss))
        return int(free_bytes + held_bytes)

    def held_for_gradients(self, own_bytes: int) -> int:
        """For gradients that take this much in the sizes of the model's own weights."""
        return own_bytes

    def rates(self) -> Device:
        if (known := None if self.torch_device.type == "meta" else rates(self.torch_device)) is None:
            _LOG.info("the rates of %s are not known, so the plan weighs ops as an A100 would", self.torch_device)
        return known or DEFAULT_DEVICE

    def stream(self) -> int | None:
        """The current one. None if the device has no streams."""
        return None

    def host_link(self) -> Link | None:
        """None if the device's memory is the host's."""
        return None

    def is_capturing(self) -> bool:
        """Whether kernels are going into a CUDA graph. Then nothing may be read back, not even a generator's state."""
        return False

    def autocast(self) -> tuple[Any, ...]:
        return tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in {"cpu", self.torch_device.type} - {"meta"}
        )

    def generators(self, args: Any, kwargs: Any) -> Callable[[], AbstractContextManager[None]]:
        """Gives a context in which a call with these arguments draws again what it is about to draw."""
        if not (args or kwargs):
            return generators.rewinder({} if self.module is None else {self.torch_device: self.module})
        devices = {tensor.device for tensor in tensors_in((*args, *kwargs.values()))}
        if (asked := kwargs.get("device")) is not None:
            devices.add(torch.device(asked))
        cards = {each: torch.get_device_module(each) for each in devices if each.type not in _HOSTS}
        return generators.rewinder(cards if self.module is None else {**cards, self.torch_device: self.module})

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Add the product of two 16-bit matrices to a 32-bit one."""
        total.addmm_(left.to(total.dtype), right.to(total.dtype))

    def try_aside(self, call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> None:
        """Measure an op at new shapes before it runs in earnest, if that can be done."""
        if self.torch_device.type == "cpu" and (sizes := _measured_aside(call, info, args, kwargs)):
            call.need_bytes, call.workspace_bytes = sizes

    def run_first(self, call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> Any:
        """Run an op at new shapes, and note its workspace: what it allocates and frees again."""
        made = info.kernel(*args, **kwargs)
        call.results = layouts_of(tensors_in([made]))
        if call.need_bytes is None and self.torch_device.type == "cpu":
            call.workspace_bytes = guessed_workspace(info, call.operands, call.results)
        return made


def _measured_aside(call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> tuple[int, int] | None:
    """All that the op needs, and its workspace.

    Only a profiler sees a CPU's allocator, and the user may have one on. So another thread tries the op.
    """
    is_pure = info.is_pure_on(args) and not info.is_uninitialized
    is_pointwise = kind_of(info.type) is Kind.POINTWISE
    if not is_pure or (info.is_elementwise if is_pointwise else not guessed_workspace(info, call.operands, ())):
        return None
    with_grad = torch.is_grad_enabled()

    def measure() -> tuple[int, int] | None:
        if compat.is_profiling():
            return None
        given, options = mapped((args, kwargs), torch.Tensor, torch.Tensor.detach)
        with suppress(Exception):  # the real run will raise it
            with torch.set_grad_enabled(with_grad), compat.cpu_allocations() as changes:
                made = layouts_of(tensors_in([info.kernel(*given, **options)]))
            need_bytes = max(accumulate(changes, initial=0))
            return need_bytes, max(0, need_bytes - sum(result.nbytes for result in made))
        return None

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


class Accelerator(RuntimeDevice):
    has_allocator = True

    def __init__(self, device: torch.device, module: Any = None) -> None:
        super().__init__(device)
        self.module = module or torch.get_device_module(device)
        self._has_statistics = hasattr(self.module, "memory_stats_as_nested_dict")  # MPS has none
        # cuBLAS widens a bfloat16 product only from Ampere on, and early ROCm builds widen none.
        is_cuda = hasattr(self.module, "nvtx") and not torch.version.hip
        self._widens = is_cuda and self.module.get_device_capability(device) >= (8, 0)

    def _statistics(self) -> Any:
        return self.module.memory_stats_as_nested_dict(self.torch_device) if self._has_statistics else {}

    def _statistic(self, name: str, kind: str = "allocated_bytes") -> int:
        return int(self._statistics().get(kind, {}).get("all", {}).get(name, 0))

    def cache_flushes(self) -> int:
        return int(self._statistics().get("num_alloc_retries", 0))

    def may_be_filled_by(self, budget_bytes: int) -> bool:
        """Long sequences have had the allocator reserve half as much again as it allocates."""
        return 1.5 * budget_bytes > self.available_bytes(0)

    def split_bytes(self) -> int:
        return self._statistic("current", "inactive_split_bytes")

    def allocated_bytes(self) -> int:
        return self._statistic("current") if self._has_statistics else int(self.module.current_allocated_memory())

    def highest_bytes(self) -> int | None:
        return self._statistic("peak") if self._has_statistics else None

    def available_bytes(self, held_bytes: int) -> int:
        module, device = self.module, self.torch_device
        if not hasattr(module, "mem_get_info"):
            return usable_bytes(module.recommended_max_memory())
        free_bytes, total_bytes = module.mem_get_info(device)
        share = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        return usable_bytes(int(min(free_bytes + module.memory_reserved(device), share * total_bytes)))

    def stream(self) -> int | None:
        return compat.current_stream(self.module, self.torch_device) if hasattr(self.module, "current_stream") else None

    def host_link(self) -> Link | None:
        return Link(self.module, self.torch_device) if hasattr(self.module, "Stream") else None

    def is_capturing(self) -> bool:
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """A card's 16-bit product is far quicker than its 32-bit one."""
        total.add_(torch.mm(left, right, out_dtype=total.dtype) if self._widens else left @ right)

    def try_aside(self, call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> None:
        """On a card, a trial would need the same room."""

    def run_first(self, call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> Any:
        # Resetting the allocator's peak would spoil the user's own figure, so count all that the call frees.
        # MPS and `cudaMallocAsync` do not count that.
        before_bytes = self._statistic("freed") if self._has_statistics else 0
        made = info.kernel(*args, **kwargs)
        call.results = layouts_of(tensors_in([made]))
        if self._has_statistics and self._statistic("allocated"):
            call.workspace_bytes = self._statistic("freed") - before_bytes
        else:
            call.workspace_bytes = guessed_workspace(info, call.operands, call.results)
        return made


def device_for(device: torch.device) -> RuntimeDevice:
    return RuntimeDevice(device) if device.type in _HOSTS else Accelerator(device)
