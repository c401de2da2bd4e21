"""The backward passes of a step. When one first reaches a tape, that tape makes again all that it has dropped.

From then on the segment holds exactly what it would hold in eager, so the rest of its backward costs nothing more.
Two cases differ. A pass that keeps its graph only *borrows* each value until it has read it. And a tape with no room
for all of its values makes them a *share* at a time, the last first.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ...support.errors import PlannerError
from .. import compat
from .full_card import retried
from .guards import Guards
from .known_code import is_users_function
from .meter import Meter, Pass
from .modes import Mode
from .offloading.offloader import Offloader
from .record import BACKWARD, Manner, PassKey, PassNote
from .room import Room
from .structure import Program
from .tape import Handle, Tape
from .tracker import FIXED

_NOTHING = nullcontext()
# Through any saved-tensor hook, autograd gives a tensor back as it was saved. Eager would give the weight as it is now.
_THAWED = (
    "a weight that was frozen in the forward pass has since been given requires_grad_(True), and a backward pass with "
    "create_graph=True cannot reach it. Leave it frozen until after that pass, or thaw it before the forward pass."
)
_MOST_SHARES = 4  # each costs another part of the forward pass


class Unpacker:
    """Autograd's unpack hook. A tape may outlive its step, so this belongs to the runtime."""

    def __init__(self, room: Room, guards: Guards) -> None:
        self.room, self.guards = room, guards
        self.backward: Backward | None = None

    @compat.untraced
    def __call__(self, handle: Handle) -> torch.Tensor:
        tape, tensor = handle.tape, handle.tensor
        if tape is not None:
            if tensor is None or tape.run != self.room.run or handle.is_lent:
                tensor = self._fetch(handle, tape)
            if tape.has_users_function:
                self._allow_for_scratch(handle, tape, tensor)
        if handle.rewrap is not None:
            return handle.rewrap(tensor, handle.version)
        if tensor._version != handle.version:  # type: ignore[union-attr]
            compat.unchanged((tensor, handle.version))
        if handle.is_frozen and torch.is_grad_enabled() and tensor.requires_grad:  # type: ignore[union-attr]
            raise PlannerError(_THAWED)
        return _view_of(tensor, *handle.layout) if handle.is_view_of_weight else tensor

    def _fetch(self, handle: Handle, tape: Tape) -> Any:
        backward = self.backward
        # An activation in place may hold several gradients for a moment, so nothing is made again until it is done.
        is_result = handle.is_result and handle.tensor is not None and not handle.is_lent
        if is_result and not (backward is not None and backward.begins_at_result(tape)):
            return handle.tensor
        with self.room.lock, compat.overrides_off() if compat.function_mode_count() else _NOTHING:
            if backward is not None and tape.run != self.room.run and tape.is_closed:
                with backward.around_restoring(tape):
                    backward.reach(tape, handle.is_result)
            if handle.tensor is None and backward is not None and backward.tape is tape:
                with backward.around_restoring(tape):
                    backward.restore(tape, handle.value)
            elif handle.tensor is None:  # no backward pass of a step is asking, or it has come back to this tape
                self.room.bring_roots(tape, lambda _: None, lambda *_: None)
                for value, tensor in tape.remake(tape.program(tape.missing())).items():
                    if value in tape.dropped:
                        tape.fill(value, tensor, False)
            tensor = handle.tensor
            if handle.is_lent:
                handle.tensor = None
        return tensor

    def _allow_for_scratch(self, handle: Handle, tape: Tape, tensor: Any) -> None:
        """A user's backward may take what it saved for scratch memory, with a kernel that counts no version."""
        node = compat.current_node()
        if isinstance(node, BackwardCFunction) and is_users_function(kind := compat.function_of(node)):
            with self.room.lock, compat.overrides_off():
                tape.keep_for_good(handle, tensor)
                self.guards.before_scratch(tensor, tape, f"by the backward of {kind.__name__}")


def _view_of(weight: Any, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    return weight.detach().as_strided(shape, strides, weight.storage_offset() + offset)


class Backward:
    """One call of the autograd engine."""

    def __init__(self, meter: Meter, number: int, manner: Manner, offloader: Offloader | None) -> None:
        self.offloader = offloader
        self.meter, self.room, self.turn = meter, meter.room, (number, *manner)
        self.keeps_graph, self.creates_graph = manner.keeps_graph, manner.creates_graph
        self.tape: Tape | None = None
        self.around_restoring: Callable[[Tape], AbstractContextManager[None]] = lambda _: _NOTHING
        self._restored: list[int] = []

    def _key_of(self, tape: Tape) -> PassKey:
        key = tape.key
        return PassKey(BACKWARD, key.path, key.call, key.piece, self.turn)

    def begins_at_result(self, tape: Tape) -> bool:
        """Whether its recorded pass did, having dropped that result. Each pass must cover what its record covers."""
        record = self.meter.record
        return record is not None and (note := record.note_for(self._key_of(tape))) is not None and note.is_from_result

    def _begin_pass(self, tape: Tape) -> Pass:
        self.leave()
        meter, room = self.meter, self.room
        self.tape, tape.run, room.busy = tape, room.run, [tape]
        current = meter.begin(self._key_of(tape), tape.segment.measures, tape)
        current.segment, tape.share_bytes = tape.segment, None
        meter.judge(current)
        if meter.mode is Mode.CAREFUL:
            room.to_floor()
        return current

    def reach(self, tape: Tape, is_by_result: bool) -> None:
        meter, room, recording, current = self.meter, self.room, self.meter.recording, self._begin_pass(tape)
        if tape.dropped_roots:
            with self._restoring():
                room.bring_roots(tape, meter.expect, self._note_rerun)
            if recording is not None:
                recording.start_over()
        missing = tape.missing()
        restored_bytes = tape.segment.bytes_of(missing)
        need_bytes = room.costs.peak_bytes(tape.segment, tape.program(missing)) if missing else 0
        if tape.away:
            need_bytes += tape.away_bytes(is_on_card=False)
            restored_bytes -= tape.segment.bytes_of(v for v in missing if v in tape.away and tape.away[v].is_on_card)
        if recording is not None and current.note is not None:
            current.note.segment, current.note.restored_bytes = tape.segment, restored_bytes
            current.note.is_from_result = is_by_result
            meter.make_room(need_bytes)
            if missing and (short_bytes := meter.short_of(need_bytes)):
                self._share(tape, restored_bytes - short_bytes - tape.largest_bytes)
        elif current.note is not None:
            need_bytes = self._make_room(tape, current.note, current.scale, restored_bytes, need_bytes)
            if self.offloader is not None and meter.mode is Mode.PLANNED and meter.limit_bytes is not None:
                self.offloader.fetch_ahead(tape, meter.limit_bytes - room.tracker.live_bytes - need_bytes)
            missing = missing if tape.share_bytes is None else tape.missing()
        else:
            meter.expect(max(need_bytes, restored_bytes + 2 * tape.largest_bytes))
        if missing:
            self.restore(tape, missing[0])
        # A recorded step may yet find that it has to drop some of them again.
        if not (self.keeps_graph or tape.share_bytes is not None or tape.takers or (recording and missing)):
            tape.release()
        if recording is not None:
            recording.has_restored()

    def _make_room(self, tape: Tape, note: PassNote, scale: float, restored_bytes: int, replay_bytes: int) -> int:
        """Gives the bytes that it has made room for."""
        meter, need_bytes = self.meter, max(replay_bytes, restored_bytes + note.rise.at(scale))
        # To make no more again than the recorded pass did takes no more than that took.
        is_covered = restored_bytes <= 1.01 * scale * note.restored_bytes
        if is_covered and note.share_bytes is None:
            need_bytes = min(need_bytes, max(replay_bytes, note.need.at(scale)))
        meter.make_room(need_bytes)
        if note.share_bytes is not None and meter.short_of(need_bytes):
            self.room.drop_all_of(tape)  # the shares were sized for a tape that held nothing more
            for parcel in tape.away.values():
                parcel.leave_card()
            tape.share_bytes, need_bytes = int(scale * note.share_bytes), note.need.at(scale)
        meter.expect(need_bytes)
        return need_bytes

    def _share(self, tape: Tape, share_bytes: int) -> None:
        note = self.meter.passes[-1].note
        assert note is not None
        tape.share_bytes = note.share_bytes = max(share_bytes, note.restored_bytes // _MOST_SHARES)

    def restore(self, tape: Tape, first: int) -> None:
        """This value, and as many of those that backward will want next as the tape's share allows."""
        wanted, total_bytes = [first], tape.sizes[first]
        for value in tape.missing():
            if value != first and (tape.share_bytes is None or value < first):
                total_bytes += tape.sizes[value]
                if tape.share_bytes is not None and total_bytes > tape.share_bytes:
                    break
                wanted.append(value)
        program = tape.program(wanted)
        self._note_rerun(tape, program)
        with self._restoring():
            values = self._remake(tape, program)
            for value in wanted:
                tape.fill(value, values[value], self.keeps_graph and not self.creates_graph)
                if self.creates_graph:  # the new graph may save it, and then dropping it would free nothing
                    tape.hold_again(value, values[value])
                    self.room.drop_later(tape, value)
        self._restored = [] if self.creates_graph else wanted

    def _remake(self, tape: Tape, program: Program) -> dict[int, torch.Tensor]:
        with suppress(torch.OutOfMemoryError):
            return tape.remake(program)
        return retried(partial(tape.remake, program), self.meter.recover)

    def _note_rerun(self, tape: Tape, program: Program) -> None:
        current = self.meter.passes[-1]
        current.reruns.append((tape.segment.serial, program))
        if tape.away:
            current.fetches += [(tape.segment.serial, value) for value in program.sources if value in tape.away]

    def _restoring(self) -> Any:
        return _NOTHING if self.meter.recording is None else self.meter.recording.restoring()

    def evict(self, need_bytes: int) -> None:
        """A recorded pass's last resort: let go of what it has made again and will want last."""
        tape, meter = self.tape, self.meter
        if tape is None or not tape.held or (meter.recording is not None and meter.recording.is_restoring):
            return
        note = meter.passes[-1].note
        assert note is not None
        while meter.short_of(need_bytes) and len(self._restored) > 1:
            left_bytes = tape.segment.bytes_of(self._restored[:-1])
            if left_bytes < note.restored_bytes // _MOST_SHARES or not tape.handles(self._restored[-2]):
                break
            tape.evict(self._restored.pop())
            self._share(tape, left_bytes)
        if meter.short_of(need_bytes) and not (self.keeps_graph or tape.takers or tape.missing()):
            before_bytes = self.room.tracker.counted_bytes
            tape.release()  # as a planned pass would have at its start
            if meter.recording is not None:
                meter.recording.has_released(before_bytes - self.room.tracker.counted_bytes)
            meter.make_room(need_bytes)

    def leave(self) -> None:
        """The pass of the latest tape is over."""
        tape, self.tape, self.room.busy, self._restored = self.tape, None, [], []
        if tape is None:
            return
        if self.keeps_graph:
            tape.take_back_loans()
        elif not (tape.takers or tape.missing()):
            tape.release()
        if not self.meter.device.has_allocator:
            gradients = [
                gradient for weight in tape.trained if weight.is_leaf and (gradient := weight.grad) is not None
            ]
            self.room.tracker.find_all(gradients, FIXED)
