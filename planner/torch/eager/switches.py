"""A library's own switch for gradient checkpointing, which gives way to the plan.

The function behind it is replaced, or else the switch is turned off, but only during a call of the model. So a trainer
may turn it off and on as it likes, and nothing is left to restore.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import compat
from .structure import Segment

# Of transformers and diffusers, and of PyTorch's own `checkpoint_wrapper`.
_FUNCTIONS = {"gradient_checkpointing": "_gradient_checkpointing_func", "checkpoint_impl": "checkpoint_fn"}
_FLAG, _LIBRARIES_WITH_FLAG = "grad_checkpointing", ("timm.", "open_clip.")
_MOST_KEPT = 3  # times its arguments, which are all that a checkpoint keeps of a block
_SHARE_THAT_MATTERS = 0.25  # of the room for activations


def _call_directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _stand_in(name: str) -> Any:
    return False if name == _FLAG else _call_directly


def _only_recomputes(function: Any) -> bool:
    """One that also offloads or partitions a layer's input may reach a lower peak than any plan."""
    if isinstance(function, partial):
        return function.func is checkpoint
    return function is checkpoint or getattr(function, "__module__", None) == "diffusers.models.modeling_utils"


class Switches:
    def __init__(self) -> None:
        self.stay_on = False  # since the blocks hold much that we could not make again
        self._places: list[tuple[dict[str, Any], str]] = []
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []
        self._block_count = 0

    def find(self, modules: Iterable[nn.Module], block_count: int = 0) -> None:
        self._places, self._block_count = [], block_count or self._block_count
        for module in modules:
            self._places += [(vars(module), name) for flag, name in _FUNCTIONS.items() if hasattr(module, flag)]
            if _FLAG in vars(module) and type(module).__module__.startswith(_LIBRARIES_WITH_FLAG):
                self._places.append((vars(module), _FLAG))

    @compat.untraced
    def give_way(self) -> None:
        for attributes, name in () if self.stay_on else self._places:
            if (setting := attributes.get(name)) is True or (setting and _only_recomputes(setting)):
                self._replaced.append((attributes, name, setting))
                attributes[name] = _stand_in(name)

    @compat.untraced
    def restore(self) -> None:
        while self._replaced:
            attributes, name, setting = self._replaced.pop()
            if attributes.get(name) is _stand_in(name):
                attributes[name] = setting

    def weigh(self, block: Segment, given_bytes: int, room_bytes: int) -> None:
        """After a recorded block. Unlike a tape, a checkpoint also runs collectives and unknown kernels again."""
        if not self._replaced:
            return
        structure = block.structure
        kept_bytes = block.bytes_of(structure.useful - structure.free - structure.makers.keys()) + block.untaped_bytes
        if kept_bytes > _MOST_KEPT * given_bytes and kept_bytes * self._block_count > _SHARE_THAT_MATTERS * room_bytes:
            self.stay_on = True
            self.restore()
