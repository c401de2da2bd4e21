"""Writes that come after chunks have run, to something that eager's backward pass would read.

Eager would refuse such a write, or else compute with the new contents. The chunks have not seen it, so their backward
pass refuses it.
"""

from __future__ import annotations

from typing import Any

import torch

from ....support.errors import PlannerError
from ... import compat
from ..op_info import has_storage
from ..suspects import Suspect
from .chunks import saved_parts
from .expression import Expression, Leaf, in_order


class Witness:
    """Of one evaluation in chunks. It is a hook on the results, and holds no tensor until one has to be watched."""

    def __init__(self, path: str, checks_versions: bool) -> None:
        self.path, self.checks_versions, self.is_over = path, checks_versions, False
        self._watched: list[tuple[torch.Tensor, int, Suspect]] = []

    def watch(self, tensor: torch.Tensor, how: str = "in place") -> None:
        with compat.overrides_off():
            self._watched.append((tensor, tensor._version, Suspect(tensor.untyped_storage(), how)))

    def watch_if_saved(self, result: Expression, storage: Any, how: str) -> None:
        if is_saved(result, storage):
            self.watch(_leaves_over(result, storage)[0].tensor, how)

    @compat.untraced
    def __call__(self, _: Any) -> None:
        watched = self._watched
        if not compat.backward_keeps_graph():
            self._watched, self.is_over = [], True
        for tensor, version, suspect in watched:
            if self.checks_versions:
                compat.unchanged((tensor, version))
            if suspect.has_changed() or tensor.untyped_storage() is not suspect.storage():
                raise PlannerError(
                    f"the result of {self.path or 'a linear layer'} was used in chunks, and since then a tensor of "
                    f"shape {list(tensor.shape)} that backward would read has been changed {suspect.how}. Change it "
                    "after backward, or pass split=False to planner.torch.apply."
                )


def is_saved(result: Expression, storage: Any) -> bool:
    """Whether eager's backward would read this storage."""
    return bool(leaves := _leaves_over(result, storage)) and not saved_parts(result).isdisjoint(leaves)


def _leaves_over(result: Expression, storage: Any) -> list[Leaf]:
    leaves = (part for part in in_order([result]) if isinstance(part, Leaf) and has_storage(part.tensor))
    return [leaf for leaf in leaves if leaf.tensor.untyped_storage() is storage]
