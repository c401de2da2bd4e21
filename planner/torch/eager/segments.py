"""Cuts a step's forward pass into segments: one for each block, and one for the code between two blocks.

Each segment gets a tape, and room is made before each for what its record says that it needs.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .. import compat
from . import borrowing
from .blocks import Place
from .borrowing import BlockRun
from .inputs import arguments_of, given_bytes, tensors_behind
from .meter import Meter, Pass
from .modes import Mode
from .offloading.offloader import Offloader
from .op_info import tensors_in
from .record import AFTER, BACKWARD, FORWARD, Level, PassKey, PassNote, scale_between
from .shared import Shared
from .stock_blocks import Twins
from .structure import RECOMPUTE, Structure
from .tape import Tape
from .taper import NO_ALARM, Taper
from .taping_mode import TapingMode
from .tracker import Cell

# Times a tape's largest value. What crosses a cut is kept, so a tape must have saved this much before one is worth it.
_WORTH_A_CUT = 6


class Segments:
    def __init__(self, shared: Shared, meter: Meter) -> None:
        self.shared, self.room, self.meter = shared, shared.room, meter
        self.taper = Taper(self.room.tracker, shared.device, self, shared.guards.refills)
        self.taper.shards = shared.shards
        self.taper.observer, self.taper.has_partitioned_weights = meter.recording, shared.has_partitioned_weights
        self.taping = TapingMode(self.taper)
        self.defer: Callable[[Any, str, Any, Any], torch.Tensor | None] = lambda *_: None
        self.calls: Counter[str] = Counter()
        self.block: Place | None = None  # that is running
        self.block_width = 0  # of its input
        self.key = PassKey(FORWARD, "", 0, 0)  # of the latest segment that was no chunk
        self.path = ""  # of the module that is running, where that is known
        self.unit = self.rank = 0
        self.scale = 0.0  # of the latest segment over its record
        self.has_new_calls = False  # of a function that their segment did not call when it was recorded
        self.trained_bytes = 0  # of the weights that closed tapes have read, in a recorded step
        self._units, self._is_of_block = 0, False  # the latter is of the open tape
        self._afters: Counter[Any] = Counter()
        self._paused: Tape | None = None
        self._last_like: dict[Any, tuple[float, Structure | None]] = {}  # the scale and structure of the latest
        self._twins: list[Twins] = []
        self._recorded_run: BlockRun | None = None

    def reset(self) -> None:
        """After a call of the model, however it ended."""
        self.block = self.taper.tape = self._paused = self._recorded_run = None
        self.taper.packs, self.block_width = [], 0

    # Modules

    @compat.untraced
    def enter(self, place: Place, args: Any, kwargs: Any, is_outermost: bool) -> Any:
        """Gives what `leave` has to put back."""
        taper, is_block = self.taper, place.block is not None and self.block is None
        outer = self.path, taper.mark, self.unit, is_block
        self._move_to(place.path, place.mark)
        starts_segment = is_outermost or (is_block and (place.starts_block or not taper.is_in_block))
        if is_block:
            self.block = place
        if place.is_unit:
            self.unit = self._units = self._units + 1
        if starts_segment or place.is_unit:
            with compat.overrides_off():
                tensors = arguments_of(args, kwargs)
                if is_outermost:
                    self.room.tracker.find_all(tensors_behind((*args, *kwargs.values())))
                if starts_segment:
                    self.key = PassKey(FORWARD, place.path, self.calls[place.path], 0)
                    self.calls[place.path] += 1
                    self.rank += 1
                    self._open(self.key, given_bytes(tensors))
                    self._note_rows(tensors)
                    if is_block and tensors and not tensors[0].is_nested and tensors[0].is_floating_point():
                        self.block_width = tensors[0].shape[-1] if tensors[0].dim() in (2, 3) else 0
                else:
                    self.open_piece(given_bytes(tensors))
        if place.is_unit:
            self.pause()
        return outer

    @compat.untraced
    def leave(self, place: Place, outer: Any) -> None:
        taper = self.taper
        path, mark, self.unit, was_block = outer
        self._move_to(path, mark)
        if was_block:
            self.block, self.block_width = None, 0
            if place.ends_block:
                taper.is_cut_due, taper.is_in_block, taper.tapes_without_grad = True, False, False
        if place.is_unit:
            self.resume()
            with compat.overrides_off():
                self.open_piece((0, 0))

    def _move_to(self, path: str, mark: str | None) -> None:
        self.path, self.taper.mark = path, mark
        if self.meter.recording is not None:
            self.meter.recording.path = path

    def _note_rows(self, tensors: Sequence[torch.Tensor]) -> None:
        first = next((tensor for tensor in tensors if not tensor.is_nested), None)
        if self.meter.recording is not None and first is not None:
            self.meter.recording.note_rows({first.shape[:axes].numel() for axes in range(1, min(3, first.dim()) + 1)})

    def pause(self) -> None:
        """FSDP gathers a unit's weights before its forward, and frees them after. None of that is for a tape."""
        if self.taper.tape is not None:
            self.taper.bind_packs()
            self._paused, self.taper.tape = self.taper.tape, None

    def resume(self) -> None:
        if self._paused is not None:
            self.taper.packs, self.taper.tape, self._paused = [], self._paused, None

    # Stock blocks

    @compat.untraced
    def begin_block(self, place: Place, module: nn.Module, args: Any, kwargs: Any) -> BlockRun | None:
        """Just after `enter`. If the run has a template, the block needs no mode."""
        note, recording = self.meter.passes[-1].note, self.meter.recording
        is_whole_block = self.block is place and place.starts_block and place.ends_block and not place.is_unit
        if note is None or not is_whole_block or (recording is None and note.key != self.key):
            return None
        if self.meter.is_wary:  # only a live tape can try a call again
            return None
        with compat.overrides_off():
            run = borrowing.begin_block(self.taper, note, module, args, kwargs)
        if recording is not None and run is not None:
            recording.begin_stock_block(sys._getframe(1))
            self._recorded_run = run
        return run

    @compat.untraced
    def note_tap(self, module: nn.Module, item: Any, is_result: bool) -> None:
        if self._recorded_run is not None:
            with compat.overrides_off():
                self._recorded_run.note_tap(self.taper, module, item, is_result)

    @compat.untraced
    def end_block(self, run: BlockRun, result: Any) -> None:
        current, recording, self._recorded_run = self.meter.passes[-1], self.meter.recording, None
        is_stock = recording is None or recording.end_stock_block()
        if current.key != self.key or current.key.piece or current.note is None or not is_stock:
            return  # it has been cut or split
        with compat.overrides_off():
            template = borrowing.end_block(self.taper, current.note, run, result)
        if template is not None:
            borrowing.find_twins(current.note, run, template, self._twins, self.room.costs)

    # Tapes

    def cut(self, args: Any) -> None:
        self.rank += not self.taper.is_in_block
        self.open_piece(given_bytes(tensors_in(args)))

    def open_piece(self, given: tuple[int, ...]) -> None:
        self.key = self.key._replace(piece=self.key.piece + 1)
        self._open(self.key, given)

    def open_chunk(self, name: tuple[Any, ...], given: tuple[int, ...]) -> None:
        self._open(self.key._replace(piece=name), given).measures = given

    def open_for_gradient(self, reached: Tape, turn: int) -> None:
        """For the graph that a backward pass creates, from the moment that it reaches a tape."""
        key = reached.key._replace(piece=f"the gradient of {reached.key.piece}", turn=(turn,))
        self.taper.open(Tape(self.room.tracker, key, key.path, reached.rank, reached.unit, reached.stream), (), True)

    def _open(self, key: PassKey, given: tuple[int, ...]) -> Tape:
        self.close()
        taper, meter = self.taper, self.meter
        scale, like = self._last_like.get(key.likeness, (0.0, None))
        current = meter.begin(key, given, least_scale=scale if key.piece == 0 else 0.0)
        note = current.note
        like = like if note is None or note.segment is None else note.segment.structure
        meter.prepare(current, 0 if note is None or meter.recording is not None else _forward_need(note, current.scale))
        tape = Tape(self.room.tracker, key, key.path, self.rank, self.unit, self.shared.device.stream())
        self._is_of_block, self.room.tracker.most_bytes = self.block is not None, 0
        taper.open(tape, like.spares if like else (), self._is_of_block)
        if meter.recording is not None and note is not None:
            note.packed, taper.alarm_calls = self.packed(), 0
        else:
            self._set_alarm(current)
        return tape

    def key_for_after(self) -> PassKey:
        """Of the user's code that comes next. It does not depend on how often the tapes before it were cut."""
        self._afters[self.key[1:3]] += 1
        return self.key._replace(phase=AFTER, piece=self._afters[self.key[1:3]])

    def packed(self) -> Level:
        return Level(self.taper.packed_weight_bytes, self.taper.packed_bytes - self.taper.packed_weight_bytes)

    @compat.untraced
    def close(self) -> None:
        taper, meter = self.taper, self.meter
        if (tape := taper.tape) is None:
            return
        if taper.packs:
            taper.bind_packs()
        taper.tape, current, recording = None, meter.passes[-1], meter.recording
        self.room.close(tape, None if recording is None else recording.take_call_paths())
        if current.key.phase == BACKWARD:
            return
        segment, note, live_bytes = tape.segment, current.note, self.room.tracker.live_bytes
        current.segment = segment
        if note is None:
            meter.judge(current)
            meter.note_peak(live_bytes + tape.largest_bytes, "")
        elif recording is not None:
            note.segment = segment
            note.spare_bytes = segment.bytes_of(segment.structure.makers.keys() & taper.spares)
            self.trained_bytes += sum(weight.numel() * weight.itemsize for weight in tape.trained)
            if current.key.piece == 0 and self._is_of_block:
                self.shared.switches.weigh(segment, note.given[-1], (meter.limit_bytes or 0) - meter.start_bytes)
        elif note.segment is not None:
            self.scale = current.scale = scale_between(segment.measures, note.segment.measures)
            if segment.structure is not note.segment.structure:
                self.has_new_calls |= not segment.structure.functions <= note.segment.structure.functions
            meter.judge(current)
            meter.note_peak(live_bytes - min(0, meter.risen_bytes) + int(current.scale * note.passing_bytes), "")
        if not meter.device.has_allocator:  # the pass may have held more for a while than its record did
            meter.note_peak(self.room.tracker.most_bytes + meter.known_hidden_bytes, "")
        if self.shared.offloader is not None and meter.mode is Mode.PLANNED and tape.saved:
            self._offload(self.shared.offloader, tape, current.scale)
        self._last_like[current.key.likeness] = current.scale if recording is None else 0.0, segment.structure

    def _offload(self, offloader: Offloader, tape: Tape, scale: float) -> None:
        meter = self.meter
        if meter.record is not None and meter.limit_bytes is not None:
            offloader.follow_orders(tape, meter.record, scale, meter.limit_bytes - meter.shift_bytes)

    # A tape that outgrows its record

    def _set_alarm(self, current: Pass) -> None:
        taper, note = self.taper, current.note
        if note is None or note.segment is None:
            taper.alarm_bytes = taper.alarm_size = 0
            return
        taper.alarm_bytes = int(1.05 * current.scale * note.segment.made_bytes) + self.room.small_bytes
        taper.alarm_size = int(1.05 * current.scale * note.segment.largest_bytes) + self.room.small_bytes
        taper.alarm_calls = NO_ALARM if note.cut_at is None else note.cut_at

    def alarm(self) -> None:
        meter, taper, tape = self.meter, self.taper, self.taper.tape
        assert tape is not None
        current = meter.passes[-1]
        if meter.recording is not None:
            self._cut_if_too_large(tape, current)
        elif (note := current.note) is None or note.segment is None:
            meter.make_room(2 * tape.largest_bytes)
        elif len(tape.calls) >= taper.alarm_calls:
            taper.is_cut_due, taper.alarm_calls = True, NO_ALARM
        else:
            now, then = (
                (tape.largest_bytes, int(1.1 * tape.made_bytes)),
                (note.segment.largest_bytes, note.segment.made_bytes),
            )
            current.scale = max(1.06 * current.scale, scale_between(now, then))
            self._set_alarm(current)
            meter.make_room(max(_forward_need(note, current.scale) - meter.risen_bytes, tape.largest_bytes))

    def _cut_if_too_large(self, tape: Tape, current: Pass) -> None:
        """A tape can drop nothing while it is open. Code in no block is cut now and then, and a block if it must be."""
        taper, meter = self.taper, self.meter
        if (
            taper.is_cut_due
            or len(tape.saved) < _WORTH_A_CUT
            or isinstance(current.key.piece, tuple)
            or current.note is None
        ):
            return
        if taper.is_in_block and not meter.short_of(tape.largest_bytes):
            return
        if sum(tape.sizes[value] for value in tape.saved) > _WORTH_A_CUT * tape.largest_bytes:
            meter.make_room(tape.largest_bytes * taper.is_in_block)
            if not taper.is_in_block or meter.short_of(tape.largest_bytes):
                taper.is_cut_due, current.note.cut_at = True, len(tape.calls)

    # What else the taper asks

    def before_write(self, cell: Cell) -> None:
        self.shared.guards.before_write(cell)

    def recover(self) -> bool:
        return self.meter.recover()

    def note_stale_cast(self, cell: Cell) -> None:
        self.shared.guards.stale_casts.note_write(cell)

    def may_rerun_by_name(self, name: str) -> bool:
        return self.room.patterns.mark_of_type(name) == RECOMPUTE


def _forward_need(note: PassNote, scale: float) -> int:
    spares = () if note.segment is None else note.segment.structure.spares
    spare_bytes = note.segment.bytes_of(spares) if spares and note.segment is not None else 0
    return note.rise.at(scale) + int(scale * max(0, spare_bytes - note.spare_bytes))
