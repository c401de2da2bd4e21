"""The allocations of a training run, in order, and what they come to on a card."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import NamedTuple

from .allocator import Block, CachingAllocator, CardFull, ExpandableAllocator

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, LIBRARIES = "weights", "gradients", "optimizer", "activations", "libraries"


class Footprint(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int


@dataclass
class Trace:
    sizes: list[int] = field(default_factory=list)  # by allocation
    roles: dict[int, str] = field(default_factory=dict)  # of those that are not activations
    streams: dict[int, int] = field(default_factory=dict)  # of those that are not on the default one
    events: list[int] = field(default_factory=list)  # n allocates the nth, and ~n frees it
    last_step_at: int = 0  # the events from here on repeat, and what they never free is allocated only once
    is_expandable: bool = False  # as the allocator's setting `expandable_segments`
    live_bytes: int = field(default=0, compare=False)  # while it is being written

    def allocate(self, size: int, role: str = ACTIVATIONS, stream: int = 0) -> int:
        number = len(self.sizes)
        self.sizes.append(size)
        self.events.append(number)
        self.live_bytes += size
        if role != ACTIVATIONS:
            self.roles[number] = role
        if stream:
            self.streams[number] = stream
        return number

    def free(self, number: int) -> None:
        self.events.append(~number)
        self.live_bytes -= self.sizes[number]

    def take_back(self, position: int) -> None:
        """The allocation at this position never happened."""
        self.live_bytes -= self.sizes[self.events.pop(position)]

    def copy(self) -> Trace:
        return Trace(
            self.sizes.copy(),
            self.roles.copy(),
            self.streams.copy(),
            self.events.copy(),
            self.last_step_at,
            self.is_expandable,
        )

    def footprint(self, capacity_bytes: int | None = None) -> Footprint | None:
        """The caching allocator's peaks, or None if it runs out of memory."""
        allocator, sizes, streams = (
            (ExpandableAllocator if self.is_expandable else CachingAllocator)(capacity_bytes),
            self.sizes,
            self.streams,
        )
        blocks: dict[int, Block] = {}
        try:
            for event in self._two_steps():
                if event < 0:
                    if block := blocks.pop(~event, None):
                        allocator.free(block)
                elif sizes[event]:
                    blocks[event] = allocator.allocate(sizes[event], streams.get(event, 0))
        except CardFull:
            return None
        return Footprint(allocator.peak_allocated_bytes, allocator.peak_reserved_bytes)

    def peak_bytes(self) -> int:
        """Of the tensors alone, with no rounding."""
        return max(self._totals(self._two_steps()), default=0)

    def peak_by_role(self) -> dict[str, int]:
        events = self._two_steps()
        totals = self._totals(events)
        held = dict.fromkeys((WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, LIBRARIES), 0)
        for event in events[: totals.index(max(totals)) + 1]:
            number = max(event, ~event)
            held[self.roles.get(number, ACTIVATIONS)] += self.sizes[number] if event >= 0 else -self.sizes[number]
        return held

    def rescaled(self, prime: int, recorded_batch: int, batch: int) -> Trace:
        """At another batch. The recorded one has a prime factor that no other length has, and that marks what grows."""

        def scaled(size: int) -> int:
            return -(-scaled(size // prime) * batch * prime // recorded_batch) if size and size % prime == 0 else size

        known = {size: scaled(size) for size in set(self.sizes)}
        return replace(self, sizes=[known[size] for size in self.sizes])

    def _two_steps(self) -> list[int]:
        """An optimizer's state is made after the first step, so only the second shows the peak."""
        last = self.events[self.last_step_at :]
        present = set(last)
        return list(chain(self.events, (event for event in last if ~event in present)))

    def _totals(self, events: list[int]) -> list[int]:
        sizes = self.sizes
        return list(accumulate([sizes[event] if event >= 0 else -sizes[~event] for event in events]))
