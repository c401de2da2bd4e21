"""Follows a step that runs as plain eager, and says if it is outgrowing its record.

A card's allocator is asked before each block. A CPU's tells nothing, so there the saved tensors' sizes are summed.
"""

from __future__ import annotations

import weakref

import torch
from torch.nn import Parameter

from .. import compat
from .meter import Meter
from .record import PassKey, Record, scale_between
from .tape import Handle

_LEAST_EVIDENCE = 0.02  # of all that the record's step saved
_AMPLE = 4


class Counting:
    def __init__(self, meter: Meter, record: Record) -> None:
        self.meter, self.record = meter, record
        self.scale = 0.0  # of the step over its record, by all that has been seen
        self.packed_bytes, self._first_node = 0, compat.next_sequence_nr()
        self._handles: list[weakref.ref[Handle]] = []
        self._shows_saved = False
        self._least_bytes = 1 + _LEAST_EVIDENCE * max(level.scaled for level in record.eager_peak)

    @compat.untraced
    def pack(self, tensor: torch.Tensor) -> Handle:
        try:  # noqa: SIM105, since `suppress` would cost as much as all the rest
            self.packed_bytes += tensor.nbytes
        except RuntimeError:  # it is sparse
            pass
        if type(tensor) is Parameter:
            return Handle(tensor, tensor._version, 0)
        handle = Handle(tensor if tensor.is_leaf else tensor.detach(), tensor._version, id(tensor))
        self._handles.append(weakref.ref(handle))
        if self._shows_saved:
            with compat.overrides_off():
                self.meter.tracker.find_all([tensor])
        return handle

    def handles(self) -> list[Handle]:
        return [handle for reference in self._handles if (handle := reference()) is not None]

    def show_saved(self) -> None:
        """To the tracker, now that the record no longer speaks for them. Code between blocks may yet save more."""
        self._shows_saved = True
        self.meter.tracker.find_all(handle.tensor for handle in self.handles() if handle.tensor is not None)

    @property
    def peak_bytes(self) -> int:
        """Of the whole step, if it goes on like this."""
        return self.record.eager_peak.at(self.scale) + self.meter.shift_bytes

    def may_hold_more(self, key: PassKey) -> bool:
        """Whether it has run more ops than its record. Their temporaries need not be in scale with what they saved."""
        note, limit_bytes = self.record.exact_note_for(key), self.meter.limit_bytes
        if note is None or limit_bytes is None or _AMPLE * self.peak_bytes <= limit_bytes:
            return False
        return compat.next_sequence_nr() - self._first_node > note.nodes_before

    def fits(self, key: PassKey, given: tuple[int, ...]) -> bool:
        """Before a pass."""
        if (note := self.record.exact_note_for(key)) is None:
            return False
        meter, growth = self.meter, scale_between(given, note.given)
        if meter.device.has_allocator:
            meter.note_peak(level := meter.level(), "")
            held_bytes, expected_bytes = (
                level - self.meter.shift_bytes - note.eager_start.fixed,
                note.eager_start.scaled,
            )
        else:
            held_bytes, expected_bytes = self.packed_bytes - note.packed.fixed, note.packed.scaled
        if expected_bytes >= self._least_bytes:
            self.scale = max(held_bytes / expected_bytes, growth if key.phase == "forward" else 0.0)
        else:  # attention may grow with the square of the length
            self.scale = max(growth, growth * growth, (held_bytes - expected_bytes) / self._least_bytes)
        return meter.limit_bytes is None or self.peak_bytes <= meter.limit_bytes
