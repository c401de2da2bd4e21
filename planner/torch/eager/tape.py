"""The calls of one segment of a forward pass, and the values that they saved for backward.

Autograd holds a `Handle` in place of each saved tensor, and the handles hold the tape. To *drop* a value is to empty
its handles. Two rules make that safe, whatever the model's code does:

- A value is dropped only once nothing else can reach its storage. So nobody can write to it afterwards, and a write
  before then is caught by the same check of versions that autograd makes.
- What the dropped values are made from, their *sources*, must stay as they were. A write that we see coming moves the
  source to a copy first. One that we only notice afterwards is an error, if that source is needed.

This module is compiled (see tape.pxd).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from ...support.errors import PlannerError
from .. import compat
from .backups import Backup
from .ladder import Rung
from .replay import copy_of, over, replay
from .structure import Flow, Program
from .suspects import Suspect
from .tracker import Tracker

_storage_users = compat.storage_users


class Handle:
    def __init__(self, tensor: torch.Tensor, version: int, given_id: int) -> None:
        self.tensor: torch.Tensor | None = tensor
        self.version = version
        self.given_id = given_id  # of the tensor that autograd gave, of which `tensor` may be a detached one
        self.tape: Tape | None = None
        self.value = 0  # once it has been dropped
        self.layout: tuple[Any, ...] = ()  # likewise, or from the start on a borrowed tape
        self.is_lent = False  # its tensor was made again for one backward pass of several, and goes once it is read
        self.is_result = False  # of its tape, and so an input of a later one
        self.is_view_of_weight = False  # which is its tensor
        self.rewrap: Any = None  # makes what autograd saved from its tensor and its version, if those differ
        self.is_frozen = type(tensor) is Parameter and not tensor.requires_grad

    def follow(self, weight: torch.Tensor) -> None:
        """Its tensor is a view of this weight, whose storage will be another by backward."""
        shape, strides, offset, _ = layout_of(self.tensor)
        self.tensor, self.is_view_of_weight = weight, True
        self.layout = shape, strides, offset - weight.storage_offset()


def layout_of(view: Any) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset(), view.dtype


class Tape:
    def __init__(self, tracker: Tracker, key: Any, path: str, rank: int, unit: int, stream: Any) -> None:
        self.tracker, self.key, self.path = tracker, key, path
        self.rank = rank  # counts blocks. The pieces of one share it.
        self.unit, self.stream = unit, stream  # a tape can run again for another only if they have both in common
        self.reference = weakref.ref(self)
        self.segment: Any = None  # a Segment, once it is closed
        self.calls: list[Any] = []
        self.flows: list[Any] = []
        self.sizes: list[int] = []  # by value
        self.packs: list[tuple[int | None, int, Any]] = []  # for each saved tensor: its value, size and handle
        self.draws: dict[int, tuple[int, int]] = {}  # by call: how many had been saved before and after it
        self.template: Any = None  # that it has borrowed
        self.made_bytes = self.largest_bytes = self.root_bytes = self.weight_bytes = self.untaped_bytes = 0
        self.measures: tuple[int, ...] = ()  # of a chunk, whose size its rows tell better than its values do
        self.has_users_function = False  # whose backward may write over what it has saved

        self.held: dict[int, torch.Tensor] = {}
        self.versions: dict[int, int] = {}  # of those
        self.saved: dict[int, list[weakref.ref[Handle]]] = {}
        self.every: list[weakref.ref[Handle]] = []  # also those that it will never empty
        self.free: list[int] = []  # roots that would be alive without this tape
        self.trained: list[torch.Tensor] = []  # the weights that its backward pass gives gradients to
        self.outsiders: list[int] = []  # other roots that no tape made, such as buffers and inputs
        self.origins: dict[int, tuple[weakref.ref[Tape], int]] = {}  # of the roots that an earlier tape made
        self.suspects: dict[int, Suspect] = {}
        self.tokens: dict[int, list[tuple[torch.Tensor, int]]] = {}  # of the DTensors over a value, with their versions
        self.backup: Backup | None = None  # from the end of its call of the model

        self.rungs: list[Rung] | None = None  # those still to take, the next one last
        self.dropped: list[int] = []  # saved values
        self.dropped_bytes = 0
        self.away: dict[int, Any] = {}  # the parcels of the values that it has sent to the host, and then dropped
        self.dropped_roots: dict[int, tuple[Tape, int]] = {}  # with their origins
        # For each value that later tapes have dropped as a root: all that held it, and their numbers for it.
        self.takers: dict[int, list[tuple[weakref.ref[Tape], int]]] = {}
        self.run = -1  # the latest backward pass to have reached it
        self.share_bytes: int | None = None  # if there is no room to make all of its dropped values at once

    @property
    def is_closed(self) -> bool:
        return self.segment is not None

    def hold(self, value: int, tensor: torch.Tensor) -> None:
        self.held[value], self.versions[value] = tensor, tensor._version
        if self.tokens:
            self.tokens.pop(value, None)

    def is_root(self, value: int) -> bool:
        if self.segment is not None:
            return value not in self.segment.structure.makers
        return not any(value in Flow(*flow).outputs for flow in reversed(self.flows))

    def handles(self, value: int) -> list[Handle]:
        handles = []
        for reference in self.saved.get(value, ()):
            handle = reference()
            if handle is not None:
                handles.append(handle)
        return handles

    def let_go_of(self, handle: Handle) -> None:
        """Its value is never dropped."""
        for value in [value for value in self.saved if handle in self.handles(value)]:
            del self.saved[value]

    # Dropping

    def users(self, value: int) -> int:
        """How many tensors this tape has over the value's storage."""
        handles = self.handles(value)
        return len(handles) + (not handles or handles[0].tensor is not self.held[value])

    def drop(self, value: int, is_shared: bool) -> bool:
        """False if it is saved and something else still has its storage. `is_shared` is if that has been checked."""
        tensor, handles = self.held[value], self.handles(value)
        if handles:
            first = handles[0]
            ours = 1 + len(handles) + (first.tensor is not tensor)  # the storage's Python object is the first
            storage = tensor.untyped_storage()  # older versions of PyTorch count that object only while it has a name
            if not is_shared and _storage_users(storage._cdata) > ours:
                return False
            for handle in handles:
                if handle.tensor is None or handle.tensor._version != handle.version:
                    del self.saved[value]  # it has been written to, and backward must say so
                    break
            else:
                for handle in handles:
                    if not handle.layout:
                        handle.layout = layout_of(handle.tensor)
                    handle.value, handle.tensor = value, None
                self.dropped.append(value)
                self.dropped_bytes += self.sizes[value]
        del self.held[value]
        return True

    def drop_all(self, values: Iterable[int]) -> list[int]:
        """Gives those that have to stay for now."""
        return [value for value in values if value in self.held and not self.drop(value, False)]

    def evict(self, value: int) -> None:
        """Drop again a value that was made again."""
        if handles := [handle for handle in self.handles(value) if handle.tensor is not None]:
            for handle in handles:
                handle.tensor = None
            if value not in self.dropped:
                self.dropped.append(value)
                self.dropped_bytes += self.sizes[value]

    def release(self) -> None:
        """Nothing more will be made from its sources."""
        self.held.clear()
        self.saved.clear()
        self.away.clear()
        self.rungs, self.backup = [], None

    # Writes

    def before_write(self, value: int, copy: Callable[[], torch.UntypedStorage] | None) -> None:
        """Its handles keep the storage, so that backward reads what eager's would. As a source, it moves to a copy."""
        if (tensor := self.held.get(value)) is None:
            return
        self.saved.pop(value, None)
        is_stale = self.is_stale(value)
        del self.held[value]
        if is_stale and self.backup is not None and (first := self.backup.of(tensor, self.versions[value])) is not None:
            self.hold(value, first)
            self.suspects.pop(value, None)
        elif copy is not None and (self.is_closed or self.is_root(value)) and not is_stale:
            self.hold(value, copy_of(tensor, copy()))
            self.origins.pop(value, None)
            self.suspects.pop(value, None)
            if value in self.free and not self.is_closed:
                self.free.remove(value)

    def is_stale(self, value: int) -> bool:
        tensor = self.held[value]
        if tensor._version != self.versions[value] or (self.tokens and self.has_written_token(value)):
            return True
        return value in self.suspects and self.suspects[value].has_changed()

    def has_written_token(self, value: int) -> bool:
        return any(token._version != version for token, version in self.tokens.get(value, ()))

    def forget_stale(self) -> None:
        """Before anything is dropped, so that nothing will depend on them."""
        for value in [value for value in self.held if self.is_stale(value)]:
            del self.held[value]
            self.saved.pop(value, None)

    # Making values again

    def missing(self) -> list[int]:
        """The dropped values that backward may yet ask for, in the order in which it will."""
        missing = []
        for value in self.dropped:
            for handle in self.handles(value):
                if handle.tensor is None:
                    missing.append(value)
                    break
        return sorted(missing, reverse=True)

    def at_hand(self) -> list[int]:
        """The values that it can get without running a call of its own."""
        return sorted({*self.held, *self.dropped_roots, *self.away})

    def away_bytes(self, is_on_card: bool) -> int:
        return sum([parcel.nbytes for parcel in self.away.values() if parcel.is_on_card == is_on_card])

    def program(self, wanted: Sequence[int]) -> Program:
        program: Program | None = self.segment.structure.program(self.at_hand(), wanted)
        if program is None:
            raise self._lost("a tensor that it was made from has been changed in place")
        for value in program.sources:
            if value in self.held and self.is_stale(value):
                self._do_without(value)
                return self.program(wanted)
        return program

    def _do_without(self, value: int) -> None:
        """A source has changed. Take its backup, or else make it again too."""
        tensor, suspect = self.held.pop(value), self.suspects.pop(value, None)
        if self.backup is not None and (copy := self.backup.of(tensor, self.versions[value])) is not None:
            self.hold(value, copy)
        elif self.segment.structure.program(self.at_hand(), [value]) is None:
            what = "a weight" if isinstance(tensor, Parameter) else "a tensor"
            how = "in place" if suspect is None else suspect.how
            raise self._lost(f"{what} of shape {list(tensor.shape)} that it was made from has been changed {how}")
        else:
            self.saved.pop(value, None)

    def remake(self, program: Program) -> dict[int, torch.Tensor]:
        values = self.sources(program.sources)
        replay(program, self.calls, values)
        return values

    def sources(self, wanted: Sequence[int]) -> dict[int, torch.Tensor]:
        if any([value not in self.held and value not in self.away for value in wanted]):  # noqa: C419
            raise self._lost("a tensor that it was made from has been changed in place")
        values = {value: self.held[value] if value in self.held else self.away[value].take() for value in wanted}
        for tensor in values.values():
            if not tensor.untyped_storage().nbytes() and tensor.numel():
                raise PlannerError(
                    f"a tensor that the backward pass of {self.path or 'the model'} needs has had its storage freed. "
                    "If a library shards or offloads the weights, apply the budget after it has wrapped the model."
                )
        return values

    def fill(self, value: int, tensor: torch.Tensor, is_lent: bool) -> None:
        """Give a value that was made again to its handles."""
        if self.tracker.find(tensor.untyped_storage()).nbytes != self.sizes[value]:
            raise self._lost("it came out in another size")
        for handle in self.handles(value):
            if handle.tensor is None:
                handle.tensor = view = over(tensor, *handle.layout)
                handle.version, handle.is_lent = view._version, is_lent
        if not is_lent and value in self.dropped:
            self.dropped.remove(value)
            self.dropped_bytes -= self.sizes[value]

    def keep_for_good(self, handle: Handle, tensor: Any) -> None:
        """It goes to code that may write there, and the rest of backward has to read what that leaves."""
        if handle.is_lent:
            self.fill(handle.value, tensor, False)
            for each in self.handles(handle.value):
                each.is_lent = False
        self.let_go_of(handle)

    def hold_again(self, value: int, tensor: torch.Tensor) -> None:
        """For a value that was made again. Its new storage learns of this tape, so that the guards can find it."""
        self.hold(value, tensor)
        cell = self.tracker.find(tensor.untyped_storage())
        if cell.tape is not None:
            cell.earlier = (*cell.earlier, (cell.tape, cell.value))
        cell.tape, cell.value, cell.version, cell.is_saved = self.reference, value, self.versions[value], True

    def take_back_loans(self) -> None:
        for value in self.dropped:
            for handle in self.handles(value):
                handle.tensor = None

    def _lost(self, cause: str) -> PlannerError:
        return PlannerError(
            f"backward has to compute an activation of {self.path or 'the model'} again, but {cause} since the "
            "forward pass. Change it after backward, or change a copy."
        )
