"""The recorder, with what an estimate adds to some of its recordings: a fused loss, places, and an early end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...cost.devices import Device
from ..eager.host_time import HostCost
from .origins import Origins
from .recorder import Recorder
from .weightless import CallResults

# Sees each op with its arguments and results, and says whether it has recorded something in the op's place.
Intercept = Callable[[Any, Any, Sequence[Any]], bool]


class Overrun(BaseException):
    """The step holds more than its ceiling. It is no `Exception`, so that the model's code cannot catch it."""


class WatchedRecorder(Recorder):
    def __init__(self, device: Device) -> None:
        self.op_count = 0  # of all recordings, as a measure of work that is the same on every machine
        self._intercept: Intercept | None = None
        self._origins: Origins | None = None
        self._ceiling_bytes = math.inf
        super().__init__(device)

    @contextmanager
    def watched(
        self, origins: Origins | None, intercept: Intercept | None = None, ceiling_bytes: float = math.inf
    ) -> Iterator[None]:
        self._origins, self._intercept, self._ceiling_bytes = origins, intercept, ceiling_bytes
        try:
            yield
        finally:
            self._origins, self._intercept, self._ceiling_bytes = None, None, math.inf

    def restart(self, host_cost: Callable[[], HostCost]) -> None:
        super().restart(host_cost)
        if self._origins:
            self._origins.clear()

    def begin_step(self) -> None:
        if self._origins:
            self._origins.begin_step(len(self.trace.events))
        super().begin_step()

    def ran(self, op: Any, args: Any, kwargs: Any, known: CallResults, results: Sequence[Any], is_new: bool) -> None:
        trace, first = self.trace, len(self.trace.sizes)
        self.op_count += 1
        if not (self._intercept and self._intercept(op, args, results)):
            super().ran(op, args, kwargs, known, results, is_new)
        if self._origins:
            self._origins.note(op, range(first, len(trace.sizes)), max(self.card_us, self.host_us))
        if trace.live_bytes > self._ceiling_bytes:
            self._ceiling_bytes = math.inf  # code that cleans up may still run ops
            raise Overrun
