"""Gathers a step's record: the level of memory at every op, reduced to a few figures for each pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .. import compat
from .op_calls import OpCall
from .record import AFTER, BACKWARD, Level, PassKey, PassNote, Peak
from .room import Room
from .stock_blocks import is_called_by_stock_code
from .structure import Flow
from .tape import Tape
from .watcher import Watcher


@dataclass
class _Samples:
    """Levels since some moment. Whatever other tapes have dropped meanwhile is added back."""

    start: Level
    levels: list[tuple[int, int]] = field(default_factory=list)

    def peak(self) -> Peak:
        fixed, scaled = self.start
        return Peak.of([(0, 0), *((f - fixed, s - scaled) for f, s in Peak.of(self.levels or [self.start]))])


class Recording:
    def __init__(
        self, room: Room, watcher: Watcher, weight_shapes: Collection[tuple[int, ...]], unmade_bytes: Callable[[], int]
    ) -> None:
        """`unmade_bytes` gives what eager would hold in place of the tensors that are split."""
        self.room, self.tracker, self.unmade_bytes = room, room.tracker, unmade_bytes
        self.watcher, self.weight_shapes = watcher, weight_shapes
        self.notes: list[PassNote] = []
        self.note: PassNote | None = None
        self.is_restoring = False
        self._call_paths: list[str] = []  # of the open tape's calls
        self.path = ""  # of the module that is running
        self._own: Tape | None = None
        self._all = self._at_hand = self._unseen = self._after = _Samples(Level())
        self._eager_levels: list[tuple[int, int]] = []
        self._block_frame: Any = None
        self._highest_bytes = self._held_bytes = 0  # of this pass: with all that has been dropped, and without
        self._call_ops: list[OpCall] = []
        self._first_node = compat.next_sequence_nr()
        self._held_by_pass: list[int] = []
        self._call_start_bytes = self._call_peak_bytes = 0

    def _level(self) -> Level:
        """With all that has been dropped to make room, so that dropping hides no rise."""
        seen, unseen = self.tracker.seen, self.tracker.unseen
        fixed = seen.fixed_bytes + unseen.fixed_bytes + self.tracker.hidden_bytes
        return Level(fixed, seen.scaled_bytes + unseen.scaled_bytes + self.room.freed_bytes)

    def _unseen_level(self) -> Level:
        return Level(self.tracker.unseen.fixed_bytes, self.tracker.unseen.scaled_bytes)

    def eager_level(self) -> Level:
        room = self.room
        return self._level().plus(
            (0, room.dropped_bytes() - room.unsaved_bytes() + self.unmade_bytes() - room.freed_bytes)
        )

    # Passes

    def begin(self, key: PassKey, given: tuple[int, ...], own: Tape | None) -> PassNote:
        self.end()
        self.note = note = PassNote(key, given, unseen=self._unseen_level(), eager_start=self.eager_level())
        note.own_start = note.eager_start.plus((0, -self.unmade_bytes()))
        self.notes.append(note)
        note.nodes_before = compat.next_sequence_nr() - self._first_node
        self._own, self._eager_levels, self._highest_bytes, self._held_bytes = own, [], 0, 0
        self.start_over()
        return note

    def start_over(self) -> None:
        """The pass has its roots back, and its own work begins here."""
        if self.note is not None:
            level, room = self._level(), self.room
            self.note.floor_start = level.plus((0, -room.freed_bytes - room.droppable_bytes(self._own)))
            if room.host is not None:
                self.note.bare_start = level.plus((0, -room.freed_bytes - room.host.sendable_bytes(self._own)))
            self._all, self._at_hand, self._unseen = _Samples(level), _Samples(level), _Samples(self._unseen_level())

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """For calls that run again, which eager would not run."""
        outer, self.is_restoring = self.is_restoring, True
        try:
            yield
        finally:
            self.is_restoring = outer

    def has_restored(self) -> None:
        self._at_hand = _Samples(self._level())

    def has_released(self, size: int) -> None:
        """The pass has let go of its sources late. They are no part of its rise, so that must not hide any of it."""
        start, levels = self._at_hand.start, self._at_hand.levels
        self._at_hand = _Samples(start.plus((0, -size)), [(fixed, scaled - size) for fixed, scaled in levels])

    def end(self) -> None:
        if (note := self.note) is None:
            return
        self.sample(0, "")
        self.note = self._own = self._block_frame = None
        self._held_by_pass.append(self._held_bytes)
        # If what it saved was never all at hand, only the gradients' own rise says what eager's would be.
        is_lent = note.key.turn[1:3] == (True, False) and note.restored_bytes > 0
        is_whole = note.share_bytes is None and not is_lent
        note.rise, note.need = (self._at_hand if is_whole else self._unseen).peak(), self._all.peak()
        note.passing_bytes = note.need.at(1) - max(0, sum(self._level()) - sum(self._all.start))
        # Its last resorts may have gone below the floor that it began with.
        note.floor_start = note.floor_start.plus((0, min(0, self._held_bytes - note.lowest.at(1))))
        is_chunk = isinstance(note.key.piece, tuple)
        note.eager_peak = Peak.of(
            [*self._eager_levels, *([note.eager_start] if is_chunk else note.rise.above(note.eager_start))]
        )
        if note.key.phase == AFTER:
            self._after = self._all
        elif note.key.phase == BACKWARD and note.segment is None and self.notes[-2:][0].key.phase == AFTER:
            # Nothing can be dropped while the user's loss runs, so room for its backward's start is made before it.
            self._after.levels += self._all.levels
            self.notes[-2].rise = self._after.peak()

    def add_held_since(self, node: int, size: int) -> int:
        """These bytes were there, uncounted, in each pass that began after this node. Gives the most that one held."""
        most_bytes, more = 0, (0, size)
        for number, note in enumerate(self.notes):
            if self._first_node + note.nodes_before > node and note.key.phase != AFTER and note is not self.note:
                note.unseen, note.floor_start = note.unseen.plus(more), note.floor_start.plus(more)
                note.eager_start, note.own_start = note.eager_start.plus(more), note.own_start.plus(more)
                note.eager_peak = note.eager_peak.above(Level(*more))
                self._held_by_pass[number] += size
                most_bytes = max(most_bytes, self._held_by_pass[number])
        return most_bytes

    def note_eager_level(self, level: Level) -> None:
        self._eager_levels.append(level)

    def note_rows(self, rows: Collection[int]) -> None:
        """A tensor in the shape of a weight is taken to be fixed in size, unless an activation may have that shape."""
        self.watcher.fixed_shapes = {shape for shape in self.weight_shapes if len(shape) != 2 or shape[0] not in rows}

    # Blocks

    def begin_stock_block(self, frame: Any) -> None:
        """It is stock for as long as nothing shows otherwise. `frame` is the one that calls it."""
        self._block_frame = frame

    def end_stock_block(self) -> bool:
        frame, self._block_frame = self._block_frame, None
        return frame is not None

    # Ops

    def sample(self, workspace_bytes: int, place: str) -> None:
        if (note := self.note) is None:
            return
        seen, unseen = self.tracker.seen, self.tracker.unseen
        unseen_fixed, unseen_scaled = unseen.fixed_bytes, unseen.scaled_bytes + workspace_bytes
        fixed = seen.fixed_bytes + unseen_fixed + self.tracker.hidden_bytes
        level = fixed, seen.scaled_bytes + unseen_scaled + self.room.freed_bytes
        self._all.levels.append(level)
        if not self.is_restoring:
            self._at_hand.levels.append(level)
            self._unseen.levels.append((unseen_fixed, unseen_scaled))
        if (total := level[0] + level[1]) > self._call_peak_bytes:
            self._call_peak_bytes = total
        self._held_bytes = max(self._held_bytes, total - self.room.freed_bytes)
        if total > self._highest_bytes and place:
            self._highest_bytes, note.peak_at = total, place

    def ran(self, call: OpCall, place: str) -> None:
        self.sample(call.workspace_bytes, place)
        if call.reads_contents:
            self._block_frame = None
        if (note := self.note) is not None and not self.is_restoring:
            note.ops.append(call)
            note.op_bytes = max(note.op_bytes, call.need_bytes or 0)
            self._call_ops.append(call)

    # Torch-level calls

    def take_call_paths(self) -> list[str]:
        paths, self._call_paths = self._call_paths, []
        return paths

    def before_call(self) -> None:
        if self._block_frame is not None and not is_called_by_stock_code(self._block_frame):
            self._block_frame = None
        self._call_ops = []
        self._call_start_bytes = self._call_peak_bytes = sum(self._level())

    def after_call(self, tape: Tape) -> None:
        need_bytes = self._call_peak_bytes - self._call_start_bytes
        self.room.costs.learn(Flow(*tape.flows[-1]), tape.sizes, tuple(self._call_ops), need_bytes)
        self.after_unmeasured_call()

    def after_unmeasured_call(self) -> None:
        self._call_paths.append(self.path)
