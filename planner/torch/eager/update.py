"""The peak of an optimizer's update, which a budget covers but no plan can lower.

A card's allocator tells it. On a CPU it is worked out for PyTorch's own optimizers, and watched for any other.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from . import resident
from .op_calls import OpCall
from .shared import Shared
from .state import State
from .tracker import Tracker
from .watcher import Watcher


class Update:
    def __init__(self, state: State) -> None:
        self.state = state
        self.peak_bytes = 0  # of the state, the gradients and the temporaries
        self.latest_bytes = 0  # with all else that was held then
        self._watcher: Watcher | None = None
        self._watched_bytes = 0
        self._highest_before: int | None = None
        self._state_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def announce(self, state_bytes: int, device: torch.device) -> None:
        """For an optimizer that `apply` was told of, before it has stepped."""
        state = self.state
        if state.announced is not None and not state.optimizers:
            self.peak_bytes = state_bytes + state.gradient_bytes(device) + state.announced_bytes + state.temporary_bytes

    def begin(self, optimizer: Any, shared: Shared) -> None:
        self.abandon()
        self._highest_before = shared.device.highest_bytes()
        if optimizer in self.state.optimizers or type(optimizer).__module__.startswith("torch.optim"):
            return
        tracker, self._watched_bytes = Tracker(shared.device.torch_device), 0
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        tracker.find_all([*weights, *(weight.grad for weight in weights if weight.grad is not None)])

        def note(call: OpCall) -> None:
            self._watched_bytes = max(self._watched_bytes, tracker.live_bytes + call.workspace_bytes)

        self._watcher = Watcher(tracker, shared.device, {}, lambda _: None, note, lambda: False)
        self._watcher.__enter__()

    def abandon(self) -> None:
        """Stop watching. PyTorch calls no hook after an update that has raised."""
        watcher, self._watcher = self._watcher, None
        if watcher is not None and compat.top_dispatch_mode() is watcher:
            watcher.__exit__(None, None, None)

    def end(self, optimizer: Any, shared: Shared, level: Callable[[], int], wants_level: bool) -> bool:
        """Whether `latest_bytes` is new."""
        state, watcher, device = self.state, self._watcher, shared.device
        self.abandon()
        if is_new := optimizer not in state.optimizers:
            state.is_stale = True
            if watcher is None:
                state.optimizers[optimizer] = resident.optimizer_needs(optimizer, [], device.torch_device)[1]
            else:
                state.optimizers[optimizer] = max(0, self._watched_bytes - watcher.tracker.live_bytes)
        if compat.backward_id() != -1:
            return False
        # A weight gets its state with its first gradient, which comes late for a skipped layer or a rare expert.
        count = len(optimizer.state)
        wants_level |= count != self._state_counts.get(optimizer)
        self._state_counts[optimizer] = count
        highest_bytes = device.highest_bytes()
        has_risen = None not in (highest_bytes, self._highest_before) and highest_bytes != self._highest_before
        if is_new or wants_level:
            state.is_stale, temporary_bytes = True, state.optimizers[optimizer]
            self.latest_bytes = min(level() + temporary_bytes, highest_bytes or 2**62)
            gradient_bytes = sum(each.nbytes for each in resident.local_tensors(state.gradients(), device.torch_device))
            self.peak_bytes = state.count(shared.room.tracker) + gradient_bytes + temporary_bytes
        if has_risen and highest_bytes is not None:
            self.latest_bytes = highest_bytes
        self._highest_before = None
        return is_new or wants_level or has_risen
