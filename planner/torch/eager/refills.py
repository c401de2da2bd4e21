"""Weights that are streamed: each is copied into a reused buffer just before its layer runs.

Keeping the old contents at every such write would pile the whole model up on the device. So to a tape the contents are
a value like any other, which a call of `refilled` makes again from the copy's source, in a buffer of our own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import compat
from .op_info import is_plain
from .replay import copy_of
from .suspects import Suspect
from .tracker import FIXED, Cell, Tracker


def refilled(source: torch.Tensor, shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device).copy_(source.detach())


@dataclass
class Refill:
    buffer: torch.Tensor
    version: int  # that the buffer's readers will see, unless code out of our sight writes there
    source: torch.Tensor
    source_cell: Cell
    source_version: int
    suspect: Suspect | None  # if NumPy or the like shares the source
    uses: list[tuple[Any, int]] = field(default_factory=list)  # tapes, weakly, with their numbers for the source


class Refills:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.by_buffer: dict[Cell, Refill] = {}
        self.resident: Callable[[], Iterable[torch.Tensor]] = tuple  # the weights and the buffers
        self._owners: dict[Cell, weakref.ref[torch.Tensor]] = {}
        self._is_shared_memory_reused = False  # as a staging buffer, which is written with no sign

    def clear(self) -> None:
        self.by_buffer.clear()
        self._owners.clear()

    def note(self, buffer: torch.Tensor, source: Any) -> None:
        """After `buffer.copy_(source)`."""
        if not (isinstance(source, torch.Tensor) and is_plain(source) and is_plain(buffer)):
            return
        if source.is_inference() or buffer.is_inference():
            return
        cell, storage = self.tracker.find(buffer.untyped_storage()), source.untyped_storage()
        if not (cell.group & FIXED and buffer.is_contiguous() and buffer.nbytes == cell.nbytes > 0):
            return
        self.tracker.leave_out_if_lent(storage)
        source_cell, is_shared = self.tracker.find(storage), not storage.resizable()
        takes_no_room = is_shared or source_cell.group & FIXED or not source_cell.nbytes
        if not takes_no_room or source_cell is cell or (is_shared and self._is_shared_memory_reused):
            return
        version = self._version_of(cell, buffer)
        suspect = Suspect(storage, "through NumPy") if is_shared else None
        self.by_buffer[cell] = Refill(buffer.detach(), version, source.detach(), source_cell, source._version, suspect)

    def _version_of(self, cell: Cell, buffer: torch.Tensor) -> int:
        """That of the model's own tensor, since `.data` counts versions of its own."""
        if cell not in self._owners:
            found = (each for each in self.resident() if is_plain(each) and each.untyped_storage() is cell.storage())
            self._owners[cell] = weakref.ref(next(found, buffer))
        owner = self._owners[cell]()
        return compat.version_of(buffer if owner is None else owner)

    def of(self, cell: Cell, reader: torch.Tensor) -> Refill | None:
        refill = self.by_buffer.get(cell)
        if refill is None or (reader._version, refill.source._version) != (refill.version, refill.source_version):
            return None
        return None if cell.has_stale_cast and reader.requires_grad else refill

    def before_write(self, cell: Cell, copy: Callable[[], torch.UntypedStorage]) -> None:
        """If a source has changed unseen, its buffer has what the tapes want for this last moment."""
        refill = self.by_buffer.pop(cell, None)
        if refill is not None and refill.suspect is not None and refill.suspect.has_changed():
            self._is_shared_memory_reused = True
            for reference, value in refill.uses:
                if (tape := reference()) is not None and value in tape.held:
                    with compat.overrides_off():
                        tape.hold(value, copy_of(refill.buffer, copy()))
                    tape.suspects.pop(value, None)
        for each in [each for each, other in self.by_buffer.items() if other.source_cell is cell]:
            del self.by_buffer[each]
