"""A card can be full before the budget is reached, since its allocator's free memory lies in pieces.

An op that runs out of memory is tried again, once more has been dropped. Later steps then aim lower, and also do so
when the allocator only had to empty its cache. A backward pass can be retried op by op only under the watcher, so steps
are *wary*, and watched, until a few in a row have met neither.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from ...support.units import format_bytes

Made = TypeVar("Made")

_CALM_STEPS = 2
_STEP_BACK = 0.02  # of the limit, after a step in which the allocator had to empty its cache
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
        self._calm_steps = self._cache_flushes = 0

    @property
    def is_wary(self) -> bool:
        return self._calm_steps < _CALM_STEPS

    def note_step(self, is_planned: bool, cache_flushes: int, aim_bytes: int, full_at_bytes: int | None) -> None:
        """`cache_flushes` is the allocator's running count. `full_at_bytes` was allocated when an op found no room."""
        has_flushed, self._cache_flushes = cache_flushes > self._cache_flushes, cache_flushes
        if full_at_bytes is not None:
            self.margin_bytes += max(aim_bytes - full_at_bytes, int(_STEP_BACK * aim_bytes))
        elif has_flushed and is_planned:
            self.margin_bytes += int(_STEP_BACK * aim_bytes)
        self._calm_steps = 0 if has_flushed or full_at_bytes is not None else self._calm_steps + is_planned


def advice(split_bytes: int, limit_bytes: int) -> str | None:
    if split_bytes < _WORTH_TELLING * limit_bytes:
        return None
    return (
        f"the card was full while {format_bytes(split_bytes)} of it lay free in pieces. "
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts."
    )
