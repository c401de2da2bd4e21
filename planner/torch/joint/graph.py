"""Turn the joint forward and backward graph that AOTAutograd hands to a partitioner into a graph document.

Ops are numbered by type (`mm`, `mm_1`). A value has its op's name, or `split.0`, `split.1` when there are several.
Nodes that only pick a result or work out a size are not ops.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...importing.documents import body_peak_bytes
from ...ir.amounts import largest, total
from ...support.documents import Document
from .. import compat
from ..compat import aot_autograd, boxed_nop
from . import ops, rewrite
from .dims import Dimensions
from .source_lines import source_lines

HOLDERS = ("", "_modules", "_parameters", "_buffers", "_orig_mod", "__self__", "__dict__")


@dataclass(frozen=True)
class JointGraph:
    document: Document
    nodes: dict[str, fx.Node]  # by op name
    graph: fx.Graph  # a rewritten copy of PyTorch's graph, which holds those nodes
    num_fwd_outputs: int
    unused_tangents: frozenset[int]  # by position, of the outputs that are taken to get no gradient
    dims: dict[str, Any]  # the sympy expression behind each dimension name


def read_joint(
    module: fx.GraphModule,
    num_fwd_outputs: int,
    parameters: Collection[int] | None = None,
    *,
    name: str = "model",
    input_names: Sequence[str] = (),
    symbol_names: Mapping[str, str] | None = None,
    unused: Collection[int] | None = None,
) -> JointGraph:
    """Convert `module`, which is left as it is.

    `parameters` are the positions of the weights and buffers among the inputs (a partitioner's
    `static_lifetime_input_indices`). `input_names` come from `input_names_of`. `symbol_names` renames symbols:
    `{"s77": "batch"}`. `unused` are the positions of the tangents that never come. By default, a model that returns
    a scalar is taken to get gradients through its scalars alone.
    """
    graph = rewrite.duplicate(module)
    with _without_new_guards(graph):
        unused = frozenset(rewrite.secondary_tangents(graph) if unused is None else unused)
        absent = [rewrite.tangents(graph)[position] for position in unused]
        rewrite.remove_dead_nodes(graph)
        if absent:
            rewrite.drop_tangents(graph, absent, num_fwd_outputs)
        rewrite.derive_sizes_from_inputs(graph)
        rewrite.detach_shape_readers(graph)
        forward = rewrite.forward_nodes(graph, num_fwd_outputs)
        rewrite.snapshot_written_inputs(graph, forward)
        rewrite.rename(graph, input_names)
        writer = _Writer(
            Dimensions({**rewrite.tangent_symbols(graph), **(symbol_names or {})}), source_lines(graph, forward)
        )
        document = {"version": 1, "name": name, **writer.roles(graph, num_fwd_outputs, set(parameters or ()), absent)}
        document |= writer.phases(graph, forward)
    document |= {"values": writer.values, "dims": writer.dimensions.examples}
    nodes = {node.name: node for node in graph.nodes if ops.is_op(node)}
    return JointGraph(document, nodes, graph, num_fwd_outputs, unused, writer.dimensions.meaning)


def value_name(node: fx.Node) -> str:
    return f"{value_name(node.args[0])}.{node.args[1]}" if ops.is_item(node) else str(node.name)


def scope(node: fx.Node) -> str | None:
    """The path of the module that the node, or the forward op it differentiates, ran in: `layers.3.mlp`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    return _dotted(str(list(stack.values())[-1][0])).partition(".")[2] or None


def input_names_of(captured: fx.GraphModule) -> list[str]:
    """Names for the inputs of the graph that Dynamo gives a backend: `input_ids`, `layers.0.weight`."""
    names = []
    for node in captured.graph.find_nodes(op="placeholder"):
        variable, _, path = _dotted(compat.source_name(node)).partition(".")
        names.append(path or variable)
    return names


def compile_joint(
    captured: fx.GraphModule,
    example_inputs: Sequence[Any],
    partition: Callable[..., Any],
    forward_compiler: Callable[..., Any] = boxed_nop,
    backward_compiler: Callable[..., Any] = boxed_nop,
    inference_compiler: Callable[..., Any] = boxed_nop,
) -> Any:
    """Trace backward and call `partition` with the joint graph. The importer and the backend share these settings."""
    return aot_autograd(
        fw_compiler=forward_compiler,
        bw_compiler=backward_compiler,
        inference_compiler=inference_compiler,
        partition_fn=partition,
        keep_inference_input_mutations=True,  # buffer updates become writes that a plan can respect
    )(captured, example_inputs)


def _dotted(source: str) -> str:
    """`self.layers.0.weight` for Dynamo's `L['self']._modules['layers']._modules['0']._parameters['weight']`."""
    source = re.sub(r"^L\['args'\]\[0\](?=[.\[])", "self", source)  # a decorated forward(*args, **kwargs)
    source = re.sub(r"^[LG](?=\[)|\[slice\([^)]*\)\]", "", source)
    source = re.sub(r"\[['\"]?([^\]'\"]*)['\"]?\]", r".\1", source)
    return ".".join(part for part in source.split(".") if part not in HOLDERS)


def _without_new_guards(graph: fx.Graph) -> contextlib.AbstractContextManager[Any]:
    """Looking at a symbolic size must not tie the compiled code to its present value."""
    for node in graph.nodes:
        shape_env = getattr(getattr(ops.result(node), "fake_mode", None), "shape_env", None)
        if shape_env is not None:
            return shape_env.suppress_guards()  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _names(nodes: Iterable[Any]) -> list[str]:
    found = (value_name(node) for node in nodes if isinstance(node, fx.Node) and not ops.is_metadata(node))
    return list(dict.fromkeys(found))


def _leaves(name: str, made: Any, holders: list[fx.Node]) -> Iterator[tuple[str, Any]]:
    """An op's results by value name. An absent one counts only if some node picks it up."""
    if isinstance(made, list | tuple | dict):
        items = [user for holder in holders for user in holder.users if ops.is_item(user)]
        for index, item in made.items() if isinstance(made, dict) else enumerate(made):
            yield from _leaves(f"{name}.{index}", item, [user for user in items if user.args[1] == index])
    elif made is not None or holders:
        yield name, made


class _Writer:
    def __init__(self, dimensions: Dimensions, sources: Mapping[fx.Node, str]) -> None:
        self.dimensions, self.sources = dimensions, sources
        self.values: dict[str, Document] = {}
        self.shape_sources: dict[fx.Node, list[str]] = {}

    def roles(self, graph: fx.Graph, num_fwd_outputs: int, parameters: set[int], unused: list[fx.Node]) -> Document:
        roles: Document = {"inputs": [], "parameters": [], "grad_outputs": []}
        for position, node in enumerate([*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]):
            if ops.is_metadata(node) or (node in unused and not node.users):
                continue
            self.values[node.name] = self.value(ops.result(node))
            is_parameter = position in parameters or node.op == "get_attr"
            role = "grad_outputs" if rewrite.is_tangent(node) else "parameters" if is_parameter else "inputs"
            roles[role].append(node.name)
        results = rewrite.results(graph)
        return roles | {"outputs": _names(results[:num_fwd_outputs]), "gradients": _names(results[num_fwd_outputs:])}

    def phases(self, graph: fx.Graph, forward: set[fx.Node]) -> Document:
        phases: Document = {"forward": [], "backward": []}
        overwritten = [graph.find_nodes(op="placeholder")[index] for index in rewrite.late_writes(graph)]
        for node in graph.nodes:
            if ops.is_metadata(node):
                sources = node.all_input_nodes
                through = [name for source in sources for name in self.shape_sources.get(source, [])]
                self.shape_sources[node] = list(dict.fromkeys(_names(sources) + through))
            elif ops.is_op(node):
                op = self.op(node)
                node.meta[ops.OF_FORWARD] = node in forward
                if any(ops.storage_owner(source) in overwritten for source in node.all_input_nodes):
                    op["effect"] = True  # it has to run in forward, before PyTorch overwrites the input
                phases["forward" if node in forward else "backward"].append(op)
        return phases

    def op(self, node: fx.Node) -> Document:
        inputs = _names(node.all_input_nodes)
        shapes = (name for source in node.all_input_nodes for name in self.shape_sources.get(source, []))
        random, flops = ops.is_random(node), ops.flops(node)
        op = {"name": node.name, "op": ops.op_type(node), "inputs": inputs, "outputs": self.outputs(node)}
        attrs = {"dim": ops.inner_axis(node), "source": self.sources.get(node)}
        optional = {
            "shape_inputs": [name for name in dict.fromkeys(shapes) if name not in inputs],
            "writes": _names(ops.written(node)),
            "flops": flops is not None and self.dimensions.spell(flops),
            "random": random,
            "replayable": random and ops.is_replayable(node),
            "effect": ops.is_effect(node) and not ops.written(node),
            "recompute": "never" if ops.runs_once(node) else None,
            "scope": scope(node),
            "attrs": {key: item for key, item in attrs.items() if item is not None},
        }
        return op | {key: value for key, value in (optional | self.body_costs(node)).items() if value}

    def body_costs(self, node: fx.Node) -> Document:
        """Those of the dearest branch of a `cond`, or of one turn of a loop."""
        if ops.short_name(node) in ops.SCORE_MATRICES:
            return {"workspace_bytes": self.dimensions.spell(ops.score_bytes(node))}
        peaks, flops = [], []
        for body in ops.bodies(node):
            inner = _Writer(self.dimensions, {})
            steps = [inner.op(step) for step in body.nodes if ops.is_op(step)]
            peaks.append(body_peak_bytes(steps, _names(rewrite.results(body)), inner.values))
            flops.append(total(step.get("flops", 0) for step in steps))
        return {"workspace_bytes": largest(peaks), "flops": largest(flops)} if peaks else {}

    def outputs(self, node: fx.Node) -> list[str]:
        named = dict(_leaves(node.name, ops.result(node), [node] if node.users else []))
        base = ops.aliased(node)
        for name, item in named.items():
            self.values[name] = self.value(item, value_name(base) if base is not None else None)
        return list(named)

    def value(self, made: Any, base: str | None = None) -> Document:
        if not isinstance(made, torch.Tensor):
            return {"bytes": 0}
        shape = [self.dimensions.spell(size) for size in made.shape]
        value: Document = {"shape": shape, "dtype": str(made.dtype).removeprefix("torch.")}
        return value | {"view_of": base} if base else value
