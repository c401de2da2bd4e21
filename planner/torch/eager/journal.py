"""What the report tells of the training steps so far."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from dataclasses import dataclass

from ...support.units import format_bytes
from .meter import Pass
from .modes import Mode
from .step import Step

_LOG = logging.getLogger("recompute")
_TIMES_KEPT = 100
_SETTLED = (Mode.PLANNED, Mode.EAGER)


@dataclass(frozen=True)
class Finished:
    """A training step."""

    mode: Mode
    passes: list[Pass]
    eager_peak_bytes: int
    shift_bytes: int  # that it held beyond its record's step, from start to end
    chunks: dict[str, int]


class Journal:
    def __init__(self) -> None:
        self.highest_peak_bytes = self.peak_bytes = 0  # of any step, and of the latest training step
        self.is_peak_measured = True
        self.largest: Finished | None = None
        self.steps_by_mode: Counter[Mode] = Counter()
        self.step_times_s: deque[float] = deque(maxlen=_TIMES_KEPT)
        self.planning_s = 0.0
        self._began_s = self._ended_s = 0.0

    @property
    def latest_step_s(self) -> float:
        return max(0.0, self._ended_s - self._began_s)

    def begin_step(self) -> None:
        now_s = time.perf_counter()
        if self._ended_s > self._began_s:
            self.step_times_s.append(now_s - self._began_s)
        self._began_s = now_s

    def note_peak(self, peak_bytes: int, is_measured: bool) -> None:
        """Of a training step, so far."""
        self.peak_bytes, self.is_peak_measured, self._ended_s = peak_bytes, is_measured, time.perf_counter()

    def add(self, step: Step, eager_peak_bytes: int, shift_bytes: int, budget_bytes: int) -> None:
        """The report tells of the largest step, and of a planned one rather than one that dropped all that it could."""
        mode, passes, before = step.meter.mode, step.meter.passes, self.largest
        self.steps_by_mode[mode] += 1
        if step.counting is not None and mode is Mode.EAGER:
            passes = [Pass(note.key, note, 1.0, note.segment) for note in step.counting.record.notes]
        is_settled = mode in _SETTLED
        if before is not None:
            least = 0.98 if is_settled == (before.mode in _SETTLED) else 0.6 if is_settled else 1.25
            if eager_peak_bytes < least * before.eager_peak_bytes:
                return
        self.largest = Finished(mode, passes, eager_peak_bytes, shift_bytes, step.splitter.log.counts)
        if is_settled and (before is None or before.mode is not mode):
            _LOG.info("budget %s: %s", format_bytes(budget_bytes), _summary(self.largest))


def _summary(finished: Finished) -> str:
    calls = sum(len(program.reruns) for each in finished.passes for _, program in each.reruns)
    if not (calls or finished.chunks):
        return "the step fits as it is, so nothing is recomputed"
    chunks = f", and {len(finished.chunks):,} layers run in chunks" if finished.chunks else ""
    return f"{calls:,} calls are recomputed{chunks}"
