"""Notices a write that counts no version, in a storage that we could not afford to copy."""

from __future__ import annotations

import weakref

import torch

from .. import compat


class Suspect:
    """A storage that someone may write to. `how` says who, for the error."""

    def __init__(self, storage: torch.UntypedStorage, how: str) -> None:
        self.storage, self.how = weakref.ref(storage), how
        self._before = checksum(storage)
        self._unchanged_in = -1

    def has_changed(self) -> bool:
        """Asked once in a backward pass, since all of a model's weights may lie in one storage."""
        backward, storage = compat.backward_id(), self.storage()
        if storage is None or backward == self._unchanged_in != -1:
            return False
        with compat.modes_off():  # a watched op might make room, and so drop the very value that is being asked about
            if storage.device.type != "meta" and not torch.equal(self._before, checksum(storage)):
                return True
        self._unchanged_in = backward
        return False


def checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """Wrapping sums of its words. They are summed in their own type, which copies nothing."""
    with compat.modes_off(), compat.overrides_off():
        dtype = next(each for each in _WORDS if storage.nbytes() % each.itemsize == 0)
        words = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        return torch.stack([part.sum(dtype=dtype) for part in (words, words[::61], words[: len(words) // 3])])


_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
