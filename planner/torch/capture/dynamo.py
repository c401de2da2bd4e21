"""Capture the joint graph as `torch.compile(model)` does, on fake tensors, and stop before anything runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from ...support.documents import Document
from ...support.errors import InputError
from .. import compat
from ..joint import graph as joint
from .example import Example
from .size_limits import trace_bounds
from .smooth_dims import smoothed


class JointGraphReached(BaseException):
    """Carries the result out through the compiler, which would wrap an Exception."""

    def __init__(self, document: Document) -> None:
        self.document = document


class NothingToTrain(BaseException):
    """Stops the compiler before it runs a graph that has no backward pass."""


def capture(example: Example, symbolic: bool) -> Document:
    """The graph, with the example's named axes as symbols if asked. Raises Dynamo's error at a graph break."""
    if symbolic:
        example = example.with_tensors(lambda position, tensor: _marked(tensor, example.axes_of(position)))

    def backend(module: Any, inputs: Sequence[Any]) -> NoReturn:
        placeholders = module.graph.find_nodes(op="placeholder")
        fakes = {id(real): node.meta["example_value"] for real, node in zip(inputs, placeholders, strict=True)}
        traced = [fakes.get(id(tensor)) for tensor in example.tensors().values()]
        partition = stop_at_joint(joint.input_names_of(module), symbol_names(example, traced))
        joint.compile_joint(module, inputs, partition)
        raise NothingToTrain

    try:
        with _leaving_no_trace(), compat.whole_graph_settings():
            compiled = torch.compile(_whole_call(example), backend=backend, fullgraph=True, dynamic=False)
            compiled(*example.args, **example.kwargs)
    except JointGraphReached as done:
        return done.document
    except NothingToTrain:
        pass
    raise nothing_to_train(example)


def nothing_to_train(example: Example) -> InputError:
    return InputError(
        f"{example.source}: no output needs a gradient, so there is no backward pass to plan. "
        "Are all the parameters frozen, or is the result detached?"
    )


def stop_at_joint(
    input_names: Sequence[str], symbols: Mapping[str, str], parameters: Sequence[int] | None = None
) -> Callable[..., NoReturn]:
    """A partitioner that raises `JointGraphReached`."""

    def partition(module: Any, _inputs: Any, *, num_fwd_outputs: int, **options: Any) -> NoReturn:
        resident = options.get("static_lifetime_input_indices") if parameters is None else parameters
        graph = joint.read_joint(module, num_fwd_outputs, resident, input_names=input_names, symbol_names=symbols)
        document = smoothed(graph, symbols)
        raise JointGraphReached(document | {"meta": {"bounds": trace_bounds(module.graph, symbols, document["dims"])}})

    return partition


def symbol_names(example: Example, traced: Sequence[Any]) -> dict[str, str]:
    """The name for each symbol that PyTorch gave to a named axis. `traced` are the inputs' fake tensors."""
    names: dict[str, str] = {}
    for name, places in example.axes.items():
        for size in (traced[position].shape[axis] for position, axis in places if traced[position] is not None):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                names.setdefault(size.node.expr.name, name)
    return names


def _marked(tensor: Any, axes: Sequence[tuple[str, int]]) -> Any:
    marked = tensor.detach().requires_grad_(tensor.requires_grad)
    compat.maybe_mark_dynamic(marked, [axis for _, axis in axes])
    return marked


def _whole_call(example: Example) -> Any:
    """The model itself where possible, since the backend's names follow from the outermost frame."""
    self = example.model
    if example.loss_only:
        return lambda *args, **kwargs: self(*args, **kwargs).loss
    # Dynamo would compile each hook of the outermost module as a graph of its own.
    if compat.has_forward_hooks(self):
        return lambda *args, **kwargs: self(*args, **kwargs)
    return self


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Dynamo remembers the sizes that it has seen, and would make the user's own next compilation dynamic."""
    seen = compat.get_code_state()
    before = copy.deepcopy(seen)
    try:
        yield
    finally:
        seen.clear()
        seen.update(before)
