"""A model with example inputs, and which axes of those inputs have names."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...importing.options import SETUPS, ImportOptions
from ...support.documents import Document
from ...support.errors import InputError, quote, suggest
from .. import compat

# For each name, the axes that have its size: (position among `Example.tensors()`, axis).
Axes = Mapping[str, Sequence[tuple[int, int]]]

_AXIS = re.compile(r"\s*([^\W\d]\w*)\s*=\s*(?:(.+?)\s*:\s*)?(-?[0-9]{1,2})\s*")
_HOW_TO_RETURN = "return a model and its example inputs, as in `return model, (x, y)`"


@dataclass(frozen=True)
class Example:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: str = "model"
    axes: Axes = field(default_factory=dict)
    loss_only: bool = False  # the step keeps the `loss` of the model's result and lets the rest go
    autocast: Any = None
    fill_inputs: Callable[[], None] = lambda: None  # with numbers, if they only stand for their shapes
    assumed: tuple[str, ...] = ()  # in building the model
    adapter: Document | None = None  # the LoRA settings of a source that is an adapter
    has_made_up_inputs: bool = False  # which follow from a configuration, and not from the user's own code
    # The keyword arguments for other sizes, where cutting or repeating these would not give them.
    kwargs_at: Callable[[Mapping[str, int]], dict[str, Any]] | None = None

    @staticmethod
    def from_result(result: Any, source: str) -> Example:
        """From `model, inputs`, `model, args, kwargs` or `model, x, y`."""
        if isinstance(result, torch.nn.Sequential) or not (isinstance(result, tuple | list) and len(result) >= 2):
            raise InputError(f"{source}: it returns one {type(result).__name__}, but must {_HOW_TO_RETURN}")
        model, *rest = result
        if not callable(model):
            raise InputError(f"{source}: it returns a {type(model).__name__} first, but must {_HOW_TO_RETURN}")
        model = compat.uncompiled(model)
        readings = _readings(rest)
        args, kwargs = next((reading for reading in readings if _accepts(model, *reading)), readings[0])
        return Example(model, args, kwargs, source)

    def adjusted(self, options: ImportOptions, sizes: Mapping[str, int]) -> Example:
        """With its axes named, and resized to `sizes`."""
        options.refuse_all_but(
            ("batch", "seq", "autocast", "axes", "static", "cpu_attention", *SETUPS),
            self.source,
            "a model that you build yourself",
            " Cast the model there, or use --autocast.",
        )
        stated: dict[str, list[tuple[int, int]]] = {}
        for name, places in map(self._stated_axis, options.axes):
            stated.setdefault(name, []).extend(places)
        taken = {place for places in stated.values() for place in places}
        guessed = {name: places for name, places in self._guessed_axes().items() if taken.isdisjoint(places)}
        autocast = options.autocast and getattr(torch, options.autocast)
        named = replace(self, axes=guessed | stated, autocast=autocast)
        if missing := [name for name in sizes if name not in named.axes]:
            raise InputError(f"{self.source}: say which axis --{missing[0]} means, as in --axis {missing[0]}=1")
        return named.resized(sizes) if sizes else named

    @property
    def sizes(self) -> dict[str, int]:
        tensors = list(self.tensors().values())
        return {name: tensors[places[0][0]].shape[places[0][1]] for name, places in self.axes.items()}

    @property
    def failure_lead(self) -> str:
        """What to say before the error of a model that does not run."""
        if not self.has_made_up_inputs:
            return ""
        return (
            f"{type(self.model).__name__} does not run on the inputs that were made for it ({', '.join(self.kwargs)}). "
            "If it needs others, build the model and its inputs in a script, and give that as train.py:build. "
            "The failure was: "
        )

    def tensors(self) -> dict[str, Any]:
        """The input tensors by path: `x`, `batch.image`, `features.0`."""
        names = [p.name for p in _parameters(self.model) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        positional = {names[i] if i < len(names) else f"args.{i}": item for i, item in enumerate(self.args)}
        leaves = compat.tree_leaves_with_path(positional | dict(self.kwargs))
        return {_dotted(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}

    def with_tensors(self, change: Callable[[int, Any], Any]) -> Example:
        """Replace each input tensor by `change(position, tensor)`. A tensor passed twice stays one tensor."""
        changed: dict[int, Any] = {}
        for position, tensor in enumerate(self.tensors().values()):
            if id(tensor) not in changed:
                changed[id(tensor)] = change(position, tensor)
        args, kwargs = compat.tree_map_only(torch.Tensor, lambda t: changed[id(t)], (self.args, dict(self.kwargs)))
        return replace(self, args=args, kwargs=kwargs)

    def resized(self, sizes: Mapping[str, int]) -> Example:
        """With new input tensors, cut or repeated along the named axes."""
        if self.kwargs_at:
            types = [tensor.dtype for tensor in self.tensors().values()]
            remade = replace(self, kwargs=self.kwargs_at(self.sizes | dict(sizes)))
            return remade.with_tensors(lambda position, tensor: tensor.to(types[position]))

        def resize(position: int, tensor: Any) -> Any:
            result = tensor.detach()
            for name, axis in self.axes_of(position):
                if sizes.get(name, result.shape[axis]) != result.shape[axis]:
                    repeated = torch.arange(sizes[name], device=result.device) % result.shape[axis]
                    result = result.index_select(axis, repeated)
            return result.requires_grad_(tensor.requires_grad)

        return self.with_tensors(resize)

    def axes_of(self, position: int) -> list[tuple[str, int]]:
        return [(name, axis) for name, places in self.axes.items() for at, axis in places if at == position]

    def _guessed_axes(self) -> dict[str, list[tuple[int, int]]]:
        """The first axis is the batch. The second is the sequence in token ids and in inputs with three axes."""
        tensors = list(self.tensors().values())
        batched = [i for i, tensor in enumerate(tensors) if tensor.dim() > 0 and tensor.numel() > 0]
        batched = [i for i in batched if tensors[i].shape[0] == tensors[batched[0]].shape[0]]
        axes = {"batch": [(i, 0) for i in batched]} if batched else {}
        has_images = any(tensors[i].dim() > 3 and tensors[i].is_floating_point() for i in batched[:1])
        sequences = [i for i in batched if tensors[i].dim() == (3 if tensors[i].is_floating_point() else 2)]
        if sequences and not (has_images and tensors[sequences[0]].is_floating_point()):
            axes["seq"] = self._alike(sequences[0], 1)
        return axes

    def _stated_axis(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        if not (match := _AXIS.fullmatch(text)):
            raise InputError(f"cannot read --axis {quote(text)}. Write NAME=AXIS or NAME=INPUT:AXIS, as in seq=1.")
        name, path, axis = match[1], match[2], int(match[3])
        tensors = self.tensors()
        if path is not None and path not in tensors:
            hint = suggest(path, tensors) or f" Its inputs are {', '.join(tensors)}."
            raise InputError(f"{self.source}: --axis {text}: the model has no input {quote(path)}.{hint}")
        for position, (found, tensor) in enumerate(tensors.items()):
            if path in (None, found) and -tensor.dim() <= axis < tensor.dim() and tensor.numel() > 0:
                axis %= tensor.dim()
                return name, [(position, axis)] if path else self._alike(position, axis)
        raise InputError(f"{self.source}: --axis {text}: {path or 'every input'} has too few axes")

    def _alike(self, position: int, axis: int) -> list[tuple[int, int]]:
        """That axis of every input in which it has the same size."""
        shapes = [tensor.shape for tensor in self.tensors().values()]
        return [(i, axis) for i, shape in enumerate(shapes) if shape[axis : axis + 1] == (shapes[position][axis],)]


def holds_torch_objects(given: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in compat.tree_leaves(given))


def _readings(rest: list[Any]) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The ways to pass what follows the model, likeliest first."""
    as_written: tuple[tuple[Any, ...], dict[str, Any]] = (tuple(rest), {})
    if len(rest) == 2 and isinstance(rest[0], tuple | list) and isinstance(rest[1], Mapping):
        return [(tuple(rest[0]), dict(rest[1])), as_written]
    if len(rest) == 1 and isinstance(rest[0], Mapping):
        return [((), dict(rest[0])), as_written]
    if len(rest) == 1 and isinstance(rest[0], tuple | list):
        return [(tuple(rest[0]), {}), as_written]
    return [as_written]


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(model, "forward", model))
    except (TypeError, ValueError):
        return None


def _parameters(model: Any) -> list[inspect.Parameter]:
    signature = _signature(model)
    return list(signature.parameters.values()) if signature else []


def _accepts(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        return (signature := _signature(model)) is None or signature.bind(*args, **kwargs) is not None
    except TypeError:
        return False


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(re.sub(r"^[.\['\"]+|[\]'\"]+$", "", str(key)) for key in path)
