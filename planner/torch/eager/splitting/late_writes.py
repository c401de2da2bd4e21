"""Writes that come after chunks have run, to something that eager's backward pass would read.

Eager would refuse such a write, or else compute with the new contents. The chunks have not seen it, so their backward
pass refuses it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ....support.errors import PlannerError
from ... import compat
from ..op_info import has_storage
from ..suspects import Suspect
from .chunks import saved_parts
from .expression import Expression, Leaf, Modes, RowOp, in_order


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

    def note_swap(self, storage: Any) -> None:
        """A weight over this storage is being given other `.data`."""

    @compat.untraced
    def __call__(self, _: Any) -> None:
        watched = self._watched
        if not compat.backward_keeps_graph():
            self._watched, self.is_over = [], True
        for tensor, version, suspect in watched:
            if self.checks_versions:
                compat.unchanged((tensor, version))
            if suspect.has_changed() or tensor.untyped_storage() is not suspect.storage():
                raise self._changed(tensor, suspect.how)

    def _changed(self, tensor: torch.Tensor, how: str) -> PlannerError:
        return PlannerError(
            f"the result of {self.path or 'a linear layer'} was used in chunks, and since then a tensor of shape "
            f"{list(tensor.shape)} that backward would read has been changed {how}. Change it after backward, or pass "
            "split=False to planner.torch.apply."
        )


class RereadWeights(Witness):
    """Of chunks that backward evaluates again. That needs all these weights as they were, saved by eager or not."""

    def __init__(self, path: str, checks_versions: bool, weights: Iterable[torch.Tensor], modes: Modes) -> None:
        super().__init__(path, checks_versions)
        self.leaves = [Leaf(weight.detach()) for weight in weights]
        self.expression = RowOp(tuple, tuple(self.leaves), modes)  # it is never evaluated
        self._swapped: list[torch.Tensor] = []

    def watch_if_saved(self, result: Expression, storage: Any, how: str) -> None:
        for leaf in _leaves_over(result, storage)[:1]:
            self.watch(leaf.tensor, how)

    def note_swap(self, storage: Any) -> None:
        """Eager saves a vector itself, and so would read the new data. Of a matrix it saves a view."""
        self._swapped += [leaf.tensor for leaf in _leaves_over(self.expression, storage) if leaf.tensor.dim() < 2]

    @compat.untraced
    def __call__(self, gradient: Any) -> None:
        super().__call__(gradient)
        if self._swapped:
            raise self._changed(self._swapped[0], "by assigning to `.data`")
        for leaf in self.leaves if not self.checks_versions else ():
            if leaf.has_changed:
                raise self._changed(leaf.tensor, "in place")


def is_saved(result: Expression, storage: Any) -> bool:
    """Whether eager's backward would read this storage."""
    return bool(leaves := _leaves_over(result, storage)) and not saved_parts(result).isdisjoint(leaves)


def _leaves_over(result: Expression, storage: Any) -> list[Leaf]:
    leaves = (part for part in in_order([result]) if isinstance(part, Leaf) and has_storage(part.tensor))
    return [leaf for leaf in leaves if leaf.tensor.untyped_storage() is storage]
