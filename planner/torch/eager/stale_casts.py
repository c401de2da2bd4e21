"""Autocast casts a weight once, and goes on with that cast if the weight is written before its block ends.

A rerun would cast afresh. So no call that reads such a weight under autocast goes on a tape. The tape finds most of
these writes by itself, and this module those that it cannot see.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compat
from .tracker import Cell, Tracker


class StaleCasts:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.cells: list[Cell] = []  # each `has_stale_cast`
        self.has_cast = False  # whether a call of this step has returned under autocast
        self.uncached: dict[Cell, torch.Tensor] = {}  # weights that chunks have cast themselves, past autocast's cache
        self._versions: list[int] = []  # of the weights, after a call under autocast that no tape has seen
        self._has_same_cache: Callable[[], bool] = lambda: False
        # Of the latest autocast block that was open after a call: whether it still is, and the weights' versions then.
        self._is_block_open: Callable[[], bool] = lambda: False
        self._versions_in_block: list[int] = []
        self._updated: set[int] = set()  # the ids of the weights that an optimizer has stepped since

    def begin_step(self, weights: Sequence[torch.Tensor]) -> None:
        self._versions, self.uncached, self.has_cast = [], {}, False
        # A step may end, as after an interrupted backward pass, while autocast's block goes on.
        while self.cells and not self._has_same_cache():
            self.cells.pop().has_stale_cast = False
        if self._is_block_open():
            pairs = zip(weights, self._versions_in_block, strict=False)
            written = (
                each for each, version in pairs if compat.version_of(each) != version or id(each) in self._updated
            )
            for cell in self.tracker.find_all(written):
                if not cell.has_stale_cast:
                    self.note_write(cell)

    def after_call(self, weights: Sequence[torch.Tensor]) -> None:
        if compat.is_any_autocast_enabled():
            self.has_cast = True
            if not self._is_block_open():
                self._is_block_open = compat.watch_autocast_cache(self.tracker.device)
                self._versions_in_block, self._updated = list(map(compat.version_of, weights)), set()

    def before_update(self, optimizer: Any) -> None:
        """A fused one counts no version."""
        if self._is_block_open():
            groups = optimizer.param_groups
            self._updated.update(id(each) for group in groups for each in group["params"] if each.grad is not None)

    def after_eager_call(self, weights: Sequence[torch.Tensor]) -> None:
        if compat.is_any_autocast_enabled() and not self._versions:
            self._versions = list(map(compat.version_of, weights))

    def before_first_tape(self, weights: Sequence[torch.Tensor]) -> None:
        """Of a step that has run as eager so far."""
        pairs = zip(weights, self._versions, strict=False)
        for cell in self.tracker.find_all(weight for weight, version in pairs if compat.version_of(weight) != version):
            self.note_write(cell)
        self.after_eager_call(weights)  # the blocks before this one have cast their weights on no tape

    def note_write(self, cell: Cell) -> None:
        if cell.is_weight and compat.is_any_autocast_enabled() and compat.backward_id() == -1:
            cell.has_stale_cast, cell.dtype = True, None
            self.cells.append(cell)
            if not self._has_same_cache():
                self._has_same_cache = compat.watch_autocast_cache(self.tracker.device)
            if (weight := self.uncached.pop(cell, None)) is not None:
                with compat.overrides_off(), torch.enable_grad():  # this leaves the cast in the cache, as eager has it
                    torch.matmul(weight, weight.new_empty(weight.shape[-1], 0))
