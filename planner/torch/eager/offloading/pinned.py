"""Pinned host memory, which takes long to get, and so is got once and used again in every step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch

# PyTorch rounds each request up to a power of two, so we ask only for those. A value may lie in several slabs.
_LARGEST_SLAB_BYTES = 2**28
_GRAIN = 512
Extent = tuple[int, int, int]  # a slab's number, a start and a stop


class PinnedMemory:
    def __init__(self, limit_bytes: int, pin: Callable[[int], torch.Tensor], on_failure: Callable[[str], None]) -> None:
        self.limit_bytes, self._pin, self._on_failure = limit_bytes // _GRAIN * _GRAIN, pin, on_failure
        self.pinned_bytes = self.most_used_bytes = self._used_bytes = 0
        self._slabs: list[torch.Tensor] = []
        self._free: list[Extent] = []  # in order
        self._returned: deque[list[Extent]] = deque()  # a parcel may die at any moment, on any thread

    @property
    def used_bytes(self) -> int:
        while self._returned:
            extents = self._returned.popleft()
            self._used_bytes -= sum(stop - start for _, start, stop in extents)
            self._free = _merged(self._free + extents)
        return self._used_bytes

    @property
    def room_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes

    def take(self, size: int) -> list[Extent] | None:
        size = rounded(size)
        while size <= self.room_bytes and self.pinned_bytes - self._used_bytes < size:
            self._pin_a_slab()
        if size > self.room_bytes:
            return None
        self._used_bytes += size
        self.most_used_bytes, extents = max(self.most_used_bytes, self._used_bytes), []
        while size:
            slab, start, stop = self._free.pop(0)
            extents.append((slab, start, cut := min(stop, start + size)))
            self._free[:0], size = [(slab, cut, stop)] * (cut < stop), size - (cut - start)
        return extents

    def give_back(self, extents: list[Extent]) -> None:
        self._returned.append(extents)

    def pieces(self, extents: list[Extent], size: int) -> list[torch.Tensor]:
        """The first `size` bytes of them."""
        *whole, (last, start, stop) = extents
        cut = [*whole, (last, start, stop - (rounded(size) - size))]
        return [self._slabs[slab][start:stop] for slab, start, stop in cut]

    def _pin_a_slab(self) -> None:
        size = min(_LARGEST_SLAB_BYTES, 2 ** ((self.limit_bytes - self.pinned_bytes).bit_length() - 1))
        try:
            self._slabs.append(self._pin(size))
        except (RuntimeError, MemoryError) as error:
            self.limit_bytes = self.pinned_bytes
            self._on_failure(str(error).partition("\n")[0])
            return
        self._free.append((len(self._slabs) - 1, 0, size))
        self.pinned_bytes += size


def rounded(size: int) -> int:
    return -(-size // _GRAIN) * _GRAIN


def _merged(extents: list[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for slab, start, stop in sorted(extents):
        if merged and merged[-1][::2] == (slab, start):
            start = merged.pop()[1]
        merged.append((slab, start, stop))
    return merged
