"""Sends the values of closed tapes to the host, and fetches them ahead of their backward passes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from math import ceil, log

import torch

from ... import compat
from ..device import RuntimeDevice
from ..host_time import HOST_US
from ..record import PassKey, Record
from ..room import Room
from ..tape import Tape
from .forecast import stops_of
from .link import Link
from .orders import Means, Order, make_orders
from .parcel import Parcel
from .pinned import PinnedMemory, rounded

COPY_HOST_US = 4 * HOST_US  # for a switch of streams, two events and the copy
_SCALE_STEP = 1.02  # steps whose sizes differ by less share their orders
_MOST_FORECASTS = 64
_BLOCKS_AHEAD = 2


class Offloader:
    def __init__(
        self, room: Room, device: RuntimeDevice, link: Link, host_bytes: int, warn: Callable[[str], None]
    ) -> None:
        self.room, self.device, self.link = room, device, link
        self.memory = PinnedMemory(host_bytes, link.pin, warn)
        self.sent_bytes = 0  # in this step
        self._is_checking, self._has_followed_orders = True, False
        self._forecasts: dict[tuple[Record, int, int, int], dict[PassKey, tuple[Order, float]]] = {}
        self._orders: dict[PassKey, tuple[Order, float]] | None = None  # of this step, each with its pass's time
        self._on_card: list[tuple[weakref.ref[Parcel], weakref.ref[Tape]]] = []
        self._now_us = self._link_free_us = 0.0  # modelled

    def begin_step(self) -> None:
        """What comes back is compared with what was sent, up to the first planned step. That makes the host wait."""
        self._is_checking = not self._has_followed_orders
        self._orders, self.sent_bytes = None, 0

    # Sending

    def follow_orders(self, tape: Tape, record: Record, scale: float, limit_bytes: int) -> None:
        """For a tape that a planned step has just closed."""
        if self._orders is None:
            self._orders = self._orders_for(record, scale, limit_bytes)
        order, forward_us = self._orders.get(tape.key, (Order(0, 0), 0.0))
        self._now_us += forward_us
        if order.sent_bytes:
            with self.room.lock:
                self.room.descend(tape, order.kept_bytes)
                self._send_from(tape, order.sent_bytes, order.sent_bytes)
                self._has_followed_orders |= bool(tape.away)

    def _orders_for(self, record: Record, scale: float, limit_bytes: int) -> dict[PassKey, tuple[Order, float]]:
        size_class, grain = ceil(log(max(scale, 1e-9), _SCALE_STEP) - 1e-9), max(1, limit_bytes.bit_length() - 10)
        if (key := (record, size_class, limit_bytes >> grain << grain, self.memory.room_bytes)) not in self._forecasts:
            if len(self._forecasts) > _MOST_FORECASTS:
                self._forecasts.clear()
            stops, rates = stops_of(record, self.room, _SCALE_STEP**size_class, key[2]), self.room.costs.rates
            means = Means(key[3], rates.host_link_bytes_per_s / 1e6, rates.bytes_per_s / 1e6, 2 * COPY_HOST_US)
            orders = make_orders(list(stops.values()), means).by_stop
            self._forecasts[key] = {at: (order, stops[at].forward_us) for at, order in zip(stops, orders, strict=True)}
        return self._forecasts[key]

    def _sendable(self, tape: Tape) -> Iterator[int]:
        """The values that nothing but this tape can reach, so that nobody can write to them and their memory can go."""
        free = tape.segment.structure.free
        for value, tensor in tape.held.items():
            is_own = value not in free and value not in tape.away and value not in tape.dropped
            if is_own and tape.sizes[value] and compat.storage_tensors(tensor) == tape.users(value):
                yield value

    def sendable_bytes(self, own: Tape | None) -> int:
        """From other tapes than this one, if the host had room."""
        return sum(tape.segment.bytes_of(self._sendable(tape)) for tape in self.room.tapes() if tape is not own)

    def _send_from(self, tape: Tape, wanted_bytes: float, allowed_bytes: float) -> None:
        if tape.stream != self.device.stream() or self.device.is_capturing():
            return
        for value in sorted(self._sendable(tape), key=lambda value: -tape.sizes[value]):
            size = rounded(tape.sizes[value])
            if wanted_bytes <= 0 or size > allowed_bytes or tape.is_stale(value):
                continue
            with torch.inference_mode(False), compat.overrides_off(), compat.unwatched():
                if (extents := self.memory.take(size)) is None:
                    continue
                parcel = Parcel(self.link, self.memory, extents, self.room.tracker)
                parcel.send(tape.held[value], self._is_checking)
            tape.away[value] = parcel
            tape.drop(value, True)
            link_us = 1e6 * size / self.room.costs.rates.host_link_bytes_per_s
            parcel.done_us = self._link_free_us = max(self._link_free_us, self._now_us) + link_us
            self._on_card.append((weakref.ref(parcel), tape.reference))
            wanted_bytes, allowed_bytes, self.sent_bytes = (
                wanted_bytes - size,
                allowed_bytes - size,
                self.sent_bytes + size,
            )

    # Making room

    def clear_card(self, aim_bytes: float, may_wait: bool) -> None:
        """Let go of the card's copies of what the host has, or will have: the oldest first."""
        is_late, staying = may_wait or compat.backward_id() != -1, []
        for entry in self._on_card:
            if (parcel := entry[0]()) is None or not parcel.is_on_card:
                continue
            is_done = is_late or parcel.done_us <= self._now_us
            if is_done and self.room.tracker.counted_bytes > aim_bytes and entry[1]() not in self.room.busy:
                parcel.leave_card()
            else:
                staying.append(entry)
        self._on_card = staying

    def send_at_once(self, aim_bytes: float) -> None:
        """When nothing cheap is left to drop. The card waits for these copies."""
        self.clear_card(aim_bytes, may_wait=True)
        for tape in self.room.tapes():
            if (short_bytes := self.room.tracker.counted_bytes - aim_bytes) > 0 and tape.rungs == []:
                if tape not in self.room.busy:
                    self._send_from(tape, short_bytes, float("inf"))
                self.clear_card(aim_bytes, may_wait=True)

    # Fetching

    def fetch_ahead(self, own: Tape, spare_bytes: int) -> None:
        """As this tape's backward pass begins. Room has been made for its own values, and this much is left."""
        for parcel in own.away.values() if own.share_bytes is None else ():
            parcel.fetch()
        for tape in reversed(self.room.tapes()):
            if not 0 <= own.rank - tape.rank <= _BLOCKS_AHEAD or tape.run == own.run or tape.stream != own.stream:
                continue
            for parcel in tape.away.values():
                if not parcel.is_on_card and parcel.nbytes <= spare_bytes:
                    spare_bytes -= parcel.nbytes
                    parcel.fetch()
                    self._on_card.append((weakref.ref(parcel), tape.reference))
