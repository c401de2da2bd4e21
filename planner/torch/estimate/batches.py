"""The largest batch of each column, scaled from one quick recording at another batch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, partial
from math import gcd

from ...analysis.estimate import Run
from ...cost.trace import Trace
from .columns import Columns
from .planned import MOST_CHUNKS, record_careful
from .short_stack import quick_trace
from .step import TracedStep, WeightlessStep

Recording = Callable[[WeightlessStep], TracedStep]

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
LARGEST_BATCH = 2**30
_MOST_TOKENS = 2**18  # the model may read its positions, which are then worked out in earnest


class Batches:
    def __init__(self, columns: Columns) -> None:
        self.columns, self.sizes = columns, columns.step.example.sizes

    @cached_property
    def _prime(self) -> int:
        sizes = set(self.columns.eager.recording.trace.sizes) - {0}
        return next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[-1])

    def largest(self, name: str, run: Run) -> int:
        """For the column of that name, which has no plan."""
        recordings: dict[str, Recording] = {
            "eager": WeightlessStep.record,
            "checkpointing": partial(WeightlessStep.record, checkpointed=True),
            "fused_loss": self.columns.record_fused,
        }
        batch = self.sizes["batch"]
        low, high = (batch, LARGEST_BATCH) if run.fits else (0, batch - 1)
        return self._largest(low, high, self._prime, recordings[name])

    def largest_planned(self, least: int) -> int:
        """What is split depends on the batch, so this is recorded near the answer, with rows that chunks divide."""
        seq = self.sizes.get("seq", 1)
        grain = self._prime * MOST_CHUNKS // gcd(MOST_CHUNKS, seq)
        near = min(least, _MOST_TOKENS // seq)
        return self._largest(least, LARGEST_BATCH, grain * (near // grain + 1), record_careful)

    def _largest(self, low: int, high: int, recorded: int, record: Recording) -> int:
        columns = self.columns
        if low == high or not columns.has_room_for_state:
            return low
        at = partial(quick_trace(columns.changed(batch=recorded).step, record).rescaled, self._prime, recorded)
        # The tensors' own peak is quick to work out, and the allocator seldom takes much from what it allows.
        high = _last(low, high, lambda batch: at(batch).peak_bytes() <= columns.budget_bytes)
        return high - _last(-1, high - low - 1, lambda less: not self._fits(at(high - less))) - 1

    def _fits(self, trace: Trace) -> bool:
        footprint = trace.footprint(self.columns.capacity_bytes)
        return footprint is not None and footprint.allocated_bytes <= self.columns.budget_bytes


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The last number up to `high` for which it holds, given that it does for `low`. Quickest if that is near `low`."""
    stride = 1
    while low + stride <= high and holds(low + stride):
        low, stride = low + stride, 2 * stride
    return low + bisect_left(range(low + 1, min(low + stride, high + 1)), True, key=lambda number: not holds(number))
