"""Writes each torch-level call of a forward pass on a tape, with its live arguments.

This runs for every call of every planned step while a GPU waits, so it is compiled (see taper.pxd), and does the
least that it can. It notes which value each tensor is a view of, and leaves all thought to the tape's `Structure`,
which is worked out once for all layers that are alike. A call that it cannot be sure to repeat is left off the tape,
which makes its results roots.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.nn import Parameter

from .. import compat
from .device import RuntimeDevice
from .full_card import retried
from .op_info import has_storage, is_partitioned, is_plain, tensors_in
from .refills import Refill, Refills, refilled
from .replay import Ambient, GeneratorState, Operand, copy_of
from .tape import Handle, Tape
from .tracker import FIXED, Cell, Tracker
from .traits import TRAITS, Traits, draws_in_cudnn, first_argument
from .wrapped import MOVED, Placement, Shards, local, on_local_tensors, through_hooks

_reference, _is_any_autocast_enabled = weakref.ref, compat.is_any_autocast_enabled
_dispatch_mode_count, _uses_onednn = compat.dispatch_mode_count, compat.uses_onednn
NO_ALARM = 2**62
_OUT_OF_MEMORY = object()
_ANY_CALL = Traits("", probes=compat.ALL_KERNEL_PROBES)
_IMMUTABLE = frozenset(
    [int, float, bool, complex, str, range, type(None), type(...)]  # noqa: RUF005
    + [torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format]
)


class Listener(Protocol):
    """The step, as its taper sees it."""

    def cut(self, args: Any) -> None:
        """Close the tape and open another, before a call with these arguments."""

    def alarm(self) -> None:
        """The tape has outgrown what was expected of it."""

    def recover(self) -> bool:
        """The card is full. Gives whether more has been dropped."""

    def defer(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        """A stand-in for a wide product's result, if it is to run in chunks."""

    def before_write(self, cell: Cell) -> None:
        """Whatever still needs these contents must take a copy."""

    def note_stale_cast(self, cell: Cell) -> None:
        """This weight has been written, perhaps after autocast has cast it."""

    def may_rerun_by_name(self, name: str) -> bool:
        """Whether the user has vouched for a Function or a custom op."""


class Observer(Protocol):
    """A recorded step measures each call."""

    def before_call(self) -> None: ...

    def after_call(self, tape: Tape) -> None: ...

    def after_unmeasured_call(self) -> None: ...


class Untapeable(Exception):
    pass


@dataclass
class Draft:
    """A call that has been written down before it runs, because it is about to change what it reads."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] | None
    inputs: list[int]
    draws: Any
    written: list[tuple[Cell, int, Tensor]] = field(default_factory=list)  # with its value before


class Taper:
    def __init__(self, tracker: Tracker, device: RuntimeDevice, listener: Listener, refills: Refills) -> None:
        self.tracker, self.device, self.listener = tracker, device, listener
        self.refills, self._refilled = refills, refills.by_buffer
        self.shards: Shards | None = None
        self.other_hooks: Any = None  # for saved tensors, which were on when the model was called
        self.observer: Observer | None = None
        self.tape: Tape | None = None
        self.has_hooks = False  # whether `pack` is what autograd calls
        self.is_taping = False  # otherwise results are only counted
        self.tapes_without_grad = False  # as it does in a block, which is no teacher's whole pass
        self.is_in_block = False
        # Whether every call so far is on the tape, and none has written to anything that the tape did not make.
        self.is_self_contained = False
        self.may_draw = True
        self.may_defer = self.has_partitioned_weights = False
        self.deferred_widths: Collection[int] | None = None  # None for any
        self.mark: str | None = None
        self.spares: Collection[int] = ()
        self.is_cut_due = False  # at the next call that may save something
        self.alarm_bytes = self.alarm_size = self.alarm_calls = NO_ALARM
        self.small_bytes = 0  # a copy of this size does not matter
        self.packed_bytes = self.packed_weight_bytes = 0
        # While it is set, calls are parts of something larger, and only what they write or expose is passed to it.
        self.inside: Callable[[Traits, list[Tensor]], None] | None = None
        self.function: Any = None  # the outermost autograd.Function that is running
        self.applying: Any = None  # the autograd.Function whose `apply` has come through our stand-in
        self.packs: list[Handle] = []  # not yet bound to values
        self._draws: dict[int, int] = {}  # as the template that is being borrowed has them
        self._switches: dict[Any, Any] = {}
        self._ambients: dict[Any, Ambient] = {}
        self._ambient: Ambient | None = None
        self._general: Any = None  # the settings that any call may depend on

    def begin_call_of_model(self, has_hooks: bool, other_hooks: Any, small_bytes: int) -> None:
        """Any global setting may have changed since the last."""
        self._switches, self._ambients, self._ambient = {}, {}, None
        self.packs, self.inside, self.mark = [], None, None
        self.has_hooks, self.other_hooks, self.small_bytes = has_hooks, other_hooks, small_bytes
        self.refills.clear()

    def open(self, tape: Tape, spares: Collection[int], is_in_block: bool) -> None:
        self.tape, self.spares, self.is_taping, self.is_cut_due = tape, spares, self.has_hooks, False
        self.is_in_block, self.is_self_contained, self._draws = is_in_block, True, {}
        self.tapes_without_grad = is_in_block and is_grad_enabled()
        self.alarm_bytes = self.alarm_size = self.alarm_calls = NO_ALARM

    # Calls

    def handle(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """As `__torch_function__`."""
        traits = TRAITS[function]
        if traits is not None and types and _OVERRIDES[types] and compat.subclasses_override():
            return NotImplemented  # the subclass goes first, and what it calls comes here
        if traits is None or traits.is_view or self.tape is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        if (
            traits.needs_care
            or self.inside is not None
            or (kwargs and (kwargs.get("inplace") or "out" in kwargs))
            or (traits.may_draw and _has_generator(args, kwargs))
        ):
            return self._run_with_care(function, traits, args, kwargs or {})
        self.before_call(traits, args)
        if self.shards is not None and self.shards.operands(args, kwargs):
            return self._run_on_shards(self.shards, function, traits, args, kwargs or {})
        if self.may_defer and traits.is_product and self._may_be_wide(traits, args):
            deferred = self.listener.defer(function, traits.name, args, kwargs or {})
            if deferred is not None:
                return deferred
        draws = self.device.generators(args, kwargs or {}) if traits.may_draw and self.may_draw else None
        try:
            result = function(*args, **kwargs) if kwargs else function(*args)
        except torch.OutOfMemoryError:
            if self.observer is not None or (traits.may_draw and not _is_plain_attention(traits, args, kwargs)):
                raise  # a recorded step has tried each op again already
            result = _OUT_OF_MEMORY
        if result is _OUT_OF_MEMORY:
            result = retried(partial(self._run_afresh, function, args, kwargs or {}), self.listener.recover)
        if args and (result is args[0] or (traits.may_alias and type(result) is Tensor and _is_view(result, args[0]))):
            return result
        if self._is_taping_now() and (self.may_draw or not traits.may_draw):
            inputs: list[int] = []
            try:
                operands = self._operands(args, inputs)
                named = dict(zip(kwargs, self._operands(kwargs.values(), inputs), strict=True)) if kwargs else None
            except Untapeable:
                pass
            else:
                self._note(function, traits, operands, named, inputs, result, draws, (), ())
                return result
        self.count(result)
        return result

    def _run_afresh(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.packs = []  # of the try that failed
        return function(*args, **kwargs)

    def _run_on_shards(self, shards: Shards, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """DTensors draw from a generator of their own, so a call that may draw is left off the tape too."""
        collectives, self.is_self_contained = shards.count_collectives(), False
        result = function(*args, **kwargs)
        draft, tape = None, self.tape
        if shards.count_collectives() == collectives and not traits.may_draw and shards.is_alone(args, kwargs):
            draft = self.draft(on_local_tensors(function), shards.taken_apart(args), shards.taken_apart(kwargs), False)
        self.finish(draft, traits, [local(each) for each in tensors_in([result])])
        for tensor in () if draft is None or tape is None else shards.operands((args, result), kwargs):
            cell = self.tracker.get(local(tensor).untyped_storage())
            if cell is not None and tape is not None and cell.tape is tape.reference:
                tape.tokens.setdefault(cell.value, []).append((compat.version_token(tensor), tensor._version))
        return result

    def _is_taping_now(self) -> bool:
        return self.is_taping and (is_grad_enabled() or (self.tapes_without_grad and not is_inference_mode_enabled()))

    def _may_be_wide(self, traits: Traits, args: tuple[Any, ...]) -> bool:
        """A quick no for the linear layers of a planned step that its record did not defer."""
        widths = self.deferred_widths
        return widths is None or traits.name != "linear" or len(args) < 2 or args[1].shape[0] in widths

    def before_call(self, traits: Traits, args: Any) -> None:
        if self.packs:
            self.bind_packs()
        if self.is_cut_due and not (traits.saves_nothing or traits.may_alias):
            self.listener.cut(args)
        if self.observer is not None:
            self.observer.before_call()

    def _run_with_care(self, function: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a call that writes, draws, hands out an address, or cannot run again."""
        outputs = tensors_in([kwargs.get("out")])
        is_in_place = bool(kwargs.get("inplace"))
        written = first_argument(args, kwargs) if is_in_place or traits.exposes else []
        written += outputs + (traits.written(args, kwargs) if traits.written else [])
        written = [part for tensor in written for part in compat.inner_tensors(tensor) if has_storage(part)]
        if self.inside:
            self.inside(traits, written)
            return function(*args, **kwargs)
        if traits.exposes:
            self._expose(written, traits.name)
            return function(*args, **kwargs)
        self.before_call(traits, args)
        if traits.name.endswith("record_stream"):
            self.pin_tape()
        may_rerun = (traits.may_rerun or self.listener.may_rerun_by_name(traits.name)) and not outputs
        if written and args and written[0] is args[0]:
            # Updating a buffer makes nothing that backward could want.
            may_rerun &= not self.tracker.find(args[0].untyped_storage()).group & FIXED
        if traits.may_draw:
            may_rerun &= not draws_in_cudnn(traits.name, args)
        draft = self.draft(function, args, kwargs, traits.may_draw, written) if may_rerun else None
        self.end_contents(written, draft)
        result = function(*args, **kwargs)
        for tensor in written:
            self.tracker.resized(tensor.untyped_storage())  # `out=` may have grown it
        self.finish(draft, traits, result)
        if traits.name == "copy_" and len(args) > 1 and self.is_taping:
            self.refills.note(args[0], args[1])
        return result

    def draft(
        self, function: Any, args: Any, kwargs: dict[str, Any], may_draw: bool, written: Iterable[Tensor] = ()
    ) -> Draft | None:
        if not self._is_taping_now() or (may_draw and not self.may_draw):
            return None
        for tensor in written:
            self.tracker.find(tensor.untyped_storage()).is_blank = False
        inputs: list[int] = []
        try:
            operands = self._operands(args, inputs)
            named = dict(zip(kwargs, self._operands(kwargs.values(), inputs), strict=True)) if kwargs else None
        except Untapeable:
            return None
        return Draft(function, operands, named, inputs, self.device.generators(args, kwargs) if may_draw else None)

    def end_contents(self, tensors: Iterable[Tensor], draft: Draft | None) -> None:
        """They are about to be written."""
        for tensor in tensors:
            cell = self.tracker.find(tensor.untyped_storage())
            if draft is not None and self.tape is not None and cell.tape is self.tape.reference:
                draft.written.append((cell, cell.value, tensor))
            if draft is None or self.tape is None or cell.group & FIXED or self.tape.is_root(cell.value):
                self.is_self_contained = False
            self._before_write(cell)

    def _before_write(self, cell: Cell) -> None:
        """That may make a deferred tensor, and what this saves is no part of the present call."""
        packs, self.packs = self.packs, []
        self.listener.before_write(cell)
        self.bind_packs()
        self.packs = packs

    def finish(self, draft: Draft | None, traits: Traits, result: Any, saved: Sequence[Tensor] = ()) -> None:
        """`saved` is what the call is about to save, if autograd has yet to pack that."""
        tape = self.tape
        if draft is None or tape is None or any(before not in draft.inputs for _, before, _ in draft.written):
            self.count(result)
            return
        written = []
        for cell, before, tensor in draft.written:
            # A buffer, such as a running mean, goes on living in its own storage.
            written.append((before, None if cell.group & FIXED else self._new_value(tape, cell, tensor)))
        function, args, kwargs = draft.function, draft.args, draft.kwargs
        self._note(function, traits, args, kwargs, draft.inputs, result, draft.draws, tuple(written), saved)

    def _expose(self, tensors: list[Tensor], name: str) -> None:
        for cell in self.tracker.find_all(tensors):
            # Libraries ask for a weight's address all the time, only to compare it or to read there.
            if not cell.is_weight or name in ("numpy", "__array__"):
                self._before_write(cell)
                cell.is_exposed, self.is_self_contained = not cell.is_weight, False

    def pin_tape(self) -> None:
        """Nothing of it will be dropped. A value made again on one stream could be read too soon on another."""
        if self.tape is not None:
            self.tape.release()
            self.is_taping = self.is_self_contained = False

    # Arguments

    def _operands(self, items: Any, inputs: list[int]) -> list[Any]:
        """With an Operand for each tensor, whose value is added to `inputs`."""
        tape: Any = self.tape
        found: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is Tensor or kind is Parameter or (kind not in _IMMUTABLE and isinstance(item, Tensor)):
                try:
                    storage, version, dtype = item.untyped_storage(), item._version, item.dtype
                except RuntimeError:  # it is sparse, an inference tensor, or the like
                    raise Untapeable from None
                cell = self.tracker.get(storage)
                if (
                    cell is None
                    or cell.tape is not tape.reference
                    or cell.version != version
                    or cell.dtype is not dtype
                ):
                    value = self._read(tape, item, storage)
                else:
                    value = cell.value
                is_repeated = value in inputs
                inputs.append(value)
                if is_repeated and (twin := _operand_for(item, items, found)) is not None:
                    found.append(twin)
                    continue
                operand = Operand(value, dtype, item.requires_grad)
                if kind is not Parameter or tape.held.get(value) is not item:
                    operand.shape, operand.strides, operand.offset = item.shape, item.stride(), item.storage_offset()
                item = operand
            elif kind in _IMMUTABLE:
                pass
            elif kind is list:
                item = self._operands(item, inputs)
            elif kind is torch.Generator:
                item, self.is_self_contained = GeneratorState(item.clone_state()), False
            elif isinstance(item, tuple):
                item = tuple(self._operands(item, inputs))
            elif not _is_immutable(item):
                raise Untapeable
            found.append(item)
        return found

    def _read(self, tape: Tape, tensor: Tensor, storage: torch.UntypedStorage) -> int:
        """The value of a tensor that this tape has not met, or that has to be looked at more closely."""
        if (type(tensor) is not Parameter and not is_plain(tensor)) or is_partitioned(tensor):
            raise Untapeable
        cell = self.tracker.find(storage)
        if self._refilled and (refill := self.refills.of(cell, tensor)) is not None:
            return self._read_refilled(tape, cell, refill)
        if cell.is_weight and cell.version != tensor._version and tensor.requires_grad and cell.uses():
            self.listener.note_stale_cast(cell)  # it has been written between two calls of one step
        if cell.has_stale_cast and _is_any_autocast_enabled():
            raise Untapeable
        if cell.tape is tape.reference and cell.version == tensor._version and not cell.is_blank:
            if not cell.is_exposed:
                cell.dtype = _simple(tensor.dtype)
                return cell.value
        elif not cell.is_weight and isinstance(tensor if tensor._base is None else tensor._base, Parameter):
            cell.is_weight = storage.resizable() or not cell.is_exposed  # or else it is an activation that NumPy shares
            if cell.is_weight:
                self.tracker.regroup(cell, FIXED)
        if not cell.is_weight and (cell.is_exposed or not storage.resizable()):
            # NumPy or the like shares its memory, and may write there without any sign.
            if storage.nbytes() > self.small_bytes:
                raise Untapeable
            tensor = copy_of(tensor)
            cell = self.tracker.find(tensor.untyped_storage())
        tape.sizes.append(cell.nbytes)
        self._hold_root(tape, cell, tensor, len(tape.sizes) - 1)
        return len(tape.sizes) - 1

    def _read_refilled(self, tape: Tape, cell: Cell, refill: Refill) -> int:
        """The call that makes these contents goes on the tape just before the first that reads them."""
        if refill.uses and refill.uses[-1][0] is tape.reference:
            return refill.uses[-1][1] + 1
        source, buffer = len(tape.sizes), refill.buffer
        tape.sizes += [0, cell.nbytes]
        self._hold_root(tape, refill.source_cell, refill.source, source)
        tape.free += [source] * (source not in tape.free)
        if refill.suspect is not None:
            tape.suspects[source] = refill.suspect
        refill.uses.append((tape.reference, source))
        args = Operand(source, refill.source.dtype, False), buffer.shape, buffer.dtype, buffer.device
        tape.calls.append((refilled, args, None, False, True, self.full_ambient(), None))
        tape.flows.append((refilled, None, (source,), ((source + 1, 0),), ()))
        cell.version, self.is_self_contained = refill.version, False
        if self.observer is not None:
            self.observer.after_unmeasured_call()
        return source + 1

    def _hold_root(self, tape: Tape, cell: Cell, tensor: Tensor, value: int) -> None:
        version = tensor._version
        tape.held[value], tape.versions[value] = tensor if type(tensor) is Parameter else tensor.detach(), version
        is_shared, before = False, None if cell.tape is None else cell.tape()
        is_written = before is not None and bool(before.tokens) and before.has_written_token(cell.value)
        if cell.version != version or cell.is_blank or is_written:
            cell.origin = None
        elif before is not None and before.segment is not None and cell.value in before.segment.structure.makers:
            cell.origin = cell.tape, cell.value
            for handle in before.handles(cell.value):
                handle.is_result = True
        elif before is not None:
            is_shared = cell.value in before.held
        if before is not None:
            cell.earlier = (*[use for use in cell.earlier if use[0]() is not None], (cell.tape, cell.value))
        cell.tape, cell.value, cell.version, cell.dtype = tape.reference, value, version, _simple(tensor.dtype)
        cell.is_blank = False
        if is_shared or cell.group & FIXED:
            tape.free.append(value)
        else:
            tape.root_bytes = max(tape.root_bytes, cell.nbytes)
        if cell.is_weight:
            tape.weight_bytes += cell.nbytes
            if tensor.requires_grad:
                tape.trained.append(tensor if type(tensor) is Parameter else _weight_behind(tensor))
        elif cell.origin is not None:
            tape.origins[value] = cell.origin
        elif before is None or cell.group & FIXED:
            tape.outsiders.append(value)

    # Results

    def _note(
        self,
        function: Any,
        traits: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None,
        inputs: list[int],
        result: Any,
        draws: Any,
        written: tuple[Any, ...],
        saved: Sequence[Tensor],
    ) -> None:
        tape: Any = self.tape
        made: tuple[tuple[int, int], ...] = ()
        for place, tensor in enumerate((result,) if type(result) is Tensor else tensors_in([result])):
            value = self._made(tape, tensor, traits.is_fill)
            if value is not None:
                made += ((value, place),)
        for place in range(len(saved) or len(self.packs)):
            if not saved:
                handle = self.packs[place]
            tensor = saved[place] if saved else handle.tensor
            value = None if type(tensor) is Parameter else self._made(tape, tensor, False)
            if value is not None:
                made += ((value, ~place),)
        if made or written:
            if not inputs and traits.is_factory and type(result) is Tensor:
                kwargs = {**(kwargs or {}), "device": result.device}  # the default one may have changed by backward
            ambient = self._present_ambient(traits)
            if draws is not None:
                tape.draws[len(tape.calls)] = len(tape.packs), len(tape.packs) + len(self.packs)
            tape.calls.append((function, args, kwargs, is_grad_enabled(), traits.ignores_grad_mode, ambient, draws))
            tape.flows.append((function, self.mark, tuple(inputs), made, written))
            if self.observer is not None:
                self.observer.after_call(tape)
        if self.packs:
            self.bind_packs()
        if tape.stream is not None and self.device.stream() != tape.stream:
            self.pin_tape()
        if (
            tape.made_bytes > self.alarm_bytes
            or tape.largest_bytes > self.alarm_size
            or len(tape.calls) >= self.alarm_calls
        ):
            self.listener.alarm()

    def full_ambient(self) -> Ambient:
        return self._present_ambient(_ANY_CALL)

    def _present_ambient(self, traits: Traits) -> Ambient:
        """Reading every global setting is slow, so that is done only when one that this call depends on has changed."""
        autocast = _is_any_autocast_enabled() and self.device.autocast()
        general = autocast, get_default_dtype(), _dispatch_mode_count(), _uses_onednn()
        if general != self._general:
            self._general, self._ambient = general, None
        for probe in traits.probes:
            if self._switches.get(probe) != probe():
                self._ambient = None
        if self._ambient is None:
            self._switches = {probe: probe() for probe in compat.ALL_KERNEL_PROBES}
            key = (*general, *self._switches.values())
            if key not in self._ambients:
                self._ambients[key] = Ambient.now()
            self._ambient = self._ambients[key]
        return self._ambient

    def _made(self, tape: Tape, tensor: Tensor, is_blank: bool) -> int | None:
        """A new value, unless the call has only passed on a storage that it was given."""
        try:
            storage, _ = tensor.untyped_storage(), tensor._version
        except RuntimeError:  # it is sparse, or an inference tensor
            self.tracker.find_all([tensor])
            self.is_self_contained = False
            return None
        cell = self.tracker.get(storage)
        if cell is not None and cell.ledger is self.tracker.seen:
            return None
        if cell is not None:
            self.tracker.regroup(cell, 0)
        elif type(tensor) is Tensor or has_storage(tensor):
            cell = self.tracker.add(storage, 0)
        else:
            self.tracker.find_all([tensor])
            return None
        tape.made_bytes += cell.nbytes
        tape.largest_bytes = max(tape.largest_bytes, cell.nbytes)
        value = self._new_value(tape, cell, tensor)
        if is_blank:
            cell.is_blank, cell.dtype = True, None
        return value

    def _new_value(self, tape: Tape, cell: Cell, tensor: Tensor) -> int:
        cell.value = value = len(tape.sizes)
        tape.sizes.append(cell.nbytes)
        cell.tape, cell.version, cell.dtype = tape.reference, tensor._version, _simple(tensor.dtype)
        if value in self.spares:
            tape.hold(value, tensor.detach())
        return value

    def count(self, result: Any) -> None:
        """The results of a call that is not on the tape."""
        tape, before_bytes, self.is_self_contained = self.tape, self.tracker.seen.scaled_bytes, False
        self.tracker.find_all(tensors_in([result]))
        self.bind_packs()
        size = self.tracker.seen.scaled_bytes - before_bytes
        if tape is not None and size > 0:
            tape.made_bytes, tape.largest_bytes = tape.made_bytes + size, max(tape.largest_bytes, size)
            if tape.made_bytes > self.alarm_bytes or size > self.alarm_size:
                self.listener.alarm()

    # Saved tensors

    def pack(self, tensor: Tensor) -> Handle:
        rewrap = None
        if self.other_hooks is not None:
            tensor, rewrap = through_hooks(self.other_hooks, tensor)
        elif self.shards is not None and type(tensor) is self.shards.kind and type(local(tensor)) is Tensor:
            tensor, rewrap = self.shards.unwrap(tensor)
        # Detached, or a saved result would keep its own graph alive. A weight is no result of any op.
        comes_and_goes = self.has_partitioned_weights and is_partitioned(tensor)
        is_weight = type(tensor) is Parameter or type(tensor._base) is Parameter or comes_and_goes
        handle = Handle(tensor if is_weight else tensor.detach(), tensor._version, id(tensor))
        handle.rewrap = rewrap
        if tensor is MOVED:  # to hold this tape's sources would undo what the hook has saved
            self.pin_tape()
            return handle
        if comes_and_goes and tensor._base is not None and rewrap is None:
            handle.follow(tensor._base)
        if self.tape is not None:
            self.packs.append(handle)
        if self._draws and len(self.packs) in self._draws:
            self._note_generators(self._draws[len(self.packs)])
        return handle

    def bind_packs(self) -> None:
        """Once the call that saved them has been noted, each is a view of a value or else a new root."""
        tape, packs = self.tape, self.packs
        self.packs = []
        if tape is None:
            return
        for handle in packs:
            tensor: Any = handle.tensor
            try:
                storage, size = tensor.untyped_storage(), tensor.nbytes
            except RuntimeError:
                self.is_self_contained = False
                continue
            cell = self.tracker.get(storage)
            self.packed_bytes += size
            tape.packs.append((None, size, None))
            if (cell is not None and (cell.is_weight or cell in self._refilled)) or type(tensor) is Parameter:
                self.packed_weight_bytes += size
                continue
            handle.tape, reference = tape, _reference(handle)
            tape.every.append(reference)
            is_known = cell is not None and cell.tape is tape.reference and cell.version == handle.version
            if cell is not None and is_known and cell.dtype is tensor.dtype:
                value = cell.value
            elif not self.is_taping and type(tensor) is Tensor:
                self.tracker.find(storage)
                continue
            elif not (self.is_taping and is_plain(tensor)):
                for cell in self.tracker.find_all([tensor]):
                    tape.untaped_bytes += 0 if cell.is_weight else cell.nbytes
                continue
            else:
                cell = self.tracker.find(storage)
                if cell.is_exposed or not storage.resizable() or tensor._version != handle.version:
                    tape.untaped_bytes += cell.nbytes
                    continue
                value = self._read(tape, tensor, storage)
            cell.is_saved, tape.packs[-1] = True, (value, size, reference)
            if value in tape.saved:
                tape.saved[value].append(reference)
            elif self.is_taping and not cell.is_weight:
                tape.saved[value] = [reference]
                if value not in tape.held:
                    tape.held[value], tape.versions[value] = tensor, handle.version

    # Borrowed tapes

    def borrow(self, template: Any, tensors: Sequence[Tensor]) -> bool:
        """Make the open tape a copy of the template, with these tensors as its roots. False if they do not fit it."""
        tape: Any = self.tape
        cells = [self.tracker.find(tensors[place].untyped_storage()) for _, place in template.roots]
        for number in range(len(cells)):
            cell = cells[number]
            if cell.is_exposed or cell.has_stale_cast or cell.nbytes != template.sizes[template.roots[number][0]]:
                return False
        tape.template, tape.calls, tape.flows = template, list(template.calls), list(template.flows)
        tape.sizes, tape.made_bytes, tape.largest_bytes = (
            list(template.sizes),
            template.made_bytes,
            template.largest_bytes,
        )
        for number in range(len(cells)):
            value, place = template.roots[number]
            self._hold_root(tape, cells[number], tensors[place], value)
        self._draws = template.draws
        if 0 in template.draws:
            self._note_generators(template.draws[0])
        return True

    def _note_generators(self, call: int) -> None:
        tape: Any = self.tape
        tape.calls[call] = (*tape.calls[call][:-1], self.device.generators((), {}))

    def hold_spare(self, value: int, tensor: Any) -> None:
        tape: Any = self.tape
        if type(tensor) is Tensor and self.tracker.find(tensor.untyped_storage()).nbytes == tape.sizes[value]:
            tape.hold(value, tensor.detach())

    def bind_borrowed(self, template: Any, results: Sequence[Tensor]) -> None:
        """The block has returned. Unless it has saved just what the template says, nothing of it is ever dropped."""
        tape: Any = self.tape
        packs, expected, self._draws = self.packs, template.packs, {}
        is_alike = len(packs) == len(expected)
        for number in range(len(packs) if is_alike else 0):
            handle, (value, size, layout) = packs[number], expected[number]
            tensor: Any = handle.tensor
            if tensor.nbytes != size:
                is_alike = False
                break
            if value is None:
                continue
            handle.tape, handle.layout, reference = tape, layout, _reference(handle)
            tape.every.append(reference)
            if value in tape.saved:
                tape.saved[value].append(reference)
                continue
            tape.saved[value], cell = [reference], self.tracker.find(tensor.untyped_storage())
            cell.is_saved = True
            if value not in tape.held:
                tape.held[value], tape.versions[value] = tensor, handle.version
                cell.tape, cell.value, cell.version = tape.reference, value, handle.version
                is_alike = is_alike and cell.nbytes == tape.sizes[value]
        if not is_alike:
            for handle in packs:
                handle.layout = ()
            self.pin_tape()
            self.bind_packs()
            self.tracker.find_all(results)
            return
        self.packs = []
        for value, place in template.results:
            cell = self.tracker.find(results[place].untyped_storage())
            cell.tape, cell.value, cell.version = tape.reference, value, results[place]._version


def _operand_for(tensor: Tensor, items: Any, found: list[Any]) -> Operand | None:
    """If the same object was passed before. Attention takes another path when `query is key`."""
    for item, operand in zip(items, found, strict=False):
        if item is tensor:
            operand.is_repeated = True
            return operand  # type: ignore[no-any-return]
    return None


def _weight_behind(tensor: Tensor) -> Tensor:
    base = tensor if tensor._base is None else tensor._base
    return getattr(base, "weight", base)


def _is_plain_attention(traits: Traits, args: Any, kwargs: Any) -> bool:
    return traits.name == "scaled_dot_product_attention" and not (any(args[4:5]) or (kwargs or {}).get("dropout_p"))


def _has_generator(args: Any, kwargs: Any) -> bool:
    """Its state has to be read before the call."""
    return torch.Generator in map(type, args) or (bool(kwargs) and kwargs.get("generator") is not None)


def _is_view(result: Tensor, source: Any) -> bool:
    base = result._base
    return base is not None and (base is source or base is getattr(source, "_base", None))


def _simple(dtype: torch.dtype) -> torch.dtype | None:
    """A complex tensor may be a conjugate view, and a quantized one has more to it than its storage."""
    return dtype if dtype in _SIMPLE_DTYPES else None


_SIMPLE_DTYPES = frozenset(
    item
    for item in vars(torch).values()
    if isinstance(item, torch.dtype) and not item.is_complex and not str(item).startswith("torch.q")
)


class _Overrides(dict[tuple[type, ...], bool]):
    def __missing__(self, types: tuple[type, ...]) -> bool:
        self[types] = any(map(compat.overrides_functions, types))
        return self[types]


_OVERRIDES = _Overrides()


def _is_immutable(item: Any) -> bool:
    if type(item) is slice:
        return {type(item.start), type(item.stop), type(item.step)} <= _IMMUTABLE
    return isinstance(item, np.number | np.bool_ | Enum | int | float | str | Kept | Placement)


@dataclass(frozen=True)
class Kept:
    """An argument that a known library's Function is trusted not to change."""

    item: Any
