"""Copies between a card and its host, on a stream of their own so that they overlap with kernels.

One stream serves both directions. That orders every use of a stretch of pinned memory, with no event.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class Link:
    has_contents = True  # a modelled one only counts time

    def __init__(self, module: Any, device: torch.device) -> None:
        """`module` is such as `torch.cuda`."""
        self.module, self.device = module, device
        self._stream: Any = None

    def pin(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, on_card: torch.Tensor, pieces: Sequence[torch.Tensor], is_to_host: bool) -> Any:
        """Of bytes. Gives what `wait` takes, and until then nobody may use or free the card's memory."""
        self._stream = stream = self._stream or self.module.Stream(self.device)
        computing = self.module.current_stream(self.device)
        # Kernels may still be writing the source, or using the target's memory for a tensor that has been freed.
        stream.wait_stream(computing)
        with self.module.stream(stream):
            for part, piece in zip(on_card.split([len(piece) for piece in pieces]), pieces, strict=True):
                piece.copy_(part, non_blocking=True) if is_to_host else part.copy_(piece, non_blocking=True)
        return computing, stream.record_event()

    def wait(self, copy: Any) -> None:
        """Later kernels wait for it. The host does not."""
        computing, event = copy
        computing.wait_event(event)
