"""Blocks whose calls are known before they run, so that nobody has to watch them.

Writing a tape costs the host more than the block's own Python does. But a library's own layer, given inputs of the same
layout, makes the same calls as its twin did a moment ago, or as it did itself in the last step. So it may *borrow* that
tape, with its own inputs and weights as the roots. This is done only for a *stock* block, whose record shows that:

- every call came from a library whose layers are made to be checkpointed, and no module has a hook of the user's;
- every call is on the tape, none read a tensor's contents on the host, and none wrote outside the block;
- it left its own attributes as they were.

Before each call its attributes are compared with a snapshot, so a switched adapter or a new dropout rate gets a live
tape. Afterwards, what it saved is compared with what the tape says, and if that differs, all of it is simply kept.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import compat
from .op_info import is_plain, tensors_in
from .replay import Ambient, Call, Operand
from .tape import Tape, layout_of

_STOCK_LIBRARIES = frozenset(
    ["bitsandbytes", "diffusers", "kernels", "liger_kernel", "peft", "timm", "torch", "torchvision", "transformers"]
)
_COLLECTING_HOOKS = "transformers.utils.output_capturing"  # they only gather hidden states and router logits
_CONTAINERS = (dict, OrderedDict, list, set)
_SIMPLE = (bool, int, float, str, type(None), torch.dtype)
_requires_grad = attrgetter("requires_grad")
_MOST_TEMPLATES = 64  # of one kind of block: one for each length that has come lately


def _is_stock(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _STOCK_LIBRARIES


def is_called_by_stock_code(block_frame: Any) -> bool:
    """Whether every frame between the block's call and this one is a known library's, or ours."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame is not block_frame:
        name = frame.f_globals.get("__name__", "")
        if not (_is_stock(name) or name.startswith(__package__)):
            return False
        frame = frame.f_back
    return True


class Snapshot:
    """The attributes of a block's modules and of their configurations."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self.modules = list(map(weakref.ref, modules))
        configs = {id(each): each for module in modules if hasattr(each := vars(module).get("config"), "__dict__")}
        self._attributes = [vars(each) for each in (*modules, *configs.values())]
        containers = [
            item
            for table in self._attributes
            for name, item in table.items()
            if type(item) in _CONTAINERS and name not in compat.TABLES_THAT_NO_CALL_READS
        ]
        self._empty = [item for item in containers if not item]  # most are tables of hooks
        self._live = [*self._attributes, *filter(None, containers)]
        self._copies = [item.copy() for item in self._live]
        tables = [table for module in modules for table in compat.tensor_tables(module)]
        self.tensors: list[torch.Tensor] = [
            tensor for table in tables for tensor in table.values() if tensor is not None
        ]
        self.is_stock = not compat.has_global_module_hooks() and all(
            _is_stock(type(module).__module__)
            and _is_stock(module.forward.__module__)
            and all(getattr(hook, "__module__", None) == _COLLECTING_HOOKS for hook in compat.hooks_of(module))
            for module in modules
        )

    @property
    def is_current(self) -> bool:
        return self._is_like(self._live, self._copies)

    def _is_like(self, live: list[Any], copies: list[Any]) -> bool:
        try:
            return live == copies and not (any(self._empty) or compat.has_global_module_hooks())
        except (RuntimeError, ValueError):  # another tensor stands where one stood
            return False

    @property
    def differs_only_in_values(self) -> bool:
        """Such as a dropout rate, or what a model adds to its configuration in its first step."""
        count, absent = len(self._attributes), object()
        for table, copy in zip(self._attributes, self._copies, strict=False):
            changed = (item for name, item in table.items() if copy.get(name, absent) is not item)
            if not all(isinstance(item, _SIMPLE) for item in changed):
                return False
        return self._is_like(self._live[count:], self._copies[count:])

    def forget_inner_wrappers(self) -> None:
        """Only a recorded step wraps the modules inside a block."""
        for attributes in self._copies[1 : len(self.modules)]:
            attributes.pop(compat.CALL_SLOT, None)

    def settings(self, layer: int | None) -> Any:
        """The attributes that twins must share. One that is the number of the layer need not be."""
        return [_settings(attributes, layer) for attributes in self._attributes[: len(self.modules)]]


def _settings(item: Any, layer: int | None, name: str = "") -> Any:
    if isinstance(item, dict):
        return [
            (key, _settings(each, layer, str(key))) for key, each in item.items() if not _is_beside_the_point(key, each)
        ]
    if isinstance(item, list | tuple):
        return [_settings(each, layer) for each in item]
    if type(item) is int and item == layer and ("layer" in name or "block" in name):
        return None
    return item if isinstance(item, _SIMPLE) else type(item)


def _is_beside_the_point(name: Any, item: Any) -> bool:
    return name == compat.CALL_SLOT or (type(item) in _CONTAINERS and not item)


class Tap(NamedTuple):
    """Where a value passes into or out of a module of the block. It can be caught there with no mode."""

    module: int  # among the snapshot's
    call: int
    is_result: bool  # or else the first argument


@dataclass(frozen=True)
class Template:
    """A block's tape without its tensors."""

    calls: list[Call]
    flows: list[Any]
    sizes: list[int]
    made_bytes: int
    largest_bytes: int
    roots: list[tuple[int, int]]  # each value, and its place among the block's tensors
    packs: list[tuple[int | None, int, Any]]  # for each saved tensor in turn: its value if any, its size and its layout
    results: list[tuple[int, int]]  # each value that the block returns, and its place among the results
    draws: dict[int, int]  # the calls that may draw, by the number of saved tensors at which the generators are ready
    structures: dict[Any, Any] = field(default_factory=dict)  # by the roots that are free

    def spelled(self) -> Any:
        """Equal for two blocks that made the same calls."""
        calls = [(call[0], _spelled(call[1]), _spelled(call[2]), call[3], call[5]) for call in self.calls]
        return calls, self.flows, self.sizes, self.roots, self.packs, self.results, self.draws


def _spelled(item: Any) -> Any:
    if type(item) is Operand:
        return item.value, item.shape, item.strides, item.offset, item.dtype, item.requires_grad, item.is_repeated
    if isinstance(item, list | tuple | dict):
        return [_spelled(each) for each in (item.items() if isinstance(item, dict) else item)]
    return type(item), item


def template_of(tape: Tape, tensors: Sequence[torch.Tensor], result: Any) -> Template | None:
    """Of a block that has just returned. `tensors` are its inputs, and then those of its snapshot."""
    made = {value for flow in tape.flows for value, _ in flow[3]} | {v for flow in tape.flows for _, v in flow[4]}
    by_storage = {id(tensor.untyped_storage()): place for place, tensor in reversed(list(enumerate(tensors)))}
    by_identity = {id(tensor): place for place, tensor in enumerate(tensors)}
    roots, draws, drawn_until = [], dict[int, int](), 0
    for value in (value for value in range(len(tape.sizes)) if value not in made):
        if (held := tape.held.get(value)) is None or id(held.untyped_storage()) not in by_storage:
            return None
        roots.append((value, by_identity.get(id(held), by_storage[id(held.untyped_storage())])))
    for number, (before, after) in tape.draws.items():
        if draws and before <= drawn_until:
            return None  # nothing is saved between two draws, so there is no moment at which to look
        draws[before if draws else 0], drawn_until = number, after
    results = []
    for place, tensor in enumerate(tensors_in([result])):
        if (cell := tape.tracker.get(tensor.untyped_storage())) and cell.tape is tape.reference and cell.value in made:
            results.append((cell.value, place))
    packs: list[tuple[int | None, int, Any]] = []
    for saved, size, reference in tape.packs:
        handle = reference() if saved in tape.saved else None
        packs.append((saved if saved in tape.saved else None, size, () if handle is None else layout_of(handle.tensor)))
    calls, flows, sizes = list(tape.calls), list(tape.flows), list(tape.sizes)
    return Template(calls, flows, sizes, tape.made_bytes, tape.largest_bytes, roots, packs, results, draws)


def layout_of_call(args: Any, kwargs: dict[str, Any], weights: Sequence[torch.Tensor], ambient: Ambient) -> Any:
    """All that a stock block's calls depend on, besides its attributes. None if an argument is more than plain data."""
    layout: list[Any] = [ambient, *kwargs, *map(_requires_grad, weights)]
    return tuple(layout) if _add_layouts((*args, *kwargs.values()), layout, {}) else None


def _add_layouts(items: Any, layout: list[Any], firsts: dict[int, int]) -> bool:
    """`firsts` has the place at which each tensor and each storage first came, which shows what is shared."""
    layout.append(len(items))
    for item in items:
        kind, place = type(item), len(layout)
        if kind is torch.Tensor and is_plain(item) and not item.is_inference():
            storage = item.untyped_storage()
            layout += item.shape, item.stride(), item.storage_offset(), item.dtype, item.requires_grad
            layout += firsts.setdefault(id(item), place), firsts.setdefault(id(storage), place)
            layout += storage.nbytes(), storage.resizable()
        elif isinstance(item, _SIMPLE):
            layout += kind, item
        elif _is_new_cache(item):
            layout.append(kind)
        elif not ((kind is tuple or kind is list) and _add_layouts(item, layout, firsts)):
            return False
    return True


def _is_new_cache(item: Any) -> bool:
    """Transformers makes one by default, even in training. In its first pass, each layer only adds its own keys."""
    if (type(item).__module__, type(item).__name__) != ("transformers.cache_utils", "DynamicCache"):
        return False
    last = getattr(item, "layers", [])[-1:]
    return any(not getattr(layer, "is_initialized", True) for layer in last) and not getattr(item, "offloading", True)


@dataclass
class Twins:
    """Stock blocks that made the same calls in a recorded step."""

    spelling: Any
    flows: list[Any]
    taps: dict[int, Tap]  # by value
    templates: dict[Any, Template] = field(default_factory=dict)  # by `layout_of_call`

    def keep(self, layout: Any, template: Template) -> None:
        if template.flows != self.flows:  # at this length they make other calls, which may differ from twin to twin
            return
        if len(self.templates) >= _MOST_TEMPLATES:
            del self.templates[next(iter(self.templates))]
        self.templates[layout] = template
