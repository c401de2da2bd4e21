"""Where each allocation of a recording comes from: its op, its module and its line of code.

These are read from Python's stack. Hooks on the modules would change how the runtime runs them, and so the figures.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from os.path import basename
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...analysis.curves import OWN_CODE
from ...importing.user_code import is_models_code
from .. import compat
from ..eager import restoring
from .step import WeightlessStep

_MODULE_CALL, _STEP = torch.nn.Module.__call__.__code__, WeightlessStep.run.__code__


class Place(NamedTuple):
    module: str = ""
    source: str = ""


class Origin(NamedTuple):
    op: str
    place: Place
    is_backward: bool
    is_rerun: bool
    clock_us: float  # since its step began, when it has finished


def is_under_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` is running its function, for the first time or again."""
    hooks = compat.saved_tensor_hooks()
    return bool(hooks and compat.is_checkpoint_hook(hooks[0]))


class Origins:
    """It holds only names and numbers, and so keeps no tensor alive."""

    def __init__(self, model: Any, layers: Sequence[Any]) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._layers = {self._paths[id(layer)] for layer in layers}
        self.clear()

    def clear(self) -> None:
        self.by_allocation: dict[int, Origin] = {}
        self.step_starts: list[int] = []  # among the trace's events
        self._by_node: dict[int, Place] = {}
        self._latest = Place()

    def begin_step(self, position: int) -> None:
        self.step_starts.append(position)

    def note(self, op: Any, allocations: range, clock_us: float) -> None:
        place, is_restoring = self._on_the_stack()
        is_backward = compat.backward_id() != -1
        is_rerun = is_backward and (is_restoring or is_under_checkpoint())
        if place is None:
            place = self._of_node() if is_backward else self._latest
            # The runtime makes a whole layer's values again when the first of its nodes asks.
            place = Place(self.layer_of(place.module) or place.module) if is_restoring else place
        elif not is_backward:
            self._latest = self._by_node.setdefault(compat.next_sequence_nr() - 1, place)
        origin = Origin(op.overloadpacket.__name__.strip("_"), place, is_backward, is_rerun, clock_us)
        self.by_allocation.update(dict.fromkeys(allocations, origin))

    def layer_of(self, path: str) -> str:
        """The repeated layer that the module is in, or nothing."""
        while path and path not in self._layers:
            path = path.rpartition(".")[0]
        return path

    def holder(self, place: Place) -> str:
        """Its module, down to one level within a layer, and the same for all layers."""
        if not place.module:
            return ", ".join(filter(None, (OWN_CODE, place.source)))
        if not (layer := self.layer_of(place.module)):
            return place.module
        outer = ["*" if part.isdigit() else part for part in layer.split(".")]
        return ".".join(outer + place.module.split(".")[len(outer) :][:1])

    def _on_the_stack(self) -> tuple[Place | None, bool]:
        """The innermost module and line of the model's code, and whether the runtime is making values again."""
        frame: FrameType | None = sys._getframe(2)
        module, source = None, ""
        while frame is not None and (module is None or not source):
            code = frame.f_code
            if code is _MODULE_CALL:
                # That frame's locals are only its arguments, so reading them keeps nothing alive for longer.
                path = self._paths.get(id(frame.f_locals["self"]))
                module = path if module is None else module
                if path == "":
                    break
            elif code.co_filename == restoring.__file__:
                return None, True
            elif code is _STEP:
                break
            elif not source and is_models_code(code.co_filename):
                source = f"{basename(code.co_filename)}:{frame.f_lineno}"
            frame = frame.f_back
        return None if module is None else Place(module, source), False

    def _of_node(self) -> Place:
        node = compat.current_node()
        self._latest = self._by_node.get(-1 if node is None else compat.sequence_nr_of(node), self._latest)
        return self._latest
