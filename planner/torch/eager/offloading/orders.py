"""Chooses, for each tape of a step, how much to recompute and how much to send to the host.

The link is a second timeline. While a tape's successor runs forward, the link can carry away its rate times that time,
at no cost. So the tapes' ladders are descended together, the cheapest rung first, until what is left is no more than
the card, the link and the host can take. Once a rung costs more than waiting for the link would, the card waits.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from ....support.errors import InvalidSchedule


class Level(NamedTuple):
    """Of a ladder."""

    price: float  # of the rung that leads to it, in microseconds for each byte
    sizes: tuple[int, ...]  # of the values that are kept there, the largest first


class Stop(NamedTuple):
    """One tape. Tapes are listed as they close."""

    levels: Sequence[Level]
    forward_us: float
    room_bytes: int  # for what this tape and all before it keep on the card, while any later pass runs


class Means(NamedTuple):
    host_bytes: int
    link_bytes_per_us: float
    card_bytes_per_us: float  # a copy reads and writes the card's memory too
    host_us: float  # that each value's two copies take of Python

    def price(self, size: int) -> float:
        return 2 / self.card_bytes_per_us + self.host_us / max(1, size)


class Order(NamedTuple):
    kept_bytes: int  # once it has dropped what it is to recompute
    sent_bytes: int  # of those


class Orders(NamedTuple):
    by_stop: list[Order]
    waits: bool  # whether the card may have to wait for the link
    is_enough: bool


def make_orders(stops: Sequence[Stop], means: Means) -> Orders:
    rungs = sorted((level.price, at) for at, stop in enumerate(stops) for level in stop.levels[1:])
    # A value that is quicker to make again than to copy is never sent.
    least = [
        sum(level.price <= means.price(max(stop.levels[0].sizes, default=0)) for level in stop.levels[1:])
        for stop in stops
    ]
    first_dear = bisect_left(rungs, (1 / means.link_bytes_per_us,))

    def after(count: int) -> Orders:
        """The first `count` events are rungs, with the one at which the card begins to wait among them."""
        depths, waits = [0] * len(stops), count > first_dear
        for _, at in rungs[: count - waits]:
            depths[at] += 1
        return _fill(stops, list(map(max, depths, least)), means, waits)

    counts = range(len(rungs) + 2)
    orders = after(min(counts[-1], bisect_left(counts, True, key=lambda count: after(count).is_enough)))
    verify(stops, means, orders)
    return orders


def _fill(stops: Sequence[Stop], depths: list[int], means: Means, waits: bool) -> Orders:
    """The earliest tapes send first, since that makes room for the most passes."""
    kept = [stop.levels[depth].sizes for stop, depth in zip(stops, depths, strict=True)]
    excess, total_bytes = [], 0
    for stop, sizes in zip(stops, kept, strict=True):
        total_bytes += sum(sizes)
        excess.append(total_bytes - stop.room_bytes)
    orders, sent_bytes, is_enough = [], 0, True
    for at, (stop, sizes) in enumerate(zip(stops, kept, strict=True)):
        # A copy that is in flight has not yet made room, and in backward one that comes back early takes it again.
        wanted_bytes = max(excess[at + (not waits) :], default=0) - sent_bytes
        allowed_bytes = means.host_bytes - sent_bytes
        if not waits:
            allowed_bytes = min(allowed_bytes, int(means.link_bytes_per_us * stop.forward_us))
        own_bytes = 0
        for size in sizes:
            own_bytes += size * (own_bytes < wanted_bytes and own_bytes + size <= allowed_bytes)
        is_enough &= excess[at] <= sent_bytes + own_bytes * waits
        sent_bytes += own_bytes
        orders.append(Order(sum(sizes), own_bytes))
    return Orders(orders, waits, is_enough)


def verify(stops: Sequence[Stop], means: Means, orders: Orders) -> None:
    """Replays the forward pass. Backward holds the same at each tape, with the copies going the other way."""
    on_card_bytes = on_host_bytes = in_flight_bytes = 0
    for number, (stop, order) in enumerate(zip(stops, orders.by_stop, strict=True)):
        on_card_bytes += order.kept_bytes - in_flight_bytes
        on_host_bytes, in_flight_bytes = on_host_bytes + order.sent_bytes, order.sent_bytes
        faults = {
            "keeps what no level of its ladder has": all(sum(level.sizes) != order.kept_bytes for level in stop.levels),
            "sends more than it keeps": order.sent_bytes > order.kept_bytes,
            "passes the limit of the host's memory": on_host_bytes > means.host_bytes,
            "sends more than the link can carry": not orders.waits
            and in_flight_bytes > means.link_bytes_per_us * stop.forward_us,
            "passes the budget with its copies in flight": orders.is_enough
            and on_card_bytes - in_flight_bytes * orders.waits > stop.room_bytes,
        }
        for fault in (fault for fault, is_there in faults.items() if is_there):
            raise InvalidSchedule(f"the plan for offloading {fault}, at segment {number}")
