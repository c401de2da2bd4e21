"""The three ways to run one set-up, each replayed through the allocator, and the largest batch of each."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import gcd

from ...analysis.estimate import Question, Run
from ...cost.trace import LIBRARIES, Trace
from ...importing.options import ImportOptions
from .models import Models
from .planned import MOST_CHUNKS, record_careful, record_planned
from .recorder import Recorder
from .short_stack import quick_trace
from .step import TracedStep, WeightlessStep

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
LARGEST_BATCH = 2**30
_MOST_TOKENS = 2**18  # the model may read its positions, which are then worked out in earnest
_MOST_TRIES = 3


class Columns:
    """Nothing is recorded until it is asked for."""

    def __init__(self, models: Models, options: ImportOptions, question: Question, recorder: Recorder) -> None:
        self.models, self.options, self.question, self.recorder = models, options, question, recorder
        self.step = WeightlessStep(models.setup(options), question, options.shard or 1, recorder)
        self.batch = self.step.example.sizes.get("batch")
        self.headroom_bytes = 0  # by which `apply` must be given less than the budget, once `plan` is known

    def changed(self, **changes: object) -> Columns:
        """With other options, under the same budget in bytes."""
        question = replace(self.question, budget=self.budget_bytes) if self.question.budget else self.question
        options = replace(self.options, **changes)  # type: ignore[arg-type]
        return Columns(self.models, options, question, self.recorder)

    @cached_property
    def _limits(self) -> tuple[int, int | None]:
        is_share = "%" in str(self.question.budget)
        return self.question.limits(self.step.cards, self._allocated(self._eager.trace) if is_share else 0)

    @property
    def budget_bytes(self) -> int:
        return self._limits[0]

    @cached_property
    def _eager(self) -> TracedStep:
        return self.step.record_first()

    @cached_property
    def _checkpointed(self) -> TracedStep:
        return self.step.record(checkpointed=True)

    @cached_property
    def eager(self) -> Run:
        return self._run(self._eager)

    @cached_property
    def checkpointing(self) -> Run | None:
        return self._run(self._checkpointed) if self.step.layers else None

    @cached_property
    def plan(self) -> Run:
        if self.eager.fits:
            return self.eager
        if self.step.floor_bytes() > self.budget_bytes:
            # The runtime would split ever finer to no avail, which takes long to record.
            lowest = TracedStep(quick_trace(self.step, record_careful), (self.checkpointing or self.eager).time_us)
            return self._run(lowest)
        for _ in range(_MOST_TRIES):
            run, has_plan = self._planned_with_headroom()
            if run.fits or not has_plan:
                return run
            # The tensors fit but their blocks do not, which a tighter budget may mend.
            self.headroom_bytes += max(run.allocated_bytes - self.budget_bytes, run.parts["activations"] // 8)
        if (peer := self.checkpointing) and peer.fits:  # the last try holds no more than that, whose blocks do fit
            self.headroom_bytes = self.budget_bytes - peer.allocated_bytes
            run, _ = self._planned_with_headroom()
        return run

    def _planned_with_headroom(self) -> tuple[Run, bool]:
        """And whether the runtime found a plan."""
        # The runtime is told of exact sizes here, where a card's allocator would tell it of rounded ones.
        overhead_bytes = self.eager.allocated_bytes - self._eager.trace.peak_bytes()
        recording, has_plan = record_planned(self.step, self.budget_bytes - overhead_bytes - self.headroom_bytes)
        run = self._run(recording)
        return replace(run, fits=run.fits and has_plan), has_plan

    def _run(self, recording: TracedStep) -> Run:
        trace = recording.trace
        within_card = trace.peak_bytes() <= self.budget_bytes and trace.footprint(self._limits[1])
        footprint = within_card or trace.footprint()
        assert footprint
        parts = trace.peak_by_role()
        del parts[LIBRARIES]
        parts["reserve"] = footprint.reserved_bytes - sum(parts.values())
        fits = bool(within_card) and footprint.allocated_bytes <= self.budget_bytes
        return Run(fits, recording.time_us, *footprint, parts)

    def _allocated(self, trace: Trace) -> int:
        footprint = trace.footprint()
        assert footprint
        return footprint.allocated_bytes

    def _fits(self, trace: Trace) -> bool:
        footprint = trace.footprint(self._limits[1])
        return footprint is not None and footprint.allocated_bytes <= self.budget_bytes

    # The largest batch

    @cached_property
    def _prime(self) -> int:
        sizes = set(self._eager.trace.sizes) - {0}
        return next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[-1])

    @cached_property
    def largest_eager_batch(self) -> int:
        return self._largest_batch(*self._bounds(self.eager), self._prime, WeightlessStep.record)

    @cached_property
    def largest_checkpointed_batch(self) -> int:
        if self.checkpointing is None:
            return 0
        return self._largest_batch(
            *self._bounds(self.checkpointing), self._prime, lambda step: step.record(checkpointed=True)
        )

    @cached_property
    def largest_planned_batch(self) -> int:
        """What is split depends on the batch, so this is recorded near the answer, with rows that chunks divide."""
        seq = self.step.example.sizes.get("seq", 1)
        grain = self._prime * MOST_CHUNKS // gcd(MOST_CHUNKS, seq)
        # A plan can keep whatever either of those keeps.
        least = max(self.largest_eager_batch, self.largest_checkpointed_batch)
        near = min(least, _MOST_TOKENS // seq)
        return self._largest_batch(least, LARGEST_BATCH, grain * (near // grain + 1), record_careful)

    def _bounds(self, run: Run) -> tuple[int, int]:
        assert self.batch
        return (self.batch, LARGEST_BATCH) if run.fits else (0, self.batch - 1)

    def _largest_batch(self, low: int, high: int, recorded: int, record: Callable[[WeightlessStep], TracedStep]) -> int:
        if low == high or self.step.floor_bytes() > self.budget_bytes:
            return low
        at = partial(quick_trace(self.changed(batch=recorded).step, record).rescaled, self._prime, recorded)
        # The tensors' own peak is quick to work out, and the allocator seldom takes much from what it allows.
        high = _last(low, high, lambda batch: at(batch).peak_bytes() <= self.budget_bytes)
        return high - _last(-1, high - low - 1, lambda less: not self._fits(at(high - less))) - 1


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The last number up to `high` for which it holds, given that it does for `low`. Quickest if that is near `low`."""
    stride = 1
    while low + stride <= high and holds(low + stride):
        low, stride = low + stride, 2 * stride
    return low + bisect_left(range(low + 1, min(low + stride, high + 1)), True, key=lambda number: not holds(number))
