"""The four ways to run one set-up, each replayed through the allocator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...analysis.estimate import TITLES, Question, Run
from ...cost.trace import ACTIVATIONS, LIBRARIES, Trace
from ...importing.options import ImportOptions
from .fused_loss import FusedLoss, HeadFinder
from .models import Models
from .origins import Origins
from .planned import record_careful, record_planned
from .short_stack import quick_trace
from .step import TracedStep, WeightlessStep
from .watching import Overrun, WatchedRecorder

_MOST_TRIES = 3
# A step that is over by this share of the room for activations is not mended by a tighter budget. The runtime would go
# on to split ever finer, which takes minutes to record.
_HOPELESS = 0.1


@dataclass(frozen=True)
class Column:
    """All that the terminal, the JSON and the page say of one way to run the step comes from this one recording."""

    run: Run
    recording: TracedStep
    origins: Origins | None  # if there is to be a page
    given_bytes: int | None = None  # the budget that `apply` had, if that was less than the question's
    recomputed: Mapping[str, int] = field(default_factory=dict)
    splits: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # for the list of what was assumed

    @property
    def activation_bytes(self) -> int:
        """The most that they hold at any time, which need not be at the peak."""
        trace = self.recording.trace
        others = {number for number, role in trace.roles.items() if role != ACTIVATIONS}
        return replace(trace, sizes=[size * (at not in others) for at, size in enumerate(trace.sizes)]).peak_bytes()


class Columns:
    """Nothing is recorded until it is asked for."""

    def __init__(self, models: Models, options: ImportOptions, question: Question, recorder: WatchedRecorder) -> None:
        self.models, self.options, self.question, self.recorder = models, options, question, recorder
        self.step = WeightlessStep(models.setup(options), question, options.shard or 1, recorder)
        self._head = HeadFinder()

    def changed(self, **changes: Any) -> Columns:
        """With other options, under the same budget in bytes."""
        asked = {name: changes.pop(name) for name in changes.keys() & vars(self.question)}
        budget = self.budget_bytes if self.question.budget else None
        question = replace(self.question, budget=budget, html=None, **asked)
        return Columns(self.models, replace(self.options, **changes), question, self.recorder)

    @cached_property
    def _limits(self) -> tuple[int, int | None]:
        is_share = "%" in str(self.question.budget)
        return self.question.limits(self.step.cards, self._allocated(self._eager[0].trace) if is_share else 0)

    @property
    def budget_bytes(self) -> int:
        return self._limits[0]

    @property
    def capacity_bytes(self) -> int | None:
        """The most that the allocator may reserve."""
        return self._limits[1]

    @property
    def has_room_for_state(self) -> bool:
        return self.step.floor_bytes() <= self.budget_bytes

    # Without a plan

    @cached_property
    def _eager(self) -> tuple[TracedStep, Origins | None]:
        with self.recorder.watched(origins := self._new_origins(), self._head):
            return self.step.record_first(), origins

    @cached_property
    def eager(self) -> Column:
        return self._column(*self._eager)

    @cached_property
    def checkpointing(self) -> Column | None:
        if not self.step.layers:
            return None
        with self.recorder.watched(origins := self._new_origins()):
            return self._column(self.step.record(checkpointed=True), origins)

    @cached_property
    def fused_loss(self) -> Column | None:
        if not (self._eager and self._head.classes):
            return None
        origins = self._new_origins()
        return self._column(self.record_fused(self.step, origins), origins)

    def record_fused(self, step: WeightlessStep, origins: Origins | None = None) -> TracedStep:
        """The step may have other sizes than this one's."""
        assert self._head.classes
        with self.recorder.watched(origins, FusedLoss(self.recorder, self._head.classes)):
            return step.record(checkpointed=bool(step.layers))

    # With a plan

    @cached_property
    def tries(self) -> list[Column]:
        """Plans under ever tighter budgets, until one fits or none can."""
        if self.eager.run.fits:
            return [self.eager]
        found: list[Column] = []
        given_bytes = self.budget_bytes
        with suppress(Overrun):
            while self.has_room_for_state and len(found) < _MOST_TRIES:
                column, has_plan = self._planned(given_bytes)
                # That the runtime refuses a tighter budget is not why the one that was asked for is missed.
                found += [column] if has_plan or not found else []
                if (run := column.run).fits or not has_plan:
                    break
                # The tensors fit but their blocks do not, which a tighter budget may mend.
                given_bytes -= max(run.allocated_bytes - self.budget_bytes, run.parts["activations"] // 8)
        return found

    @property
    def has_fitting_try(self) -> bool:
        return any(column.run.fits for column in self.tries)

    def plan(self, peers: Callable[[], Mapping[str, Run]]) -> Column:
        """`peers` gives the other columns by name. It may have to wait for them, so it is asked as late as can be."""
        if self.has_fitting_try:
            return self.tries[-1]
        found = self.tries or [self._careful()]
        # Without splits, a plan cannot do what a fused loss does.
        rivals = {name: run for name, run in peers().items() if name != "fused_loss" or self.question.split}
        if peer := next((run for run in rivals.values() if run.fits), None):
            with suppress(Overrun):  # the last try holds no more than that, whose blocks do fit
                if (last := self._planned(peer.allocated_bytes)[0]).run.fits:
                    return last
        lowest = min(found, key=lambda column: column.run.allocated_bytes)
        return lowest if self.tries else self._lowest(lowest, rivals)

    def _lowest(self, careful: Column, rivals: Mapping[str, Run]) -> Column:
        """For when no try has run to its end."""
        name, leanest = list(rivals.items())[-1]
        if careful.run.fits:  # but the runtime does not find that plan at this budget, so show what it does
            return self._planned(self.budget_bytes, ends_early=False)[0]
        note = f'For the plan, memory is scaled from a run of a few layers, and the time is that of "{TITLES[name]}".'
        return replace(careful, run=replace(careful.run, time_us=leanest.time_us), notes=(note,))

    def _careful(self) -> Column:
        """A step that drops all that it can. It runs on a short stack, so its time is not the model's."""
        with self.recorder.watched(origins := self._new_origins()):
            trace = quick_trace(self.step, record_careful)
        return self._column(TracedStep(trace, max(self.recorder.card_us, self.recorder.host_us)), origins)

    def _planned(self, given_bytes: int, ends_early: bool = True) -> tuple[Column, bool]:
        """And whether the runtime found a plan."""
        # The runtime is told of exact sizes here, where a card's allocator would tell it of rounded ones.
        overhead_bytes = self.eager.run.allocated_bytes - self.eager.recording.trace.peak_bytes()
        ceiling_bytes = self.budget_bytes + _HOPELESS * max(0, self.budget_bytes - self.eager.run.parts["weights"])
        origins = self._new_origins()
        with self.recorder.watched(origins, ceiling_bytes=ceiling_bytes if ends_early else math.inf):
            recording, report = record_planned(self.step, given_bytes - overhead_bytes, ceiling_bytes)
        column = self._column(recording, origins)
        if report is None:
            return replace(column, run=replace(column.run, fits=False)), False
        given = given_bytes if given_bytes < self.budget_bytes else None
        column = replace(column, run=replace(column.run, host_bytes=report.host_bytes))
        return replace(column, given_bytes=given, recomputed=report.recomputed, splits=report.split), True

    # From a recording to its figures

    def _new_origins(self) -> Origins | None:
        return None if self.question.html is None else Origins(self.step.model, self.step.layers)

    def _column(self, recording: TracedStep, origins: Origins | None) -> Column:
        trace = recording.trace
        within_card = trace.peak_bytes() <= self.budget_bytes and trace.footprint(self.capacity_bytes)
        footprint = within_card or trace.footprint()
        assert footprint
        parts = trace.peak_by_role()
        del parts[LIBRARIES]
        parts["reserve"] = footprint.reserved_bytes - sum(parts.values())
        fits = bool(within_card) and footprint.allocated_bytes <= self.budget_bytes
        return Column(Run(fits, recording.time_us, *footprint, parts), recording, origins)

    def _allocated(self, trace: Trace) -> int:
        footprint = trace.footprint()
        assert footprint
        return footprint.allocated_bytes
