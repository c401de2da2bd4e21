"""Adds what a training step holds beyond its graph: the optimizer's memory and accumulated gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from ..cost.optimizers import optimizer_named
from ..ir.graph import Graph, Op, Value
from ..ir.optypes import base_name
from ..support.errors import InputError, quote

OPTIMIZER_STATE = "optimizer:state"
OPTIMIZER_STEP = "optimizer:step"
ACCUMULATED_GRADIENTS = "accumulated:gradients"


_UPDATE_TYPES = frozenset({"adam", "adamw", "fused_adam", "merged_adam", "merged_momentum", "momentum", "sgd"})


def with_optimizer_memory(graph: Graph, sizes: Mapping[str, int], optimizer: str | None, accumulate: bool) -> Graph:
    """The graph with resident values for the extra state, and a last op that holds the optimizer's temporaries."""
    if optimizer is None and not accumulate:
        return graph
    trained = {name: sizes[name] for name in _trained_parameters(graph, sizes)}
    trained_bytes = sum(trained.values())
    if accumulate:
        graph = _with_resident(graph, ACCUMULATED_GRADIENTS, trained_bytes)
    if optimizer is None:
        return graph
    chosen = optimizer_named(optimizer)
    _refuse_second_optimizer(graph)
    shaped = {name: (_shape(graph.values[name], size), size) for name, size in trained.items()}
    tables = {name for op in graph.forward if base_name(op.op) == "embedding" for name in op.inputs}
    state = sum(sum(chosen.state_sizes(*weight, name in tables)) for name, weight in shaped.items())
    graph = _with_resident(graph, OPTIMIZER_STATE, state)
    # The memory model keeps the last micro-batch's gradients to the end. In truth they have been added in and freed.
    temporaries = max(0, sum(chosen.temporary_sizes(list(shaped.values()))) - accumulate * trained_bytes)
    is_narrow = any(graph.values[name].dtype in ("bfloat16", "float16") for name in trained)
    # It takes no time, so that added time stays a share of the forward and backward passes.
    step = Op(
        OPTIMIZER_STEP,
        "optimizer_step",
        inputs=(*graph.gradients, OPTIMIZER_STATE),
        time_us=0.0,
        workspace_bytes=temporaries,
        effect=True,
        scope="optimizer",
        attrs={"has_16_bit_state": True} if is_narrow and chosen.has_state_in_parameter_type else {},
    )
    if graph.backward:
        return replace(graph, backward=(*graph.backward, step))
    return replace(graph, forward=(*graph.forward, step))


def optimizer_notes(graph: Graph) -> list[str]:
    """What a reader should know of the optimizer's memory in a graph that has been through this pass."""
    step = (graph.backward or graph.forward)[-1:]
    if not (step and step[0].name == OPTIMIZER_STEP and step[0].attrs.get("has_16_bit_state")):
        return []
    return ["The optimizer's state is taken to be in 16 bits, as the weights are. --master-weights makes both float32."]


def _shape(value: Value, size: int) -> tuple[int, ...]:
    """A parameter whose shape is not known counts as a vector of 16-bit numbers, which needs the most state."""
    fixed = tuple(dim for dim in value.shape or () if isinstance(dim, int) and dim >= 0)
    return fixed if fixed == value.shape else (size // 2,)


def _refuse_second_optimizer(graph: Graph) -> None:
    for op in graph.ops:
        if op.is_effect and base_name(op.op) in _UPDATE_TYPES:
            raise InputError(f"op {quote(op.name)} already runs an optimizer. Leave out --optimizer.")


def _trained_parameters(graph: Graph, sizes: Mapping[str, int]) -> list[str]:
    """A graph does not say whose gradient is whose, so they are paired by shape, and what is left by size."""
    parameters, gradients = list(dict.fromkeys(graph.parameters)), list(graph.gradients)
    keys: list[Callable[[str], Hashable]] = [lambda name: graph.values[name].shape or sizes[name], sizes.__getitem__]
    trained: list[str] = []
    for key in keys:
        paired, frozen = _split_by_match(parameters, gradients, key)
        gradients = _split_by_match(gradients, paired, key)[1]
        parameters = frozen
        trained += paired
    if not trained:
        raise InputError(
            "no parameter has a gradient of its size, so --optimizer and --accumulate "
            'have nothing to count. List the weights under "parameters" and their gradients under "gradients".'
        )
    return trained


def _split_by_match(
    names: list[str], partners: list[str], key: Callable[[str], Hashable]
) -> tuple[list[str], list[str]]:
    free = Counter(map(key, partners))
    matched: list[str] = []
    unmatched: list[str] = []
    for name in names:
        (matched if free[key(name)] > 0 else unmatched).append(name)
        free[key(name)] -= 1
    return matched, unmatched


def _with_resident(graph: Graph, name: str, size: int) -> Graph:
    if name in graph.values:
        raise InputError(f"the graph already has a value named {quote(name)}")
    return replace(graph, values={**graph.values, name: Value(bytes=size)}, inputs=(*graph.inputs, name))
