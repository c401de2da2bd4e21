"""One value on its way to the host, there, or on its way back."""

from __future__ import annotations

from typing import Any

import torch

from ....support.errors import PlannerError
from ... import compat
from ..replay import over
from ..suspects import checksum
from ..tracker import Tracker
from .link import Link
from .pinned import Extent, PinnedMemory


class Parcel:
    """It is the only owner of the card's memory while a copy runs, so nothing can write there or free it."""

    _copy: Any = None  # that may still be running

    def __init__(self, link: Link, memory: PinnedMemory, extents: list[Extent], tracker: Tracker) -> None:
        self._link, self._memory, self._extents, self._tracker = link, memory, extents, tracker
        self.nbytes, self.done_us = 0, 0.0  # the second is when the copy to the host ends, by the offloader's clock
        self._on_card: torch.Tensor | None = None  # as bytes
        self._layout: tuple[Any, ...] = ()
        self._checksum: torch.Tensor | None = None

    @property
    def is_on_card(self) -> bool:
        return self._on_card is not None

    def send(self, tensor: torch.Tensor, is_checked: bool) -> None:
        storage = tensor.untyped_storage()
        self.nbytes, self._layout = (
            storage.nbytes(),
            (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype),
        )
        self._checksum = checksum(storage) if is_checked and self._link.has_contents else None
        with compat.unwatched():
            self._on_card = over(tensor, (self.nbytes,), (1,), 0, torch.uint8)
            self._start_copy(is_to_host=True)

    def leave_card(self) -> None:
        self._wait()
        self._on_card = None

    def fetch(self) -> None:
        if self._on_card is None:
            with torch.inference_mode(False), compat.overrides_off():
                self._on_card = torch.empty(self.nbytes, dtype=torch.uint8, device=self._link.device)
                self._tracker.find(self._on_card.untyped_storage())
                with compat.unwatched():
                    self._start_copy(is_to_host=False)

    def take(self) -> torch.Tensor:
        """The caller may write to it. The host keeps its own copy, for another backward pass."""
        self.fetch()
        on_card = self._on_card
        assert on_card is not None
        self.leave_card()
        if self._checksum is not None and not torch.equal(self._checksum, checksum(on_card.untyped_storage())):
            raise PlannerError(
                "an activation came back from the host with other contents than it was sent with. "
                "Train without offload=, and report this with the name of your card."
            )
        with torch.inference_mode(False), compat.overrides_off(), compat.unwatched():
            return over(on_card, *self._layout)

    def _start_copy(self, is_to_host: bool) -> None:
        assert self._on_card is not None
        self._copy = self._link.copy(self._on_card, self._memory.pieces(self._extents, self.nbytes), is_to_host)

    def _wait(self) -> None:
        if self._copy is not None:
            self._link.wait(self._copy)
            self._copy = None

    def __del__(self) -> None:
        self._wait()
        self._memory.give_back(self._extents)
