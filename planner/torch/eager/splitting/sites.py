"""Decides which wide products of a step are deferred, and evaluates their stretches within the step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol

import torch

from ... import compat
from ..guards import Guards
from ..meter import Meter
from ..op_info import is_partitioned, is_plain, mapped, tensors_in
from ..record import without_numbers
from ..room import Room
from ..segments import Segments
from ..taper import Taper
from . import chunks, counts
from .counts import Footprint
from .deferred import Deferred
from .expression import Expression, Leaf, Modes, RowOp, Rows, Weight, in_order
from .late_writes import Witness
from .pending import Pending, Site, fixed
from .products import product, product_operands
from .row_ops import NARROW

MOST_CHUNKS = 256
WHOLE = 0  # in place of the rows in a chunk
_MOST_FOR_LOWEST = 64
_SMALLEST_BYTES, _SMALLEST_BYTES_FOR_LOWEST = 2**16, 2**20
# A stretch holds about this many tensors of its width at once, in 32 bits: scores, their softmax and two gradients.
_WIDE_TENSORS = 5
_SHARE_WORTH_A_TIED_SUM = 0.01


@dataclass(frozen=True)
class SplitRules:
    is_allowed: bool
    gradient_bytes: int  # that backward has yet to make
    margin_bytes: int = 0  # after a step whose chunks were too large
    most_chunks_in_blocks: int = MOST_CHUNKS
    on_whole: Callable[[str, int], None] = lambda path, size: None


class Host(Protocol):
    """The step, as its splitter sees it."""

    meter: Meter
    room: Room
    taper: Taper
    segments: Segments
    depth: int
    backward_id: int
    with_grad: bool
    is_closed: bool
    has_finished_backward: bool

    def resumed(self, given: tuple[int, ...]) -> AbstractContextManager[None]: ...

    def aside(self) -> AbstractContextManager[counts.Gauge]: ...


@dataclass
class _Stretch:
    """One evaluation in chunks, as eager would have run it."""

    footprint: Footprint
    unmade_bytes: int  # that eager would hold until its backward pass, and we do not
    gradient_bytes: int
    tied_bytes: int


@dataclass
class _Log:
    chunk_rows: dict[Any, int | None] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # by path
    widths: set[int] = field(default_factory=set)  # of the products that were deferred
    modules: set[str] = field(default_factory=set)  # that ran in chunks, with stars for the numbers in their paths
    has_choices: bool = False
    could_split_finer: bool = False


class Splitter:
    def __init__(self, host: Host, rules: SplitRules, guards: Guards) -> None:
        self.host, self.rules, self.guards, self.log = host, rules, guards, _Log()
        self.device, self._is_suspended = host.meter.device, False
        self._usual_widths: set[int] = set()
        self._numbers: dict[Any, int] = {}  # of the wide products, and of the evaluations, since each module's start
        self._footprints: dict[Any, Footprint] = {}
        self._stretches: list[_Stretch] = []
        self._own: weakref.WeakSet[Pending] = weakref.WeakSet()

    @property
    def checks_versions(self) -> bool:
        """Whether eager would refuse a write to what it has saved. Under someone else's hooks it does not."""
        return self.host.taper.has_hooks and self.host.taper.other_hooks is None

    def note(self, pending: Pending) -> None:
        self.guards.pendings.add(pending)
        self._own.add(pending)
        self._make_known(tensors_in((*pending.call[1], *pending.call[2].values())))

    def guard(self, witness: Witness, summed: Expression) -> None:
        self.guards.sums[witness] = weakref.ref(summed)
        self._make_known([part.tensor for part in in_order([summed]) if isinstance(part, Leaf)])

    def _make_known(self, tensors: list[torch.Tensor]) -> None:
        """The guards meet writes only into storages that the tracker knows, and no tape may have read these."""
        with compat.overrides_off():
            self.host.room.tracker.find_all(tensors)

    def number(self, what: Any) -> int:
        place = (what, *self.host.segments.key[1:3])
        number = self._numbers[place] = self._numbers.get(place, -1) + 1
        return number

    # Deferring

    def defer(self, function: Any, name: str, args: Any, kwargs: Any) -> Deferred | None:
        if name == "linear" and len(args) > 1 and (shape := args[1].shape)[0] < NARROW * shape[-1]:
            self._usual_widths.add(shape[0])  # an adapter that widens to this is no wider than the model
            return None
        if self._is_suspended or (operands := product_operands(name, args, kwargs)) is None:
            return None
        x, weight, bias = operands
        width, depth = weight.shape if name == "linear" else weight.shape[::-1]
        if width < NARROW * depth:
            self._usual_widths.add(width)
        if width in self._usual_widths or width <= self.host.segments.block_width:
            return None
        host, rows = self.host, prod(x.shape[:-1])
        key = host.segments.key.path, host.segments.key.call, (width, self.number(width))
        if is_partitioned(weight) or not self.may_defer(x, rows):
            return None
        if not self.is_worth_deferring(key, rows * width * max(4, x.itemsize), weight):
            return None
        site = Site(self, key, host.segments.path, x.device, width, host.segments.unit, torch.is_grad_enabled())
        self.log.widths.add(width)
        site.tied_bytes, modes = self._tied_bytes(weight), Modes.present(x.device.type)
        saved = x if site.with_grad and weight.requires_grad else None
        args, kwargs = mapped(
            (args, kwargs), torch.Tensor, lambda each: fixed(each, host.room.small_bytes, each is saved)
        )
        x, weight, bias = product_operands(name, args, kwargs) or operands
        made = product(
            Rows(x.reshape(rows, depth)), x.dtype, weight if name == "linear" else weight.T, bias, modes, self.device
        )
        if made is None:
            return None
        made[0].site = site
        return Deferred.of(Pending((function, args, kwargs), made[0], (*x.shape[:-1], width), made[1], modes))

    def may_defer(self, x: torch.Tensor, rows: int) -> bool:
        hooks = compat.saved_tensor_hooks()
        if (
            not is_plain(x)
            or x.device != self.host.room.tracker.device
            or (hooks and compat.is_checkpoint_hook(hooks[0]))
        ):
            return False
        return not (self._is_suspended or self.guards.stale_casts.cells) and rows >= counts.FEWEST_ROWS

    def planned_rows(self, key: Any) -> int | None:
        """In a chunk. WHOLE if the product is to be deferred and then made whole, and None if not even deferred."""
        if (record := self.host.meter.record) is None:
            return self.log.chunk_rows.get(key)
        like_rows = record.like_chunk_rows.get((without_numbers(key[0]), key[2]))
        return record.chunk_rows.get(key, like_rows)

    def _tied_bytes(self, weight: torch.Tensor) -> int:
        """Eager sums a tied weight's two gradients into a third. After a split, it adds one to the other."""
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return 0
        cell = self.host.room.tracker.get(weight.untyped_storage())
        return weight.nbytes if cell is not None and cell.uses() else 0

    def _has_room_for_tied_sum(self, tied_bytes: int) -> bool:
        meter = self.host.meter
        at_end_bytes = meter.start_bytes + self.rules.gradient_bytes + 2 * tied_bytes
        if meter.limit_bytes is None:
            return tied_bytes < max(_SMALLEST_BYTES, _SHARE_WORTH_A_TIED_SUM * at_end_bytes)
        return tied_bytes < _SMALLEST_BYTES or 1.01 * at_end_bytes <= meter.limit_bytes

    def _later_gradient_bytes(self) -> int:
        """Of the weights that no closed tape has read. Under FSDP a tape reads whole ones, and gradients are shards."""
        return max(0, self.rules.gradient_bytes - self.host.segments.trained_bytes)

    def is_worth_deferring(self, key: Any, size: int, weight: torch.Tensor | None) -> bool:
        host = self.host
        meter, limit_bytes, is_in_block = host.meter, host.meter.limit_bytes, host.taper.is_in_block
        if meter.recording is None:
            return self.planned_rows(key) is not None
        self.log.has_choices |= size >= _SMALLEST_BYTES and not is_in_block
        need_bytes, held_bytes = _WIDE_TENSORS * size, host.room.tracker.live_bytes + self.rules.gradient_bytes
        if limit_bytes is None:
            is_worth_it = size >= _SMALLEST_BYTES_FOR_LOWEST and 4 * need_bytes >= held_bytes
        else:
            # A block is split only if it has no room otherwise. A head is also split to make room for the blocks.
            if is_in_block:
                held_bytes = host.room.tracker.live_bytes + self._later_gradient_bytes()
            else:
                held_bytes += host.room.dropped_bytes()
            is_worth_it = size >= _SMALLEST_BYTES and held_bytes + need_bytes + self.rules.margin_bytes > limit_bytes
        is_worth_it |= weight is not None and not self._has_room_for_tied_sum(self._tied_bytes(weight))
        self.log.chunk_rows[key] = WHOLE if is_worth_it else None
        return is_worth_it

    # Choosing a count

    def count_for(self, source: Pending, rows: Expression, row_count: int, is_summed: bool) -> int:
        host, sites = self.host, source.sites
        if host.meter.recording is not None and not host.is_closed and compat.backward_id() == host.backward_id:
            count = self._best_count(source, rows, row_count, is_summed)
        elif rows_each := min(filter(None, (site.evaluator.planned_rows(site.key) for site in sites)), default=0):
            count = max(2, -(-row_count // rows_each))
        else:  # the record's step made it whole, or never read it
            count = _MOST_FOR_LOWEST if host.is_closed or host.has_finished_backward or not host.with_grad else 1
        count = min(count, row_count)
        for site in sites:
            site.count = max(count, site.count or 0)
            if count > 1:
                site.evaluator.note_chunks(site, count, -(-row_count // count))
        return count

    def note_chunks(self, site: Site, count: int, rows_each: int) -> None:
        """A teacher's step has ended by now, but its record shares this table."""
        log = self.log
        log.has_choices, log.counts[site.path] = True, max(count, log.counts.get(site.path, 0))
        log.chunk_rows[site.key] = min(rows_each, log.chunk_rows.get(site.key) or rows_each)

    def _best_count(self, source: Pending, rows: Expression, row_count: int, is_summed: bool) -> int:
        host, parts, site = self.host, in_order([rows]), source.sites[0]
        room, limit_bytes = host.room, host.meter.limit_bytes
        is_in_block = bool(host.depth) and host.taper.is_in_block and not is_summed
        footprint, live_bytes = self._footprint(source, rows, row_count, is_summed), room.tracker.live_bytes
        most = min(row_count, self.rules.most_chunks_in_blocks if is_in_block else MOST_CHUNKS)
        held_bytes = live_bytes + self.rules.gradient_bytes
        lowest = counts.count_for_lowest(footprint, held_bytes, min(most, _MOST_FOR_LOWEST), limit_bytes is not None)
        if limit_bytes is None:
            return lowest

        gradient_bytes, cast_bytes = counts.gradient_bytes(parts), counts.cast_bytes(parts)
        summing_bytes = cast_bytes + counts.summed_gradient_bytes(parts, with_rows=True)
        needs = {count: counts.need_in_chunks(footprint, count) for count in counts.powers_of_two(most)}
        # The gradients of the layers after a block are there when its own backward pass runs.
        later_bytes = max(0, self._later_gradient_bytes() - gradient_bytes) * is_in_block
        floor_bytes = live_bytes - room.droppable_bytes(None, goes_deep=False) + later_bytes + self.rules.margin_bytes
        room_bytes = limit_bytes - floor_bytes
        # Chunks that autograd sees also leave gradients and results behind, which no footprint has.
        caution = 1.2 if is_summed else 2
        fitting = {
            count: summing_bytes + need for count, need in needs.items() if summing_bytes + caution * need <= room_bytes
        }
        held_bytes = sum(each.nbytes for each in _held(source.earlier())) * (not is_in_block)
        whole_bytes = max(
            footprint.forward_bytes, held_bytes + max(footprint.backward_bytes, footprint.saved_bytes + gradient_bytes)
        )
        whole_bytes = cast_bytes + int(whole_bytes * (1 if is_in_block else 1.02))
        if site.count is None and whole_bytes <= room_bytes and self._has_room_for_tied_sum(site.tied_bytes):
            fitting[1] = whole_bytes
        if not fitting:
            return max(lowest, min((count for count in needs if summing_bytes + needs[count] <= room_bytes), default=0))
        self.log.could_split_finer = True
        eager_bytes, each_us = live_bytes + room.dropped_bytes(), counts.chunk_us(parts, room.costs.rates.bytes_per_s)

        def time_us(count: int) -> float:
            kept_bytes = footprint.saved_bytes * (count - 1) // count * (not is_summed)
            short_bytes = eager_bytes + kept_bytes + fitting[count] - limit_bytes
            return (
                (count - 1) * each_us
                + (count > 1) * counts.DEFERRING_US
                + (0.0 if is_in_block else room.cost_us(short_bytes))
            )

        return min(sorted(fitting), key=time_us)

    def count_for_module(self, last: Pending) -> int:
        """In a recorded step. The rest of the block needs room beside a chunk."""
        host, rows = self.host, last.row_count
        footprint, held_bytes = self._footprint(last, last.rows, rows, False), host.room.tracker.live_bytes
        most = min(rows, self.rules.most_chunks_in_blocks, _MOST_FOR_LOWEST)
        if (limit_bytes := host.meter.limit_bytes) is None:
            return counts.count_for_lowest(footprint, held_bytes + self.rules.gradient_bytes, most, False)
        self.log.could_split_finer = True
        room_bytes = limit_bytes - held_bytes + host.room.droppable_bytes(None, goes_deep=False)
        room_bytes -= self._later_gradient_bytes() + self.rules.margin_bytes
        return next(
            (n for n in counts.powers_of_two(most) if 2 * counts.need_in_chunks(footprint, n) <= room_bytes), most
        )

    def _footprint(self, source: Pending, rows: Expression, row_count: int, is_summed: bool) -> Footprint:
        parts, held = in_order([rows]), _held(source.earlier())
        kept = [each.rows for each in held if each.rows in parts]
        key = (
            source.sites[0].width,
            source.dtype,
            row_count,
            len(parts),
            len(kept),
            is_summed,
            torch.is_grad_enabled(),
        )
        if key not in self._footprints:
            with self.host.aside() as gauge, self.suspended():
                self._footprints[key] = counts.footprint_of(parts, [rows, *kept], row_count, is_summed, gauge)
        footprint, other_bytes = self._footprints[key], sum(each.nbytes for each in held if each.rows not in parts)
        return footprint._replace(forward_bytes=footprint.forward_bytes + other_bytes)

    # Evaluating

    @contextmanager
    def suspended(self) -> Iterator[None]:
        outer, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = outer

    @contextmanager
    def making_whole(self, pending: Pending) -> Iterator[None]:
        host = self.host
        if not pending.is_made and any(site.count != 1 for site in pending.sites):
            self.rules.on_whole(pending.sites[0].path, pending.nbytes)
        for site in pending.sites if host.depth else ():
            is_as_eager = site.key[:2] == host.segments.key[1:3] and not site.is_written
            if is_as_eager and self.log.chunk_rows.get(site.key) == WHOLE:
                self.log.chunk_rows[site.key] = None  # later steps need not defer it, and their passes stay the same
        with host.resumed((pending.nbytes, pending.nbytes)), self.suspended():
            yield

    def joined(self, source: Pending, rows: Expression, row_count: int, count: int) -> Any:
        with self._evaluating(source, rows, row_count, count, is_summed=False) as (before, done):
            return done(chunks.joined(rows, row_count, count, before))

    def summed(self, source: Pending, rows: Expression, row_count: int, count: int, scale: Any) -> torch.Tensor:
        # Made for a seed of one, float16 gradients would underflow before a loss scale could lift them.
        if any(isinstance(part, Weight) and part.dtype is torch.float16 for part in in_order([rows])):
            sums = RowOp(lambda chunk: chunk.reshape(len(chunk), -1).sum(1, dtype=torch.float32), (rows,), source.modes)
            return self.joined(source, sums, row_count, count).sum() * scale
        with self._evaluating(source, rows, row_count, count, is_summed=True) as (before, done):
            before(0)
            is_tied = any(site.tied_bytes for site in source.sites)
            total = chunks.summed(rows, row_count, count, scale, is_tied, self.checks_versions)
            before(count)
            return done(total)

    @contextmanager
    def _evaluating(
        self, source: Pending, rows: Expression, row_count: int, count: int, is_summed: bool
    ) -> Iterator[tuple[Callable[[int], None], Callable[[Any], Any]]]:
        """Gives what to call before each chunk, and what to call with the result."""
        host = self.host
        given = (row_count, -(-row_count // count))
        if source.modes.autocast is not None:
            self._note_own_casts(rows)
        with host.resumed(given), self.suspended():
            is_taped, kind = host.taper.tape is not None and not host.taper.inside, (is_summed, source.needs_gradient)
            number = kind, self.number(kind)

            def before(chunk: int) -> None:
                with compat.overrides_off():
                    if is_taped and chunk == count:
                        host.segments.open_piece(given)
                    elif is_taped:
                        host.segments.open_chunk(("chunk", number, (chunk > 0) + (chunk == count - 1)), given)

            stretch = self._describe(source, rows, row_count, is_summed) if is_taped and host.meter.recording else None
            yield before, lambda made: self._follow(stretch, made)

    @contextmanager
    def keeping_only_inputs(self, last: Pending) -> Iterator[Callable[[Any], Any]]:
        """For a module's chunks, which stay within the open tape. Gives what to call with their result."""
        if last.modes.autocast is not None:
            self._note_own_casts(last.rows)
        stretch = self._describe(last, last.rows, last.row_count, False) if self.host.meter.recording else None
        if stretch is not None and last.needs_gradient:
            stretch.unmade_bytes = max(0, stretch.footprint.saved_bytes - last.nbytes)
        with self.suspended():
            yield lambda made: self._follow(stretch, made)

    def _note_own_casts(self, rows: Expression) -> None:
        with compat.overrides_off():
            for part in in_order([rows]):
                if isinstance(part, Weight) and (weight := getattr(part.tensor, "weight", None)) is not None:
                    self.guards.stale_casts.uncached[self.host.room.tracker.find(weight.untyped_storage())] = weight

    # What eager would hold

    def unmade_bytes(self) -> int:
        held_bytes = sum(each.nbytes for each in _held(list(self._own)))
        return held_bytes + sum(stretch.unmade_bytes for stretch in self._stretches)

    def _describe(self, source: Pending, rows: Expression, row_count: int, is_summed: bool) -> _Stretch:
        recording, parts = self.host.meter.recording, in_order([rows])
        assert recording is not None
        footprint = self._footprint(source, rows, row_count, is_summed)
        own_bytes = sum(each.nbytes for each in _held(source.earlier()))
        recording.note_eager_level(recording.eager_level().plus((0, footprint.forward_bytes - own_bytes)))
        early_bytes = counts.summed_gradient_bytes(parts, with_rows=True)
        unmade_bytes = footprint.saved_bytes - early_bytes if is_summed and torch.is_grad_enabled() else 0
        return _Stretch(footprint, unmade_bytes, counts.gradient_bytes(parts), source.sites[0].tied_bytes)

    def _follow(self, stretch: _Stretch | None, made: Any) -> Any:
        results = [tensor for tensor in tensors_in([made]) if tensor.requires_grad]
        if stretch is not None and results:
            self._stretches.append(stretch)
            reference = weakref.ref(self)
            results[0].register_hook(lambda _: alive._before_backward(stretch) if (alive := reference()) else None)
        return made

    def _before_backward(self, stretch: _Stretch) -> None:
        if (recording := self.host.meter.recording) is None or self.host.is_closed:
            return
        size, keeps_graph = stretch.footprint, compat.backward_keeps_graph()
        # Eager makes the weights' gradients last, when little is left of the wide tensors.
        level = recording.eager_level()
        recording.note_eager_level(
            level.plus((0, (size.retained_bytes if keeps_graph else size.backward_bytes) - size.saved_bytes))
        )
        recording.note_eager_level(level.plus((stretch.gradient_bytes, 0)))
        stretch.unmade_bytes *= keeps_graph

    def end_backward(self) -> None:
        tied_bytes = max((stretch.tied_bytes for stretch in self._stretches), default=0)
        if tied_bytes and (recording := self.host.meter.recording) is not None:
            recording.note_eager_level(recording.eager_level().plus((2 * tied_bytes, 0)))

    # FSDP

    def before_resharding(self) -> None:
        """FSDP is about to free this unit's weights. A head goes on with a copy, if that is smaller than its result."""
        for pending in sorted((each for each in self._own if each.is_in_use), key=lambda each: -each.serial):
            if pending.is_made or not any(site.unit == self.host.segments.unit for site in pending.sites):
                continue
            with compat.overrides_off():
                leaves = [leaf for leaf in pending.leaves() if not isinstance(leaf, Rows) and leaf.version is not None]
                storages = {id(storage := leaf.tensor.untyped_storage()): storage for leaf in leaves}.values()
            if sum(storage.nbytes() for storage in storages) > pending.nbytes:
                pending.make()
                continue
            for storage in storages:
                copy = storage.clone()
                self.host.room.tracker.find(copy)
                pending.copy_operands(storage, lambda copy=copy: copy)  # type: ignore[misc]


def _held(pendings: list[Pending]) -> set[Pending]:
    """The wide tensors that the user's code still has, and that eager would have made."""
    return {
        each.base or each for each in pendings if each.tensor() is not None and not each.is_made and not each.is_given
    }
