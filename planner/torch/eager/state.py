"""What a step holds apart from its activations: weights, buffers, gradients, and the optimizers' state."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import compat
from . import resident
from .backups import Vectors
from .op_info import is_partitioned
from .tracker import FIXED, Tracker


class State:
    def __init__(self, announced: Any) -> None:
        """`announced` is the optimizer that `apply` was given, as an object or a name."""
        self.announced = announced
        self.weights: list[nn.Parameter] = []
        self.buffers: list[torch.Tensor] = []
        # Those that have stepped, each with the temporaries of its update.
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.ddp: Any = lambda: None
        self.is_stale, self.is_partitioned = True, False
        self.mesh_axes = 0  # the most that a weight has, as a DTensor
        # Weak references to those of the weights and buffers, each with the number of these that lie in it.
        self.storages: list[tuple[Any, int]] = []
        self.shapes: frozenset[tuple[int, ...]] = frozenset()  # of the weights, and of their transposes
        self.vectors = Vectors((), torch.device("cpu"))
        self._bytes = 0
        self._announced_needs = (0, 0)

    def read(self, models: Sequence[nn.Module]) -> None:
        weights = list({id(each): each for model in models for each in model.parameters()}.values())
        if self.weights and not all(isinstance(each, nn.Parameter) for each in weights):
            return  # `functional_call` has lent it others
        self.weights, self.is_partitioned = weights, any(map(is_partitioned, weights))
        self.mesh_axes = max((each.device_mesh.ndim for each in weights if hasattr(each, "device_mesh")), default=0)
        self.buffers = list({id(each): each for model in models for each in model.buffers()}.values())
        self.is_stale = True

    def weights_and_buffers(self) -> list[torch.Tensor]:
        return [*self.weights, *self.buffers]

    def note_swap(self, contents: torch.Tensor, tracker: Tracker) -> None:
        """A weight is being given other `.data`."""
        self.is_stale = True
        with compat.overrides_off():
            tracker.find_all([contents], FIXED)

    def count(self, tracker: Tracker) -> int:
        """Its bytes without the gradients, which the tracker then has too."""
        if self.is_stale:
            self.is_stale, device = False, tracker.device
            weights = tracker.find_all(self.weights, FIXED)
            for cell in weights:
                cell.is_weight = True
            own = [*weights, *tracker.find_all(self.buffers, FIXED)]
            users = Counter(map(id, own))
            self.storages = list({id(cell): (cell.storage, users[id(cell)]) for cell in own}.values())
            states = [tensor for optimizer in self.optimizers for tensor in resident.optimizer_state(optimizer)]
            self._bytes = sum({id(cell): cell.nbytes for cell in (*own, *tracker.find_all(states, FIXED))}.values())
            self.vectors = Vectors(self.weights, device)
            shapes = {tuple(weight.shape) for weight in self.weights}
            self.shapes = frozenset(shapes | {shape[::-1] for shape in shapes if len(shape) == 2})
            has_stepped = self.optimizers and (
                isinstance(self.announced, str) or getattr(self.announced, "state", None)
            )
            is_to_come = self.announced is not None and not has_stepped
            self._announced_needs = (
                resident.optimizer_needs(self.announced, self.weights, device) if is_to_come else (0, 0)
            )
        return self._bytes + self.bucket_bytes(tracker.device)

    def bucket_bytes(self, device: torch.device) -> int:
        return 0 if (wrapper := self.ddp()) is None else resident.bucket_bytes(wrapper, device)

    @property
    def announced_bytes(self) -> int:
        """The state of an optimizer that has not yet stepped."""
        return self._announced_needs[0]

    @property
    def temporary_bytes(self) -> int:
        return max([self._announced_needs[1], *self.optimizers.values()])

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for weight in self.weights if weight.is_leaf and (gradient := weight.grad) is not None]

    def gradient_bytes(self, device: torch.device, missing_only: bool = False) -> int:
        trained = (w for w in self.weights if w.requires_grad and not (missing_only and w.grad is not None))
        return sum(tensor.nbytes for tensor in resident.local_tensors(trained, device))

    def trains(self, optimizer: Any) -> bool:
        if optimizer in self.optimizers:
            return True
        ours = set(map(id, self.weights))
        return any(id(weight) in ours for group in optimizer.param_groups for weight in group["params"])
