"""Makes room: of all the tapes that are alive, it drops what is cheapest to make again, and only when it must.

Dropping late needs no forecast of the rest of the step. Whatever the length of the batch, the number of calls or the
layers that ran, the step asks before each pass for the bytes that this pass needs. The order is:

1. the rungs of every tape's ladder, the cheapest first;
2. copies that are kept only in case the user's code reads a deferred tensor later;
3. with offloading, all that the host has room for;
4. roots that an earlier tape can make again. Of n blocks, about every root(n)th keeps its input;
5. as a last resort, those inputs too, and roots that have been made again once already.
"""

from __future__ import annotations

import heapq
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Protocol, cast

from .. import compat
from .costs import Costs
from .ladder import Ladder, Rung, build_ladder
from .patterns import Patterns
from .replay import copy_of
from .structure import KEEP, Program, Segment, Structure
from .tape import Tape
from .tracker import Tracker
from .traits import name_of

_MOST_STRUCTURES = _MOST_COURTESIES = 1024
_FEW_TO_LOOK_AT = 256
Holders = list[tuple[Tape, int]]  # the tapes that hold one storage, each with its number for it


class Host(Protocol):
    """The offloader, as the room sees it."""

    memory: Any

    def clear_card(self, aim_bytes: float, may_wait: bool) -> None: ...

    def send_at_once(self, aim_bytes: float) -> None: ...

    def sendable_bytes(self, own: Tape | None) -> int: ...


class Room:
    def __init__(self, tracker: Tracker, costs: Costs, patterns: Patterns) -> None:
        self.tracker, self.costs, self.patterns = tracker, costs, patterns
        self.lock = threading.RLock()  # a backward pass may run beside another thread's forward
        self.busy: list[Tape] = []  # they are being made again, or their backward pass is running
        self.host: Host | None = None
        self.run = 0  # counts backward passes
        self.stride = 1  # between the blocks that always keep their inputs
        self.small_bytes = 0  # a copy of this size does not matter
        self.freed_bytes = 0  # in all
        self.planning_s = 0.0
        self.courtesies: list[Callable[[], None]] = []  # each gives up a copy that nothing may ever read
        self._tapes: list[weakref.ref[Tape]] = []
        self._unpriced: list[weakref.ref[Tape]] = []
        self._next_rungs: list[tuple[float, int, weakref.ref[Tape]]] = []  # a heap
        self._lingering: list[tuple[weakref.ref[Tape], int]] = []  # to be dropped once the model lets go of them
        self._patience = self._rest = 0
        self._order = count()
        self._structures: dict[Any, Structure] = {}
        self._remade_roots: set[tuple[int, int]] = set()

    def tapes(self) -> list[Tape]:
        tapes = [tape for reference in self._tapes if (tape := reference()) is not None]
        if len(tapes) < len(self._tapes):
            self._tapes = [tape.reference for tape in tapes]
        return tapes

    def begin_step(self) -> None:
        self.busy, self._rest = [], 0
        self.courtesies = self.courtesies[-_MOST_COURTESIES:]
        if not self.tapes():
            self._unpriced, self._next_rungs, self._lingering = [], [], []

    def begin_backward(self) -> None:
        self.run, self._patience = self.run + 1, 0
        self._remade_roots.clear()

    def close(self, tape: Tape, paths: list[str] | None) -> None:
        """Its last call has been made. It lets go of the roots that nothing saved was made from.

        A recorded step knows the `paths` of the modules that made the calls.
        """
        sizes = tape.sizes
        structure = self._structure_of(tape)
        structure.sightings += 1
        if paths is not None and structure.paths is None:
            structure.paths, structure.first_path = paths, tape.path
        origins = {
            value: (maker.segment.serial, made_as)
            for value, (reference, made_as) in tape.origins.items()
            if (maker := reference()) is not None
        }
        tape.segment = Segment(
            next(self._order),
            structure,
            sizes,
            tape.path,
            tape.made_bytes,
            tape.largest_bytes,
            tape.measures or (tape.root_bytes, tape.largest_bytes, tape.made_bytes),
            origins,
            tape.untaped_bytes,
        )
        tape.flows, tape.packs, tape.template = [], [], None
        for value in tape.held.keys() - structure.useful - structure.free:
            del tape.held[value]
        self._tapes.append(tape.reference)
        if tape.rungs is None and tape.saved:
            self._unpriced.append(tape.reference)
            if self.patterns.forces_reruns:
                self.free(0, highest_price=-1.0)

    def _structure_of(self, tape: Tape) -> Structure:
        rest, template = (tuple(tape.saved), tuple(tape.free), tape.weight_bytes), tape.template
        is_borrowed = template is not None and len(tape.flows) == len(template.flows)
        if is_borrowed and rest in template.structures:
            return template.structures[rest]  # type: ignore[no-any-return]
        if (structure := self._structures.get(key := (tuple(tape.flows), *rest))) is None:
            if len(self._structures) > _MOST_STRUCTURES:
                self._structures.clear()
            structure = self._structures[key] = Structure(*key[:3])
        if is_borrowed:
            template.structures[rest] = structure
        return structure

    # Ladders

    def _price_new_tapes(self) -> None:
        while self._unpriced:
            tape = self._unpriced.pop(0)()
            if tape is None or tape.rungs is not None:
                continue
            tape.forget_stale()
            tape.rungs = self._rungs_of(tape)
            if tape.rungs:
                self._copy_small_roots(tape)
                heapq.heappush(self._next_rungs, (tape.rungs[-1].price, next(self._order), tape.reference))

    def _copy_small_roots(self, tape: Tape) -> None:
        """The user's code may well update a buffer or a scalar before backward, which eager allows."""
        for value in tape.outsiders:
            if (
                0 < tape.sizes[value] <= self.small_bytes
                and value in tape.held
                and value in tape.segment.structure.useful
            ):
                copy = copy_of(tape.held[value])
                self.tracker.find(copy.untyped_storage())
                tape.hold(value, copy)

    def _rungs_of(self, tape: Tape) -> list[Rung]:
        """The best ladder keeps values that autograd does not save. A tape that has let those go gets its own."""
        segment, structure = tape.segment, tape.segment.structure
        if (key := (tuple(tape.held), *_ladder_key(segment))) not in structure.rungs:
            ladder = self.ladder(segment, None)
            structure.spares = frozenset(ladder.top & structure.makers.keys()) - set(structure.saved)
            structure.spares_at_floor = structure.spares.difference(*(rung.dropped for rung in ladder.rungs))
            if not ladder.top <= tape.held.keys():
                ladder = self.ladder(segment, frozenset(tape.held))
            unwanted = tuple(tape.held.keys() - ladder.top)
            structure.rungs[key] = [*reversed(ladder.rungs), *[Rung(-1.0, unwanted)] * bool(unwanted)]
        return list[Rung](structure.rungs[key])

    def ladder(self, segment: Segment, at_hand: frozenset[int] | None) -> Ladder:
        structure = segment.structure
        key = at_hand, *_ladder_key(segment)
        if key not in structure.ladders:
            start = time.perf_counter()
            times_us = [cost.time_us for cost in self.costs.of_calls(segment)]
            available = range(len(segment.sizes)) if at_hand is None else at_hand
            structure.ladders[key] = build_ladder(segment, times_us, self.marks(segment), available, key[1])
            self.planning_s += time.perf_counter() - start
        return cast(Ladder, structure.ladders[key])

    def marks(self, segment: Segment) -> list[str | None]:
        structure = segment.structure
        if structure.marks is None:
            calls = zip(structure.flows, self.costs.of_calls(segment), strict=True)
            structure.marks = [
                self.patterns.mark_of_call(flow.mark, (name_of(flow.function), *cost.types)) for flow, cost in calls
            ]
        return structure.marks

    def cost_us(self, short_bytes: int) -> float:
        """The time that it would add to hold this much less than eager does."""
        rungs = [
            (
                rung.price,
                tape.segment.bytes_of(value for value in rung.dropped if value in tape.segment.structure.saved),
            )
            for tape in self.tapes()
            if tape.segment.structure.saved
            for rung in self.ladder(tape.segment, None).rungs
        ]
        time_us = 0.0
        for price, size in sorted(rungs):
            if short_bytes > 0:
                time_us, short_bytes = time_us + max(0.0, price) * min(size, short_bytes), short_bytes - size
        return time_us + max(0, short_bytes) * 2 * max((price for price, _ in rungs), default=0.0)

    # Dropping

    def free(self, short_bytes: float, highest_price: float = float("inf"), goes_deep: bool = True) -> None:
        """Drop at least this many bytes, or all that can be dropped. With a price, exactly the rungs up to that."""
        with self.lock:
            tracker, heap = self.tracker, self._next_rungs
            start_bytes = tracker.counted_bytes
            aim_bytes = start_bytes - short_bytes if highest_price > 0 else -1
            self._patience -= 1
            if self._patience < 0:
                self._drop_lingering()
            self._price_new_tapes()
            if self.host is not None and highest_price > 0:
                self.host.clear_card(aim_bytes, may_wait=False)
            waiting = []
            while heap and heap[0][0] <= highest_price and tracker.counted_bytes > aim_bytes:
                _, order, reference = entry = heapq.heappop(heap)
                if (tape := reference()) is None or not tape.rungs:
                    continue
                if tape in self.busy:
                    waiting.append(entry)
                    continue
                self._drop(tape, tape.rungs.pop().dropped)
                if tape.rungs:
                    heapq.heappush(heap, (tape.rungs[-1].price, order, reference))
            for entry in waiting:
                heapq.heappush(heap, entry)
            if highest_price > 0 and tracker.counted_bytes > aim_bytes:
                self._free_deeply(aim_bytes) if goes_deep else self._drop_lingering()
            self.freed_bytes += start_bytes - tracker.counted_bytes

    def free_now(self, short_bytes: int) -> None:
        """Without a rest after an earlier miss."""
        self._rest = 0
        self.free(short_bytes)

    def _free_deeply(self, aim_bytes: float) -> None:
        """This looks at every tape. A step that cannot fit asks before each op, so after a miss it rests a while."""
        if self._rest > 0:
            self._rest -= 1
            return
        tracker = self.tracker
        self._drop_lingering()
        while self.courtesies and tracker.counted_bytes > aim_bytes:
            self.courtesies.pop(0)()
        if self.host is not None:
            self.host.send_at_once(aim_bytes)
        if tracker.counted_bytes <= aim_bytes:
            return
        for maker, value, holders in self._roots_to_drop(aim_bytes):
            if tracker.counted_bytes <= aim_bytes:
                break
            self._drop_root(maker, value, holders)
        if tracker.counted_bytes > aim_bytes:
            self._rest = max(0, len(self._tapes) + len(self._lingering) - _FEW_TO_LOOK_AT) // 8

    def to_floor(self) -> None:
        self.free(float("inf"), goes_deep=False)

    def to_lowest(self) -> None:
        """All but the last resorts."""
        with self.lock:
            self.to_floor()
            start_bytes = self.tracker.counted_bytes
            if self.host is not None:
                self.host.send_at_once(-1)
            for maker, value, holders in self.deep_candidates():
                self._drop_root(maker, value, holders)
            self.freed_bytes += start_bytes - self.tracker.counted_bytes

    def descend(self, tape: Tape, kept_bytes: int) -> None:
        """Take its rungs until it keeps no more than this."""
        self._price_new_tapes()
        start_bytes, segment = self.tracker.counted_bytes, tape.segment
        while tape.rungs and segment.bytes_of(tape.held.keys() - segment.structure.free) > kept_bytes:
            self._drop(tape, tape.rungs.pop().dropped)
        self.freed_bytes += start_bytes - self.tracker.counted_bytes

    def drop_all_of(self, tape: Tape) -> None:
        while tape.rungs:
            self._drop(tape, tape.rungs.pop().dropped)

    def _drop(self, tape: Tape, values: Sequence[int]) -> None:
        for value in tape.drop_all(values):
            self._lingering.append((tape.reference, value))

    def _drop_lingering(self) -> None:
        """Such as the keys in a cache, or the casts that autocast holds until its block ends."""
        lingering, self._lingering = self._lingering, []
        for reference, value in lingering:
            if (tape := reference()) in self.busy:
                self._lingering.append((reference, value))
            elif tape is not None:
                self._drop(tape, [value])
        self._patience = len(self._lingering) // 16

    def drop_later(self, tape: Tape, value: int) -> None:
        self._lingering.append((tape.reference, value))

    def _roots_to_drop(self, aim_bytes: float) -> Iterator[tuple[Tape, int, Holders]]:
        yield from self.deep_candidates()
        # These may run a block again many times over, which is in vain unless they are enough.
        rest = sorted(self.deep_candidates(is_last_resort=True), key=lambda each: -each[0].sizes[each[1]])
        if self.tracker.counted_bytes - sum(maker.sizes[value] for maker, value, _ in rest) <= aim_bytes:
            yield from rest

    def deep_candidates(self, is_last_resort: bool = False) -> Iterator[tuple[Tape, int, Holders]]:
        """Each root that can go, with the tape that makes it. Those within a block come first, then the cheapest."""
        takers: dict[tuple[Tape, int], Holders] = defaultdict(list)
        for tape in self.tapes():
            for value, (reference, made_as) in tape.origins.items():
                if value in tape.held and (maker := reference()) is not None:
                    takers[maker, made_as].append((tape, value))
        for maker, value in sorted(takers, key=lambda key: (key[0].rank != takers[key][0][0].rank, self._price(*key))):
            first = (holders := takers[maker, value])[0][0]
            if (
                ((id(maker), value) in self._remade_roots and first.run != self.run and not is_last_resort)
                or any(
                    tape in self.busy or (tape.unit, tape.stream) != (maker.unit, maker.stream) for tape, _ in holders
                )
                or maker.rungs != []
                or (value in maker.held and maker in self.busy)
            ):
                continue
            holders += [(maker, value)] * (value in maker.held)
            tensor = first.held[holders[0][1]]
            if compat.storage_tensors(tensor) > sum(tape.users(number) for tape, number in holders):
                continue
            at_hand = [each for each in maker.at_hand() if each != value]
            program = maker.segment.structure.program(at_hand, [value])
            if program is None or self._repeats_what_is_kept(maker.segment, program):
                continue
            is_chained = first.rank != maker.rank and any(
                each in maker.origins for each in program.sources if each not in maker.segment.structure.free
            )
            if is_last_resort or not (is_chained and first.rank % self.stride == 0):
                yield maker, value, holders

    def _price(self, maker: Tape, value: int) -> float:
        """Of making it again from its tape's roots, in microseconds for each byte."""
        segment, structure = maker.segment, maker.segment.structure
        if value not in structure.prices:
            costs = self.costs.of_calls(segment)
            calls = {structure.makers.get(each) for each in structure.behind([value])}
            time_us = sum(costs[call].time_us for call in calls if call is not None)
            structure.prices[value] = time_us / max(1, segment.sizes[value])
        return float(structure.prices[value])

    def _repeats_what_is_kept(self, segment: Segment, program: Program) -> bool:
        return self.patterns.keeps_any and any(self.marks(segment)[rerun.call] == KEEP for rerun in program.reruns)

    def _drop_root(self, maker: Tape, value: int, holders: Holders) -> None:
        if any(tape.is_stale(number) for tape, number in holders):
            return
        for tape, number in holders:
            tape.drop(number, True)
            if tape is not maker:
                tape.dropped_roots[number] = maker, value
        maker.takers[value] = maker.takers.get(value, []) + [(tape.reference, number) for tape, number in holders]

    # Making values again

    def bring_roots(self, tape: Tape, make_room: Callable[[int], None], note: Callable[[Tape, Program], None]) -> None:
        """Have earlier tapes make again the roots that this one has dropped, for all that have dropped them."""
        while tape.dropped_roots:
            maker = next(iter(tape.dropped_roots.values()))[0]
            wanted = sorted({value for each, value in tape.dropped_roots.values() if each is maker})
            self.busy.append(maker)
            try:
                self.bring_roots(maker, make_room, note)
                program = maker.program(wanted)
                make_room(self.costs.peak_bytes(maker.segment, program) + maker.away_bytes(is_on_card=False))
                note(maker, program)
                self._hand_over(maker, wanted, maker.remake(program))
            finally:
                self.busy.remove(maker)

    def _hand_over(self, maker: Tape, wanted: list[int], values: dict[int, Any]) -> None:
        for value in wanted:
            self._remade_roots.add((id(maker), value))
            for reference, number in maker.takers.pop(value):
                if (taker := reference()) is not None:
                    taker.dropped_roots.pop(number, None)
                    taker.hold_again(number, values[value].detach())
                    taker.fill(number, taker.held[number], False)
                    if taker is maker:
                        self.drop_later(maker, value)

    # What eager would hold, and what could still go

    def dropped_bytes(self) -> int:
        """A value that several tapes had saved counts once."""
        total = 0
        for tape in self.tapes():
            total += tape.dropped_bytes
            for value, takers in tape.takers.items():
                count = sum(number in taker.dropped for reference, number in takers if (taker := reference()))
                total -= tape.sizes[value] * max(0, count - 1)
        return total

    def unsaved_bytes(self) -> int:
        """Of the sources that only we keep alive."""
        total = 0
        for tape in self.tapes():
            for value in tape.held.keys() - tape.saved.keys() - tape.segment.structure.free:
                cell = self.tracker.find((tensor := tape.held[value]).untyped_storage())
                total += cell.nbytes * (not cell.is_saved and compat.storage_tensors(tensor) == 1)
        return total

    def droppable_bytes(self, own: Tape | None, goes_deep: bool = True) -> int:
        """At most, from other tapes than this one, and without what its own backward pass has to make again."""
        total = 0
        for tape in self.tapes():
            if tape is not own and tape.rungs != []:
                total += tape.segment.bytes_of(tape.held.keys() & tape.segment.structure.makers.keys())
        group = None if own is None else own.rank // self.stride
        for maker, value, holders in self.deep_candidates() if goes_deep else ():
            is_wanted_now = own is not None and (
                holders[0][0].rank // self.stride == group
                and (own.rank % self.stride or holders[0][0].rank == own.rank)
            )
            total += maker.sizes[value] * (not is_wanted_now)
        if self.host is not None:
            total = max(total, min(self.host.sendable_bytes(own), total + self.host.memory.room_bytes))
        return total


def _ladder_key(segment: Segment) -> tuple[bool, int]:
    """Whether only the floor is worth working out, and a class of sizes that can share a ladder.

    Routing by the data can make every tape unlike any other.
    """
    structure = segment.structure
    return structure.sightings < 2 and structure.paths is None, segment.made_bytes.bit_length() // 2
