"""The memory of one step, pass by pass: what is held now, what the next pass needs, and the peak so far.

On a card, what is held is the allocator's figure, asked once a pass. On a CPU it is the storages that the tapes count,
plus what the record says that they cannot see at this point.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from .device import RuntimeDevice
from .modes import Event, Mode, next_mode
from .record import BACKWARD, PassKey, PassNote, Record, scale_between
from .recording import Recording
from .room import Room
from .structure import Program, Segment
from .tape import Tape

_MOST_TRUSTED_SCALE = 2.1
_PARTS_TO_DROP_IN = 8  # on a full card
_AMPLE = 4  # a recorded step drops nothing while it has this many times the room that it has used


@dataclass(slots=True)
class Pass:
    key: PassKey
    note: PassNote | None  # the record's, or in a recorded step its own
    scale: float
    segment: Segment | None = None
    reruns: list[tuple[int, Program]] = field(default_factory=list)  # each with the serial of the tape that ran it
    fetches: list[tuple[int, int]] = field(default_factory=list)  # from the host: a tape's serial and its value


class Meter:
    def __init__(
        self, room: Room, device: RuntimeDevice, mode: Mode, record: Record | None, limit_bytes: int | None
    ) -> None:
        self.room, self.tracker, self.device, self.record = room, room.tracker, device, record
        self.mode, self.limit_bytes = mode, limit_bytes
        self.gradient_bytes = 0  # that a recorded step has yet to make
        self.recording: Recording | None = None
        self.is_watched = False  # from its start or from some pass on, though it is not recorded
        self.is_wary = False  # of a full card
        self.full_at_bytes: int | None = None  # the least that was allocated when an op ran out of memory
        self.split_bytes = 0  # the most that lay free in pieces then
        self.known_hidden_bytes = self.tracker.hidden_bytes
        self._loss_bytes = 0  # of those
        self.passes: list[Pass] = []
        self.start_bytes = self.peak_bytes = self.level()
        self.peak_at = "the start of the step"
        self.shift_bytes = 0 if record is None else self.start_bytes - record.start_bytes
        self._highest_before = device.highest_bytes()
        self._pass_start_bytes = 0

    def level(self) -> int:
        """Asks the allocator, where there is one."""
        if self.device.has_allocator:
            self.tracker.hidden_bytes += self.device.allocated_bytes() - self.tracker.live_bytes
        return self.tracker.live_bytes

    def begin(self, key: PassKey, given: tuple[int, ...], own: Tape | None = None, least_scale: float = 0.0) -> Pass:
        if self.recording is not None:
            self.recording.end()
            self.level()
            current = Pass(key, self.recording.begin(key, given, own), 1.0)
        elif self.record is not None and (note := self.record.note_for(key)) is not None:
            current = Pass(key, note, max(least_scale, scale_between(given, note.given)))
            self.tracker.hidden_bytes = self.known_hidden_bytes + note.unseen.at(current.scale) * (not self.is_watched)
        else:
            current = Pass(key, None, 1.0)
            self.tracker.hidden_bytes = self.known_hidden_bytes
        self.passes.append(current)
        self._pass_start_bytes = self.level() + self.room.freed_bytes
        self.note_peak(self.tracker.live_bytes, "")
        return current

    def assume_losses(self, count: int, scale: float) -> None:
        """This many calls have been scored. A CPU shows what their losses saved only when backward begins."""
        if (record := self.record) is not None and not self.device.has_allocator:
            in_notes = 0 if self.is_watched else record.calls - 1
            size = int(max(0, count - in_notes) * scale * record.loss_bytes / record.calls)
            self.known_hidden_bytes += size - self._loss_bytes
            self._loss_bytes = size

    def surprise(self) -> None:
        self.mode = next_mode(self.mode, Event.SURPRISE)

    def judge(self, current: Pass) -> None:
        """Whether the record still speaks for this step."""
        if (note := current.note) is None:
            # A metric that is worked out now and then is no surprise.
            if current.key.phase == BACKWARD or (current.segment and current.segment.structure.saved):
                self.surprise()
        elif current.scale > _MOST_TRUSTED_SCALE and 100 * note.need.at(current.scale) > (self.limit_bytes or 0):
            self.surprise()

    def prepare(self, current: Pass, need_bytes: int) -> None:
        """Make room for a pass that has just begun."""
        self.judge(current)
        if self.mode is Mode.RECORDED and self.limit_bytes is None:
            self.room.to_lowest()
        elif self.mode is Mode.CAREFUL or (self.mode is Mode.RECORDED and not self._is_ample(need_bytes)):
            self.room.to_floor()
        self.make_room(need_bytes)

    def _is_ample(self, need_bytes: int) -> bool:
        used_bytes = self.tracker.live_bytes + need_bytes - self.start_bytes
        return (
            self.limit_bytes is not None
            and _AMPLE * used_bytes + self.gradient_bytes <= self.limit_bytes - self.start_bytes
        )

    def short_of(self, need_bytes: int) -> int:
        """By how much this need would pass the limit."""
        return 0 if self.limit_bytes is None else max(0, self.tracker.live_bytes + need_bytes - self.limit_bytes)

    def make_room(self, need_bytes: int) -> None:
        if short_bytes := self.short_of(need_bytes):
            self.room.free(short_bytes)

    def recover(self) -> bool:
        """The card is full. Gives whether anything more could be dropped."""
        level_bytes, before_bytes = self.level(), self.tracker.counted_bytes
        self.full_at_bytes = min(level_bytes, self.full_at_bytes or level_bytes)
        self.split_bytes = max(self.split_bytes, self.device.split_bytes())
        if self.recording is None:
            self.limit_bytes = min(level_bytes, self.limit_bytes or level_bytes)
        self.room.free_now(max(1, (level_bytes - self.start_bytes) // _PARTS_TO_DROP_IN))
        return self.tracker.counted_bytes < before_bytes

    def expect(self, need_bytes: int) -> None:
        """Make room for what is certain to come."""
        self.make_room(need_bytes)
        if self.recording is None and not self.is_watched:
            self.note_peak(self.tracker.live_bytes + need_bytes, "")

    @property
    def risen_bytes(self) -> int:
        """Since this pass began."""
        return self.tracker.live_bytes + self.room.freed_bytes - self._pass_start_bytes

    def note_peak(self, level_bytes: int, op_type: str) -> None:
        if level_bytes > self.peak_bytes:
            self.peak_bytes = level_bytes
            if self.passes:
                self.peak_at = place_of(self.passes[-1], op_type)

    def peak(self) -> tuple[int, bool]:
        """Of the step so far, and whether that was measured rather than modelled."""
        highest_bytes = self.device.highest_bytes()
        if highest_bytes is None or self._highest_before is None:
            return self.peak_bytes, self.recording is not None
        # The allocator's record is the user's to reset, so it speaks for this step only if it has changed since.
        if highest_bytes != self._highest_before:
            return highest_bytes, True
        return min(self.peak_bytes, highest_bytes), self.recording is not None


def place_of(current: Pass, op_type: str) -> str:
    phase, path = current.key[:2]
    op_type = op_type or (current.note.peak_at if current.note else "")
    is_block = current.key.piece == 0
    where = f"the {phase} pass" if phase != "after" else "the code that follows the model"
    if phase != "after" and path:
        where += f" of {path}" if is_block else f" from {path} on"
    return f"{op_type} in {where}" if op_type else where
