"""Copies of a model's biases and other vectors, all made by one kernel.

Autograd does not save a bias, so eager lets a program change one before backward. Running its layer again needs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch.nn import Parameter

from .. import compat

_MOST_ELEMENTS = 2**18


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for a weight and for a deferred call's alias of it."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Vectors:
    """Which weights those are, and where each lies in a backup."""

    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device) -> None:
        groups = defaultdict[torch.dtype, list[torch.Tensor]](list)
        for weight in weights:
            if type(weight) is Parameter and weight.dim() == 1 and weight.device == device:
                groups[weight.dtype] += [weight] * (len(weight) <= _MOST_ELEMENTS and weight.is_contiguous())
        self.groups = [group for group in groups.values() if group]
        self.places = {
            _place(weight): (number, at, stop - len(weight), stop)
            for number, group in enumerate(self.groups)
            for at, (weight, stop) in enumerate(zip(group, accumulate(map(len, group)), strict=True))
        }
        self.sizes = [sum(map(len, group)) for group in self.groups]


class Backup:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors, self._versions = vectors, [[weight._version for weight in group] for group in vectors.groups]
        with torch.inference_mode(False), torch.no_grad(), compat.autocast_off():
            self.copies = [torch.cat(group) for group in vectors.groups]

    def of(self, tensor: torch.Tensor, version: int) -> torch.Tensor | None:
        """As it was at that version, if this backup has it."""
        if (place := self._vectors.places.get(_place(tensor))) is None:
            return None
        number, at, start, stop = place
        copy = self.copies[number]
        is_right = self._versions[number][at] == version and len(copy) == self._vectors.sizes[number]
        if not is_right:
            return None
        offset = tensor.storage_offset() * (type(tensor) is not Parameter)  # an alias is read by its offset
        return torch.cat([copy.new_empty(offset), copy[start:stop]])[offset:]
