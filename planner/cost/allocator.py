"""PyTorch's CUDA caching allocator, with its default settings or with expandable segments.

The allocator takes segments from the card and cuts blocks out of them. A freed block merges with its free neighbours,
but a segment goes back to the card only when the card is full and the whole segment is free. So the card sees
*reserved* memory, which exceeds what tensors have *allocated*. The rules are those of
c10/cuda/CUDACachingAllocator.cpp and c10/core/AllocatorConfig.h.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

_MIB = 2**20
_GRAIN = 512
_SMALL_REQUEST, _SMALL_SEGMENT = _MIB, 2 * _MIB
_MEDIUM_REQUEST, _MEDIUM_SEGMENT = 10 * _MIB, 20 * _MIB
_LARGE_GRAIN = 2 * _MIB
_ENDLESS = 2**60

# Planned steps leave 3 to 6% of their segments unused. The fixed part is cuBLAS's workspaces, at their largest.
_UNUSED_PERCENT, _FIXED_RESERVE_BYTES = 6, 64 * _MIB


def usable_bytes(free_bytes: int) -> int:
    """How much tensors may hold out of that much free device memory, after the allocator's reserve."""
    return max(0, (free_bytes - _FIXED_RESERVE_BYTES) * 100 // (100 + _UNUSED_PERCENT))


class CardFull(Exception):
    """The request that would raise `torch.OutOfMemoryError`."""


@dataclass(slots=True, eq=False)
class Block:
    address: int
    size: int
    pool: list[tuple[int, int, Block]]
    is_free: bool = True
    before: Block | None = None
    after: Block | None = None


class CachingAllocator:
    def __init__(self, capacity_bytes: int | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self.allocated_bytes = self.reserved_bytes = self.peak_allocated_bytes = self.peak_reserved_bytes = 0
        self._next_address = self.cache_flushes = 0  # PyTorch calls the latter `num_alloc_retries`
        # Each stream has a pool for small requests and one for large. A pool lists free blocks by size and address.
        self._pools: dict[tuple[int, bool], list[tuple[int, int, Block]]] = defaultdict(list)

    def allocate(self, requested_bytes: int, stream: int = 0) -> Block:
        size = _rounded(max(requested_bytes, 1), _GRAIN)
        is_small = size <= _SMALL_REQUEST
        pool = self._pools[stream, is_small]
        at = bisect_left(pool, (size,))
        block = pool.pop(at)[2] if at < len(pool) else Block(*self._new_segment(size, is_small), pool)
        spare = block.size - size
        if self._is_split(spare, is_small):
            rest = Block(block.address + size, spare, pool, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.after, block.size = rest, size
            insort(pool, (spare, rest.address, rest))
        block.is_free = False
        self.allocated_bytes += block.size
        if self.allocated_bytes > self.peak_allocated_bytes:
            self.peak_allocated_bytes = self.allocated_bytes
        return block

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.size
        pool = block.pool
        if (before := block.before) and before.is_free:
            del pool[bisect_left(pool, (before.size, before.address))]
            block.address, block.size, block.before = before.address, block.size + before.size, before.before
            if block.before:
                block.before.after = block
        if (after := block.after) and after.is_free:
            del pool[bisect_left(pool, (after.size, after.address))]
            block.size, block.after = block.size + after.size, after.after
            if block.after:
                block.after.before = block
        block.is_free = True
        insort(pool, (block.size, block.address, block))

    def _is_split(self, spare: int, is_small: bool) -> bool:
        return spare >= _GRAIN if is_small else spare > _SMALL_REQUEST

    @property
    def split_bytes(self) -> int:
        """Free, but in segments that also hold tensors. PyTorch calls them `inactive_split_bytes`."""
        return sum(size for pool in self._pools.values() for size, _, block in pool if block.before or block.after)

    def _new_segment(self, size: int, is_small: bool) -> tuple[int, int]:
        """Its address and size."""
        size = (
            _SMALL_SEGMENT if is_small else _MEDIUM_SEGMENT if size < _MEDIUM_REQUEST else _rounded(size, _LARGE_GRAIN)
        )
        if self.capacity_bytes is not None and self.reserved_bytes + size > self.capacity_bytes:
            self.cache_flushes += 1
            self._release_free_segments()
            if self.reserved_bytes + size > self.capacity_bytes:
                raise CardFull
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self._next_address += size
        return self._next_address - size, size

    def _release_free_segments(self) -> None:
        for pool in self._pools.values():
            self.reserved_bytes -= sum(size for size, _, block in pool if not (block.before or block.after))
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class ExpandableAllocator(CachingAllocator):
    """With `expandable_segments:True`. Each pool has one segment, a range of addresses that has no end.

    Memory is mapped into it by the page, and when the card is full every page that holds no tensor goes back. So little
    is reserved beyond what is allocated.
    """

    def __init__(self, capacity_bytes: int | None = None) -> None:
        super().__init__(capacity_bytes)
        self._mapped: dict[tuple[int, bool], int] = {}  # by pool, with a bit for each page
        self._live: dict[Block, tuple[int, bool]] = {}

    def allocate(self, requested_bytes: int, stream: int = 0) -> Block:
        size = _rounded(max(requested_bytes, 1), _GRAIN)
        if (key := (stream, size <= _SMALL_REQUEST)) not in self._mapped:
            self._mapped[key], pool = 0, self._pools[key]
            pool.append((_ENDLESS, 0, Block(0, _ENDLESS, pool)))
        peak_bytes, block = self.peak_allocated_bytes, super().allocate(size, stream)
        self._live[block] = key
        self._map(block, key)
        if self.capacity_bytes is not None and self.reserved_bytes > self.capacity_bytes:
            self.cache_flushes += 1
            self._release_free_segments()
            if self.reserved_bytes > self.capacity_bytes:
                self.free(block)
                self._release_free_segments()
                self.peak_allocated_bytes = peak_bytes
                raise CardFull
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        return block

    def free(self, block: Block) -> None:
        del self._live[block]
        super().free(block)

    @property
    def split_bytes(self) -> int:
        return 0

    def _is_split(self, spare: int, is_small: bool) -> bool:
        return spare >= _GRAIN

    def _map(self, block: Block, key: tuple[int, bool]) -> None:
        page_bytes = _SMALL_SEGMENT if key[1] else _MEDIUM_SEGMENT
        first, last = block.address // page_bytes, (block.address + block.size - 1) // page_bytes
        if new := ((2 << last) - (1 << first)) & ~self._mapped[key]:
            self._mapped[key] |= new
            self.reserved_bytes += page_bytes * new.bit_count()

    def _release_free_segments(self) -> None:
        self._mapped, self.reserved_bytes = dict.fromkeys(self._mapped, 0), 0
        for block, key in self._live.items():
            self._map(block, key)
