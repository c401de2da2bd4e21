"""A card can be full before the budget is reached, since its allocator's free memory lies in pieces.

An op that runs out of memory is tried again, once more has been dropped. Later steps then aim lower, and also do so
when the allocator only had to empty its cache. A backward pass can be retried op by op only under the watcher, so steps
are *wary*, and watched, until a few in a row have met neither. So is the largest step so far.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from ...support.units import format_bytes

Made = TypeVar("Made")

_CALM_STEPS = 2
_STEP_BACK = 0.02  # of the limit, after a step in which the allocator had to empty its cache
_MOST_FOR_FLUSHES = 0.1  # batches of varying length fill the cache now and then, under any budget
_WORTH_TELLING = 0.05  # of the limit


def retried(run: Callable[[], Made], make_room: Callable[[], bool]) -> Made:
    """`run` has just run out of memory, and changes nothing that it is given."""
    while True:
        has_more_room = make_room()
        try:
            return run()
        except torch.OutOfMemoryError:
            if not has_more_room:
                raise


class FullCard:
    """What the steps so far have shown."""

    def __init__(self) -> None:
        self.margin_bytes = 0  # that they keep below their limit
        self._calm_steps = self._cache_flushes = self._most_elements = 0

    def is_wary(self, elements: int) -> bool:
        """Of a planned step with inputs of this size, which is about to begin."""
        is_largest, self._most_elements = elements > self._most_elements, max(elements, self._most_elements)
        return is_largest or self._calm_steps < _CALM_STEPS

    def note_step(self, is_planned: bool, cache_flushes: int, limit_bytes: int, full_at_bytes: int | None) -> None:
        """`cache_flushes` is the allocator's running count. `full_at_bytes` was allocated when an op found no room."""
        has_flushed, self._cache_flushes = cache_flushes > self._cache_flushes, cache_flushes
        before_bytes, lower_bytes = self.margin_bytes, self.margin_bytes + int(_STEP_BACK * limit_bytes)
        if full_at_bytes is not None:
            self.margin_bytes = max(lower_bytes, limit_bytes - full_at_bytes)
        elif has_flushed and is_planned and lower_bytes <= _MOST_FOR_FLUSHES * limit_bytes:
            self.margin_bytes = lower_bytes
        self._calm_steps = 0 if self.margin_bytes > before_bytes else self._calm_steps + is_planned


def advice(split_bytes: int, limit_bytes: int) -> str | None:
    if split_bytes < _WORTH_TELLING * limit_bytes:
        return None
    return (
        f"the card was full while {format_bytes(split_bytes)} of it lay free in pieces. "
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts."
    )
