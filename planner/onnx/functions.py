"""Inlines a model's local functions. ONNX's inliner does the work, once they are in the form that it takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..support import limits
from ..support.errors import InputError, quote, require

OPSET_KEY = "recompute.opset"  # in an inlined node's metadata: its domain's version in the function that it is from
_FILLED = ", with its defaults"

FunctionId = tuple[str, str, str]


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def inline_functions(model: Any) -> Any:
    """The model is used up."""
    onnx = require("onnx", "onnx")
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    _check_calls(model.graph, functions)
    for function in functions.values():
        _move_opsets_to_nodes(function)
        _give_outputs_makers(function)
    # The inliner ignores defaults, and a call inside a function shows which attributes it lacks only once it is
    # inlined. So a function with defaults gets another name, which a call takes when its defaults are filled in.
    for function in functions.values():
        function.name += _FILLED * bool(function.attribute_proto)
    prepared = onnx.ModelProto(functions=functions.values())
    while calls := [node for node in _nodes(model.graph.node) if _callee(node) in functions]:
        for call in calls:
            function, given = functions[_callee(call)], {attribute.name for attribute in call.attribute}
            call.attribute.extend(default for default in function.attribute_proto if default.name not in given)
            call.domain, call.op_type = function.domain, function.name
        del model.functions[:]
        model.functions.extend(prepared.functions)
        try:
            model = require("onnx.inliner", "onnx").inline_local_functions(model)
        except Exception as error:  # the library raises several unrelated types
            raise InputError(f"its local functions cannot be inlined: {error}") from None
    return model


def defining_model(schema: Any, node: Any, version: int, types: dict[str, Any]) -> Any:
    """A model that calls the function by which ONNX defines the node's op, or None if it has none."""
    onnx = require("onnx", "onnx")
    if fixed := [each for each in schema.function_opset_versions if each <= version]:
        body = schema.get_function_with_opset_version(max(fixed))
    elif adapting := [each for each in schema.context_dependent_function_opset_versions if each <= version]:
        operands = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        body = schema.get_context_dependent_function_with_opset_version(
            max(adapting), node.SerializeToString(), operands
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    function.domain = "definition"
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    call = onnx.NodeProto(
        op_type=function.name, domain=function.domain, input=node.input, output=node.output, attribute=node.attribute
    )
    inputs = [onnx.helper.make_value_info(name, type_) for name, type_ in types.items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = onnx.helper.make_graph([call], "definition", inputs, outputs)
    return onnx.helper.make_model(graph, functions=[function], opset_imports=function.opset_import)


def _callee(node: Any) -> FunctionId:
    return domain_of(node), node.op_type, node.overload


def _nodes(nodes: Iterable[Any], attributes: Iterable[Any] = ()) -> Iterator[Any]:
    for node in nodes:
        yield node
        yield from _nodes((), node.attribute)
    for attribute in attributes:
        for graph in (attribute.g, *attribute.graphs):
            yield from _nodes(graph.node)


def _check_calls(graph: Any, functions: dict[FunctionId, Any]) -> None:
    """Inlining must end, and a few functions that call each other twice would fill the memory."""
    bodies = {key: list(_nodes(function.node, function.attribute_proto)) for key, function in functions.items()}
    callees = {key: [_callee(node) for node in body if _callee(node) in functions] for key, body in bodies.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        raise InputError(f"the local function {quote(error.args[1][0][1])} calls itself") from None
    sizes: dict[FunctionId, int] = {}
    depths: dict[FunctionId, int] = {}

    def inlined_size(nodes: Iterable[Any]) -> int:
        size = 0
        for node in nodes:
            size += sizes.get(_callee(node), 1)
            function = functions.get(_callee(node))
            if function is not None and (len(node.input) > len(function.input) or node.output[len(function.output) :]):
                raise InputError(
                    f"the local function {quote(function.name)} takes {len(function.input)} values and gives "
                    f"{len(function.output)}, but is called with {len(node.input)} and {len(node.output)}"
                )
        return size

    for key in order:
        if not isinstance(key[1], str):
            raise InputError("the name of a local function is not UTF-8; the file is damaged")
        sizes[key] = max(1, inlined_size(bodies[key]))
        depths[key] = 1 + max(map(depths.__getitem__, callees[key]), default=0)
    if max(depths.values()) > limits.NESTING:
        raise InputError(f"its local functions call each other more than {limits.NESTING} deep")
    if inlined_size(_nodes(graph.node)) > limits.OPS:
        raise InputError(f"with its local functions inlined, it has more than the limit of {limits.OPS:,} ops")


def _move_opsets_to_nodes(function: Any) -> None:
    """The inliner passes over a function of another opset, and ONNX's converter lacks many ops."""
    versions = {domain_of(opset): opset.version for opset in function.opset_import}
    for node in _nodes(function.node, function.attribute_proto):
        if domain_of(node) in versions:
            node.metadata_props.add(key=OPSET_KEY, value=str(versions[domain_of(node)]))
    del function.opset_import[:]


def _give_outputs_makers(function: Any) -> None:
    """The inliner loses an output that is one of the inputs."""
    for position, name in enumerate(function.output):
        if name in function.input and isinstance(name, str):
            function.output[position] = f"{name}.returned.{position}"
            function.node.add(op_type="Identity", input=[name], output=[function.output[position]])
