"""A minimum cut whose arcs cost time and bytes, exact in 64-bit integers on the kernel's max-flow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..search._kernel import UNCUTTABLE, minimum_cut

SOURCE, SINK = 0, 1
_ALL_CAPACITY = 2**58

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cut:
    """Of all cuts, none has a lower `time_us + price * bytes` than `least_cost_us`."""

    on_sink_side: Mask
    time_us: float
    bytes: int
    price: float
    least_cost_us: float


@dataclass(frozen=True)
class Network:
    """An arc is cut when its tail is on the source's side and its head on the sink's."""

    nodes: int
    tails: Ints
    heads: Ints
    times_us: NDArray[np.float64]
    sizes: Ints
    is_hard: Mask  # may not be cut
    is_preference: Mask  # breaks ties, and costs nothing

    @property
    def highest_price(self) -> float:
        """The price at which one byte outweighs all the time there is."""
        return 2 * float(self.times_us.sum()) + 1e-9

    def with_node_on(self, side: int, node: int) -> Network:
        """The network in which every cut has the node on the side of SOURCE, or of SINK."""
        tail, head = (SOURCE, node) if side == SOURCE else (node, SINK)
        columns = (self.tails, self.heads, self.times_us, self.sizes, self.is_hard, self.is_preference)
        return Network(self.nodes, *map(np.append, columns, (tail, head, 0.0, 0, True, False)))

    def cut(self, price: float) -> Cut | None:
        """The cheapest cut at `price` microseconds a byte, or None if every cut takes a hard arc."""
        all_bytes, all_time_us = int(self.sizes.sum()), float(self.times_us.sum())
        price = max(price, 4 * all_time_us / _ALL_CAPACITY, 1e-30)
        per_byte = max(1, int(_ALL_CAPACITY / (all_bytes + all_time_us / price + 1)))
        per_us = per_byte / price
        # Times are rounded down, so the flow's value stays a lower bound.
        capacities = self.sizes * per_byte + (self.times_us * per_us).astype(np.int64) + self.is_preference
        capacities[self.is_hard] = UNCUTTABLE
        if (found := minimum_cut(self.nodes, self.tails, self.heads, capacities)) is None:
            return None
        flow, on_sink_side = found
        is_cut = ~on_sink_side[self.tails] & on_sink_side[self.heads]
        return Cut(
            on_sink_side,
            time_us=float(self.times_us[is_cut].sum()),
            bytes=int(self.sizes[is_cut].sum()),
            price=price,
            least_cost_us=(flow - int(self.is_preference.sum())) / per_us,
        )
