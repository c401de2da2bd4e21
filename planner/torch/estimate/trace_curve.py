"""A recording as a curve for the page. Its peak is the one in the estimate, since both are read from one trace."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise

from ...analysis.curves import UPDATE, UPDATE_TEMPORARIES, Curve, Held, Moment
from ...analysis.estimate import Run
from ...analysis.holdings import OPTIMIZER as OPTIMIZER_STATE
from ...cost.trace import ACTIVATIONS, LIBRARIES, OPTIMIZER, Trace
from .origins import Origin, Origins
from .step import TracedStep

_ROUNDING = "the allocator's rounding"
_UNPLACED = {ACTIVATIONS: "the other repeated layers", LIBRARIES: "cuBLAS workspace"}


def curve_of(title: str, run: Run, recording: TracedStep, origins: Origins) -> Curve:
    """Of the step that has the peak, which is the last unless an earlier one goes higher."""
    trace, live = recording.trace, dict[int, None]()
    starts = [0, *origins.step_starts, len(trace.events)]
    steps = [trace.events[start:stop] for start, stop in pairwise(starts)]
    # What the last step never frees, such as an optimizer's state, is there from the start of the next.
    present = set(steps[-1])
    steps.append([event for event in steps[-1] if ~event in present])
    peaks, before = [], []
    for events in steps:
        before.append(list(live))
        changes = (trace.sizes[event] if event >= 0 else -trace.sizes[~event] for event in events)
        peaks.append(max(accumulate(changes, initial=sum(trace.sizes[number] for number in live))))
        for event in events:
            live.setdefault(event) if event >= 0 else live.pop(~event, None)
    chosen = max(range(1, len(steps)), key=lambda number: (peaks[number], number))
    is_steady = chosen >= len(steps) - 2
    curve = _Drawing(trace, origins, before[chosen], steps[chosen]).curve(
        title if is_steady else f"{title}, in a first step", run.allocated_bytes - peaks[chosen]
    )
    return _timed(curve, recording.time_us, run.time_us) if is_steady else curve


def _timed(curve: Curve, recorded_us: float, time_us: float) -> Curve:
    """No op is seen for the optimizer's update, so it has the time that is left. A short stack's times are scaled."""
    *moments, last = curve.moments
    moments.append(last._replace(time_us=max(0.0, recorded_us - sum(moment.time_us for moment in moments))))
    scale = time_us / recorded_us if recorded_us else 1.0
    return replace(curve, moments=[moment._replace(time_us=moment.time_us * scale) for moment in moments])


class _Drawing:
    """A moment is a run of allocations by one op, with nothing freed between them."""

    def __init__(self, trace: Trace, origins: Origins, before: list[int], events: list[int]) -> None:
        self.trace, self.origins = trace, origins
        self.moments: list[Moment] = []
        self.levels: list[int] = []
        self.backward_at: int | None = None
        self.update_at: int | None = None
        self.first, self.last = dict.fromkeys(before, -1), dict[int, int]()
        self._clock_us = 0.0
        self.level = sum(trace.sizes[number] for number in before)
        maker: object = None
        for event in events:
            if event < 0:
                maker, self.last[~event] = None, len(self.moments) - 1
                self.level -= trace.sizes[~event]
                continue
            origin, role = origins.by_allocation.get(event), trace.roles.get(event, ACTIVATIONS)
            if (origin or role) != maker:
                maker = origin or role
                self._begin_moment(origin, role)
            self.first[event] = len(self.moments) - 1
            self.level = self.levels[-1] = self.level + trace.sizes[event]

    def _begin_moment(self, origin: Origin | None, role: str) -> None:
        if origin is not None:
            if origin.is_backward and self.backward_at is None:
                self.backward_at = len(self.moments)
            time_us, self._clock_us = max(0.0, origin.clock_us - self._clock_us), origin.clock_us
            moment = Moment(origin.op, origin.place.module, time_us, origin.place.source, origin.is_rerun)
        elif role == OPTIMIZER:
            self.update_at = len(self.moments) if self.update_at is None else self.update_at
            moment = Moment(UPDATE, "", 0.0)
        else:
            moment = Moment(_UNPLACED[ACTIVATIONS], "", 0.0)
        self.moments.append(moment)
        self.levels.append(self.level)

    def curve(self, title: str, rounding_bytes: int) -> Curve:
        end, sizes = len(self.moments), Counter[Held]()
        for number, first in self.first.items():
            last = self.last.get(number, end)
            sizes[Held(*self._names(number, is_kept=last == end), 0, first, last, self._source(number))] += (
                self.trace.sizes[number]
            )
        held = [each._replace(size=size) for each, size in sizes.items() if size]
        levels = [level + rounding_bytes for level in (*self.levels, self.level)]
        backward_at = end if self.backward_at is None else self.backward_at
        return Curve(title, self.moments, backward_at, levels, held, _ROUNDING, self.update_at)

    def _source(self, number: int) -> str:
        origin = self.origins.by_allocation.get(number)
        return origin.place.source if origin and self.trace.roles.get(number) != LIBRARIES else ""

    def _names(self, number: int, is_kept: bool) -> tuple[str, str]:
        """Its own, and its holder's."""
        origin, role = self.origins.by_allocation.get(number), self.trace.roles.get(number, ACTIVATIONS)
        if role == OPTIMIZER:
            name = OPTIMIZER_STATE if is_kept else UPDATE_TEMPORARIES
        elif origin is None or role == LIBRARIES:
            name = "inputs" if role == ACTIVATIONS and self.first[number] < 0 else _UNPLACED.get(role, role)
        else:
            where = f" in {origin.place.module}" * bool(origin.place.module)
            if role != ACTIVATIONS:
                return f"{role}{where}", role
            return f"{origin.op}{where}", self.origins.holder(origin.place)
        return name, name
