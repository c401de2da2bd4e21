"""The simulated card, with a link to pinned host memory.

Its copies run as early or as late as their events allow. Whatever a missing event leaves open goes wrong: a copy that
overtakes a kernel gets poison, and so does a kernel that overtakes a copy, or a copy whose source has been freed.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from planner.cost.devices import DEFAULT_DEVICE
from planner.support.attributes import attribute_replaced
from planner.torch import compat
from planner.torch.eager.offloading.link import Link
from tests.torch.card import Card, Stream, aten

POISON = 255  # as a float of any width, it is NaN
SLOW = replace(DEFAULT_DEVICE, single_flops_per_s=5e10)  # so that a small product is worth a copy


class LinkedCard(Card):
    def __init__(self, copies="late", pinnable_bytes=2**40, **options):
        super().__init__(**options)
        self.copies, self.pinnable_bytes = copies, pinnable_bytes
        self.pinned, self.queue, self.carried_bytes = {}, [], {"to host": 0, "to card": 0}
        self.default_stream.wait_event = partial(self._wait, self.default_stream)

    @contextmanager
    def installed(self):
        with attribute_replaced(Link, "pin", lambda _, size: self._pin(size)), super().installed():
            yield self

    def module(self):
        module = super().module()
        module.Stream, module.stream = lambda _: self._new_link(), self._on_link
        return module

    def _pin(self, size):
        if sum(slab.nbytes for slab in self.pinned.values()) + size > self.pinnable_bytes:
            raise RuntimeError("CUDA error: out of memory")
        with compat.modes_off():
            slab = torch.full((size,), POISON, dtype=torch.uint8)
        self.pinned[id(slab.untyped_storage())] = slab
        return slab

    def _new_link(self):
        link = Stream(next(self.stream_ids))
        link.record_event = lambda: link.seen.copy()
        return link

    @contextmanager
    def _on_link(self, link):
        outer, self.local.stream = self.current_stream, link
        try:
            yield
        finally:
            self.local.stream = outer

    def _meet(self, items, is_postponed=False):
        return super()._meet([item for item in items if not self._is_pinned(item)], is_postponed)

    def _is_pinned(self, item):
        is_plain = type(item) is torch.Tensor and item.layout is torch.strided
        return is_plain and id(item.untyped_storage()) in self.pinned

    @compat.untraced
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not aten.copy_.default or not any(map(self._is_pinned, args[:2])):
            return super().__torch_dispatch__(op, types, args, kwargs)
        link, is_to_host = self.current_stream, self._is_pinned(args[0])
        piece, part = args[:2] if is_to_host else args[1::-1]
        [memory] = self._meet([part])
        is_too_soon = memory.written_at is not None and link.seen[memory.written_at[0]] < memory.written_at[1]
        link.seen[link] += 1
        self.carried_bytes["to host" if is_to_host else "to card"] += part.nbytes
        work = partial(self._carry, memory, part.storage_offset(), piece, is_to_host)
        if not is_to_host:
            memory.written_at = link, link.seen[link]
        if self.copies == "late":
            self.queue.append((link, link.seen[link], work))
            if not is_to_host:
                part.fill_(POISON)
        elif is_too_soon:
            args[0].fill_(POISON)
        else:
            work()
        return args[0]

    def _carry(self, memory, start, piece, is_to_host):
        with compat.modes_off(), compat.overrides_off():
            if (storage := memory()) is not None:
                part = torch.empty(0, dtype=torch.uint8).set_(storage, start, piece.shape)
                piece.copy_(part) if is_to_host else part.copy_(piece)
            elif is_to_host:
                piece.fill_(POISON)
            else:
                self.races.append("a copy writes to memory that has been freed")

    def _wait(self, stream, event):
        stream.seen |= event
        self.finish_copies(event)

    def finish_copies(self, event=None):
        while self.queue and (event is None or self.queue[0][1] <= event[self.queue[0][0]]):
            self.queue.pop(0)[2]()
