"""Keeps what dropped values and deferred tensors are made from, when something is about to write there.

A version counter misses a write through `.data`, by a fused optimizer, or by NumPy. So each of those is met before it
can happen. A write that is certain gets a copy of the old contents. One that is only possible, as when a weight's
`.data` is taken, gets a copy if that is small and otherwise a checksum, which turns a write into a clear error.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch

from .. import compat
from .backups import Backup, Vectors
from .op_info import has_storage
from .refills import Refills
from .room import Room
from .splitting.late_writes import Witness, is_saved
from .splitting.pending import Pending
from .stale_casts import StaleCasts
from .suspects import Suspect
from .tape import Handle, Tape
from .tracker import FIXED, Cell

_SHARE_FOR_COPIES = 1 / 16  # of the limit, in one step


class Guards:
    def __init__(self, room: Room) -> None:
        self.room, self.tracker = room, room.tracker
        self.pendings: weakref.WeakSet[Pending] = weakref.WeakSet()
        # Sums whose gradients are made already, each with a weak reference to its expression.
        self.sums: weakref.WeakKeyDictionary[Witness, Any] = weakref.WeakKeyDictionary()
        self.vectors = Vectors((), room.tracker.device)
        self.refills = Refills(room.tracker)
        self.spare_bytes = 0  # for copies of what is written outside the model
        self._aliased: list[Any] = []
        self.weights: Sequence[torch.Tensor] = ()
        self.stale_casts = StaleCasts(room.tracker)

    def begin_step(self, limit_bytes: int, state: Iterable[tuple[Any, int]]) -> None:
        """`state` has the storage of each weight and buffer, weakly, and the number of those that lie in it."""
        self.spare_bytes, self._aliased = int(_SHARE_FOR_COPIES * limit_bytes), []
        self.stale_casts.begin_step(self.weights)
        for reference, count in state:
            if (storage := reference()) is None:
                continue
            # NumPy marks a storage that it shares as fixed in size.
            if compat.storage_users(compat.storage_key(storage)) > count + 1 or not storage.resizable():
                self._aliased.append(reference)

    def after_call(self) -> None:
        """The user's code may hold aliases of weights from before the step, with version counters of their own."""
        self.stale_casts.after_call(self.weights)
        if tapes := [tape for tape in self.room.tapes() if tape.backup is None and tape.saved]:
            backup = Backup(self.vectors)
            self.tracker.find_all(backup.copies, FIXED)
            for tape in tapes:
                tape.backup = backup
        for reference in self._aliased:
            if (storage := reference()) is not None:
                self._suspect(
                    self.tracker.find(storage), "through an alias of it, such as its `.data` or a NumPy array,"
                )

    def before_write(self, cell: Cell) -> None:
        """For a write inside the model."""
        for pending in self._pendings_over(cell):
            if pending.needs_gradient:
                pending.make()  # so that backward finds the write, as it would in eager
            else:
                pending.copy_operands(cell.storage(), self._copier(cell))
        self._watch_for_sums(cell, "in place")
        self.stale_casts.note_write(cell)
        self._move_sources(cell)
        cell.dtype = None

    def before_outside_write(
        self, tensor: torch.Tensor, how: str, room_bytes: int | None = None, may_copy: bool = True
    ) -> int:
        """Gives the bytes of its copies. For a write that is certain, `room_bytes` is what the budget leaves."""
        before_bytes = self.tracker.live_bytes
        with compat.overrides_off():
            for part in filter(has_storage, compat.inner_tensors(tensor)):
                if (cell := self.tracker.get(part.untyped_storage())) is None:
                    continue
                if may_copy and tensor.requires_grad and self.stale_casts.has_cast:
                    self.stale_casts.note_write(cell)
                # Unlike a weight, a buffer is seldom only read so, and a backward formula may write over what it saved.
                is_likely = not cell.is_weight and (cell.group & FIXED or compat.backward_id() != -1)
                if may_copy and (is_likely or cell.nbytes <= self.spare_bytes):
                    self.spare_bytes -= cell.nbytes * self._copy_for_readers(cell)
                if room_bytes is not None:
                    self._copy_for_pendings(cell, room_bytes)
                self._suspect(cell, how)
        return max(0, self.tracker.live_bytes - before_bytes)

    def before_scratch(self, tensor: torch.Tensor, own: Tape, how: str) -> None:
        """A backward formula is given this, and may write there. Its `own` tape seldom runs again in this pass."""
        cell = self.tracker.get(tensor.untyped_storage()) if has_storage(tensor) else None
        if cell is None or cell.is_weight:
            return
        is_shared = any(tape is not own and value in tape.held for tape, value in cell.uses())
        if (is_shared or compat.backward_keeps_graph()) and cell.nbytes <= self.spare_bytes:
            self.spare_bytes -= cell.nbytes * self._copy_for_readers(cell)
        self._suspect(cell, how)

    def before_swap(self, tensor: torch.Tensor, other: torch.Tensor, latest: Iterable[Handle]) -> None:
        """For `tensor.data = other`. The old storage is not written to, so as a source it only has to be held.

        Where autograd saved this very tensor as an op's input, eager's backward reads the new contents. `latest` are
        the handles that no closed tape has.
        """
        with compat.overrides_off():
            cell = self.tracker.get(tensor.untyped_storage()) if has_storage(tensor) else None
            for tape, value in () if cell is None else cell.uses():
                if tape.held.get(value) is tensor:
                    tape.held[value] = tensor.detach()
            for witness in list(self.sums) if cell is not None else ():
                witness.note_swap(tensor.untyped_storage())
            if type(tensor) is torch.nn.Parameter:  # its handles have the weight itself
                return
            results = [] if tensor.grad_fn is None else list(compat.saved_by(tensor.grad_fn))
            closed = (reference() for tape in self.room.tapes() for reference in tape.every)
            for handle in filter(None, (*latest, *closed)):
                if handle.given_id != id(tensor) or (saved := handle.tensor) is None or saved is tensor:
                    continue
                if saved.is_set_to(tensor) and handle not in results:
                    if handle.tape is not None:
                        handle.tape.let_go_of(handle)
                    handle.tensor = saved.detach()
                    compat.set_data(handle.tensor, other)

    @property
    def has_anything_to_guard(self) -> bool:
        return (
            bool(self.pendings)
            or not all(each.is_over for each in self.sums)
            or any(tape.held for tape in self.room.tapes())
        )

    def _copier(self, cell: Cell) -> Any:
        @cache
        def copy() -> torch.UntypedStorage:
            storage = cell.storage()
            assert storage is not None
            with compat.overrides_off(), torch.inference_mode(False):
                # As an op, which a watched step makes room for. `storage.clone()` would allocate out of its sight.
                made = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage()
                made.copy_(storage)
            self.tracker.regroup(self.tracker.find(made), cell.group & FIXED)
            return made

        return copy

    def _move_sources(self, cell: Cell) -> None:
        copy = self._copier(cell)
        with self.room.lock:
            if self.refills.by_buffer:
                self.refills.before_write(cell, copy)
            for tape, value in cell.uses():
                tape.before_write(value, None if cell.has_stale_cast and not tape.is_closed else copy)
        cell.forget_contents()

    def _copy_for_readers(self, cell: Cell) -> bool:
        """Whether there were any. A deferred call takes no copy of what eager's backward would read."""
        copy, storage = self._copier(cell), cell.storage()
        pendings = [each for each in self._pendings_over(cell) if not is_saved(each.rows, storage)]
        for pending in pendings:
            pending.copy_operands(storage, copy)
        if is_source := any(value in tape.held for tape, value in cell.uses()):
            self._move_sources(cell)
        return is_source or bool(pendings)

    def _pendings_over(self, cell: Cell) -> list[Pending]:
        storage = cell.storage()
        return [each for each in self.pendings if each.is_in_use and each.reads(storage)] if self.pendings else []

    def _copy_for_pendings(self, cell: Cell, room_bytes: int) -> None:
        """Logits are often scored after the optimizer has stepped. The copy goes again if a later step needs room."""
        if (pendings := self._pendings_over(cell)) and cell.nbytes <= room_bytes:
            copy = self._copier(cell)
            for pending in pendings:
                pending.copy_operands(cell.storage(), copy)
                self.room.courtesies.append(pending.forgetter())

    def _suspect(self, cell: Cell, how: str) -> None:
        suspect = cache(lambda: Suspect(cell.storage(), how))
        for tape, value in cell.uses():
            if (
                value in tape.held
                and value not in tape.suspects
                and tape.held[value].untyped_storage() is cell.storage()
            ):
                tape.suspects[value] = suspect()
                tape.saved.pop(value, None)  # backward has to read it as it will be then
        for pending in self._pendings_over(cell):
            pending.suspect(suspect())
        self._watch_for_sums(cell, how)

    def _watch_for_sums(self, cell: Cell, how: str) -> None:
        for witness, reference in list(self.sums.items()) if self.sums else ():
            if not witness.is_over and (summed := reference()) is not None:
                witness.watch_if_saved(summed, cell.storage(), how)
