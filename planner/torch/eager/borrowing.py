"""Runs a stock block on a borrowed tape, or keeps its own tape for its twins. `stock_blocks` says when that is safe."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import compat
from .costs import Costs
from .host_time import HOST_US, TAPED
from .op_info import has_storage, tensors_in
from .record import PassNote
from .stock_blocks import Snapshot, Tap, Template, Twins, layout_of_call, template_of
from .taper import Taper

_MOST_RENEWALS = 4  # settings that keep changing are not worth following
_SLOWEST_WORTH_BORROWING = 10  # on a CPU: the kernels' time over a tape's


@dataclass
class BlockRun:
    """One call of a block that is stock, or that a recorded step may find to be."""

    snapshot: Snapshot
    tensors: Sequence[torch.Tensor]  # its inputs, and then its weights and buffers
    layout: Any
    template: Template | None = None  # if it borrows one
    catchers: list[_Catcher] = field(default_factory=list)
    taps: dict[int, Tap] = field(default_factory=dict)  # that a recorded step has found
    calls: Counter[int] = field(default_factory=Counter)  # likewise, by module

    def note_tap(self, taper: Taper, module: nn.Module, item: Any, is_result: bool) -> None:
        """A recorded step tells this of every module inside the block, as it is entered and as it returns."""
        if (number := next((at for at, each in enumerate(self.snapshot.modules) if each() is module), None)) is None:
            return
        self.calls[number] += not is_result
        if type(item) is torch.Tensor and has_storage(item) and taper.tape is not None:
            cell = taper.tracker.get(item.untyped_storage())
            if cell is not None and cell.tape is taper.tape.reference:
                self.taps.setdefault(cell.value, Tap(number, self.calls[number] - 1, is_result))

    def set_catchers(self) -> None:
        for catcher in self.catchers:
            vars(catcher.module)[compat.CALL_SLOT] = catcher

    def clear_catchers(self) -> None:
        for catcher in self.catchers:
            vars(catcher.module).pop(compat.CALL_SLOT, None)


class _Catcher:
    """Stands in for a module's call, and holds the values there that a plan may keep though autograd does not."""

    def __init__(self, taper: Taper, module: Any) -> None:
        self.taper, self.module = taper, module
        self.wanted: dict[tuple[int, bool], int] = {}
        self._call = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, self._call = self._call, self._call + 1
        if (call, False) in self.wanted and args:
            self.taper.hold_spare(self.wanted[call, False], args[0])
        result = compat.plain_call(self.module)(*args, **kwargs)
        if (call, True) in self.wanted:
            self.taper.hold_spare(self.wanted[call, True], result)
        return result


def begin_block(taper: Taper, note: PassNote, block: nn.Module, args: Any, kwargs: Any) -> BlockRun | None:
    """With its tape open and still empty."""
    if not (taper.is_taping and taper.tapes_without_grad and taper.may_draw):
        return None
    is_recorded = taper.observer is not None
    snapshot = Snapshot(block) if is_recorded else note.snapshot
    if snapshot is None or not snapshot.is_stock:
        return None
    if not is_recorded and not snapshot.is_current:
        note.renewals += 1
        if note.renewals > _MOST_RENEWALS or not snapshot.differs_only_in_values:
            return None
        snapshot = Snapshot(block)
    hooks = compat.saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__self__", None) is not taper:
        return None
    if (layout := layout_of_call(args, kwargs, snapshot.tensors, taper.full_ambient())) is None:
        return None
    run = BlockRun(snapshot, [*tensors_in((*args, *kwargs.values())), *snapshot.tensors], layout)
    if (twins := note.twins) is None or note.segment is None or snapshot is not note.snapshot:
        return run
    if (template := twins.templates.get(layout)) is None:
        return run
    # The record's lowest peak may rest on values that only a live tape could catch.
    if note.segment.structure.spares_at_floor <= twins.taps.keys() and taper.borrow(template, run.tensors):
        run.template, catchers = template, dict[int, _Catcher]()
        for value in taper.spares:
            if (tap := twins.taps.get(value)) is not None:
                if tap.module not in catchers:
                    catchers[tap.module] = _Catcher(taper, snapshot.modules[tap.module]())
                catchers[tap.module].wanted[tap.call, tap.is_result] = value
        run.catchers = list(catchers.values())
    return run


def end_block(taper: Taper, note: PassNote, run: BlockRun, result: Any) -> Template | None:
    """Gives the template of a block that has had a live tape and has yet to find its twins, if it can be borrowed."""
    if run.template is not None:
        taper.bind_borrowed(run.template, tensors_in([result]))
        return None
    taper.bind_packs()
    if (
        taper.tape is None
        or not taper.is_self_contained
        or not all(map(has_storage, (*run.tensors, *tensors_in([result]))))
    ):
        return None
    template = template_of(taper.tape, run.tensors, result)
    if template is None or note.twins is None:
        return template
    if run.snapshot is note.snapshot:
        note.twins.keep(run.layout, template)
        return None
    run.taps = note.twins.taps  # with new settings, it is still stock if it has made the same calls
    return template if template.flows == note.twins.flows else None


def find_twins(note: PassNote, run: BlockRun, template: Template, known: list[Twins], costs: Costs) -> None:
    """For a block that has turned out to be stock. `known` are the twins of that step so far."""
    # A live tape can keep values that autograd does not save, so it is better wherever it costs nothing.
    tape_us = TAPED.forward * HOST_US * len(note.ops) * (1 if costs.is_card else _SLOWEST_WORTH_BORROWING)
    if not run.snapshot.is_current or costs.kernel_us(note.ops) > tape_us:
        return
    run.snapshot.forget_inner_wrappers()
    layer = int(numbers[-1]) if (numbers := re.findall(r"\d+", note.key.path)) else None
    spelling = run.layout, template.spelled(), run.taps, run.snapshot.settings(layer)
    if (twins := next((each for each in known if each.spelling == spelling), None)) is None:
        known.append(twins := Twins(spelling, template.flows, run.taps))
        twins.keep(run.layout, template)
    note.snapshot, note.twins = run.snapshot, twins
