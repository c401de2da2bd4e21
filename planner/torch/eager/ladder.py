"""The order in which a tape gives up its values: a minimum cut for each price of memory.

At a price of so many microseconds a byte, the best choice of what to keep and what to run again is a minimum cut. The
dearest price gives the *floor*, which keeps the fewest bytes. Each cheaper price keeps all that the one before kept and
more, so a tape can always go one *rung* further down, but never needs back what it has dropped.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...solvers.cut.flow import SINK, SOURCE, Network
from ...support.errors import InvalidSchedule
from .structure import KEEP, RECOMPUTE, Segment

_PRICE_STEP = 2.0


class Rung(NamedTuple):
    price: float  # microseconds for each byte freed. It is negative if the user has asked for this rung.
    dropped: tuple[int, ...]


@dataclass(frozen=True)
class Ladder:
    top: frozenset[int]  # what is held before the first rung
    rungs: tuple[Rung, ...]


def build_ladder(
    segment: Segment,
    times_us: Sequence[float],
    marks: Sequence[str | None],
    at_hand: Collection[int],
    is_floor_only: bool = False,
) -> Ladder:
    """`times_us` and `marks` are by call. Only the values `at_hand` can be kept."""
    structure, sizes = segment.structure, segment.sizes
    top = {value for value in structure.saved if value in at_hand} | (structure.free & set(at_hand))
    forced = {value for value, call in structure.makers.items() if marks[call] == RECOMPUTE}
    cuts = _Cuts(segment, times_us, marks, at_hand, forced)
    if (floor := cuts.kept_at(cuts.highest_price)) is None:  # what the user wants recomputed has no source at hand
        cuts = _Cuts(segment, times_us, marks, at_hand, forced := set())
        floor = cuts.kept_at(cuts.highest_price)
    levels = [floor or frozenset()]
    for price in () if is_floor_only else cuts.prices():
        if (kept := cuts.kept_at(price)) is not None and kept != levels[-1]:
            levels.append(kept)
    if forced:
        levels.append(cuts.kept_at(0.0) or levels[-1])
    levels = [level | (structure.free & top) for level in levels]
    levels.append(levels[-1] | top)

    def time_us(kept: frozenset[int]) -> float:
        """This walk also checks the cut: a rung that could not be undone is never taken."""
        wanted = [value for value in structure.saved if value in at_hand and value not in kept]
        program = structure.program(sorted(kept), wanted)
        if program is None or any(marks[rerun.call] == KEEP for rerun in program.reruns):
            raise InvalidSchedule(f"the plan for {segment.path or 'the model'} drops a value that it cannot make again")
        return sum(times_us[rerun.call] for rerun in program.reruns)

    rungs, price, spent_us = [], 0.0, 0.0
    for above, below in zip(levels[:0:-1], levels[-2::-1], strict=True):
        if dropped := tuple(sorted(above - below)):
            before_us, spent_us = spent_us, time_us(below)
            is_asked_for = not forced.isdisjoint(dropped)
            if not is_asked_for:
                price = max(price, (spent_us - before_us) / max(1, sum(sizes[value] for value in dropped)))
            rungs.append(Rung(-1.0 if is_asked_for else price, dropped))
    return Ladder(frozenset(levels[-1]), tuple(rungs))


class _Cuts:
    """A node on the source's side is a value that backward needs, or a call that runs again.

    A needed value whose call does not run again is kept, so the arc between the two costs its bytes. A call that runs
    again costs its time, and needs its inputs.
    """

    def __init__(
        self,
        segment: Segment,
        times_us: Sequence[float],
        marks: Sequence[str | None],
        at_hand: Collection[int],
        forced: Collection[int],
    ) -> None:
        structure, first_call = segment.structure, 2 + len(segment.sizes)
        self.values = sorted(structure.useful)
        # Tail, head, time, bytes, and whether it may not be cut. The arcs of the values come first.
        arcs: list[tuple[int, int, float, int, bool]] = []
        for value in self.values:
            call = structure.makers.get(value)
            head = SINK if call is None or marks[call] == KEEP else first_call + call
            size = 0 if value in structure.free else max(1, segment.sizes[value])
            arcs.append((2 + value, head, 0.0, size, value not in at_hand or value in forced))
        arcs += [(SOURCE, 2 + value, 0.0, 0, True) for value in structure.saved if value in at_hand]
        self._ratios = []
        for call in sorted({structure.makers[value] for value in self.values if value in structure.makers}):
            flow = structure.flows[call]
            arcs.append((first_call + call, SINK, times_us[call], 0, False))
            arcs += [(first_call + call, 2 + value, 0.0, 0, True) for value in flow.inputs]
            self._ratios.append(times_us[call] / max(1, segment.bytes_of(flow.outputs)))
        tails, heads, times, sizes, is_hard = zip(*arcs, strict=True) if arcs else [()] * 5
        self.network = Network(
            first_call + len(structure.flows),
            np.array(tails, np.int64),
            np.array(heads, np.int64),
            np.array(times, np.float64),
            np.array(sizes, np.int64),
            np.array(is_hard, bool),
            np.zeros(len(arcs), bool),
        )
        self.highest_price = self.network.highest_price

    def prices(self) -> list[float]:
        """From that of the whole tape's time for its smallest large value, down to that of its cheapest call."""
        large_bytes = max(1, int(self.network.sizes.max(initial=0)) // 64)
        price, prices = self.highest_price / large_bytes, []
        while price * _PRICE_STEP > max(min(self._ratios, default=1.0), 1e-12):
            prices.append(price := price / _PRICE_STEP)
        return prices

    def kept_at(self, price: float) -> frozenset[int] | None:
        """With all that earlier calls have kept, which costs nothing from then on."""
        network, count = self.network, len(self.values)
        if (cut := network.cut(price)) is None:
            return None
        is_cut = ~cut.on_sink_side[network.tails[:count]] & cut.on_sink_side[network.heads[:count]]
        network.sizes[:count][is_cut] = 0
        is_kept = (network.sizes[:count] == 0) & ~network.is_hard[:count]
        return frozenset(value for value, kept in zip(self.values, is_kept.tolist(), strict=True) if kept)
