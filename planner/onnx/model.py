"""An ONNX model whose names are checked, and unique across its subgraphs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..ir.shapes import Dim
from ..support.errors import InputError, at, quote, require, suggest
from ..support.names import Names
from .functions import OPSET_KEY, domain_of, inline_functions


@dataclass(frozen=True)
class Tensor:
    shape: list[Dim]
    dtype: str
    is_zero: bool = False  # a constant that is known to be

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype


@dataclass(eq=False)
class Node:
    type: str
    proto: Any
    place: str
    inputs: list[str]  # "" for an absent one, as for outputs
    outputs: list[str]
    bodies: list[Subgraph] = field(default_factory=list)
    draws: bool = False  # a dropout was fused into it

    def attribute(self, name: str, default: Any = None) -> Any:
        found = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        return default if found is None else require("onnx", "onnx").helper.get_attribute_value(found)

    def metadata(self, key: str) -> str:
        return next((str(entry.value) for entry in self.proto.metadata_props if entry.key == key), "")


@dataclass(eq=False)
class Subgraph:
    role: str  # the attribute that holds it
    inputs: list[str]
    initializers: dict[str, Any]
    nodes: list[Node]
    outputs: list[str]


@dataclass(frozen=True)
class Model:
    graph: Subgraph
    opsets: dict[str, int]
    declared: dict[str, Any]  # the types that the file states

    def opsets_of(self, node: Node) -> dict[str, int]:
        version = node.metadata(OPSET_KEY)
        return self.opsets | {domain_of(node.proto): int(version)} if version.isdecimal() else self.opsets


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def values_in(graph: Subgraph) -> list[str]:
    """Those that it takes or makes, at any depth."""
    inner = (name for node in graph.nodes for body in node.bodies for name in values_in(body))
    return [*graph.inputs, *(name for node in graph.nodes for name in node.outputs if name), *inner]


def parse_model(proto: Any) -> Model:
    if proto.functions:
        proto = inline_functions(proto)
    parser = _Parser()
    graph = parser.subgraph(proto.graph, "graph", ChainMap())
    if not graph.outputs:
        raise InputError("the model has no outputs")
    opsets = {_text(domain_of(opset)): opset.version for opset in proto.opset_import}
    if not opsets:
        raise InputError("the model names no opset; it may have been cut short")
    return Model(graph, opsets, parser.declared)


class _Parser:
    def __init__(self) -> None:
        self.names = Names()
        self.declared: dict[str, Any] = {}

    def subgraph(self, proto: Any, role: str, outer: ChainMap[str, str]) -> Subgraph:
        scope = outer.new_child()
        tensors = [*proto.initializer, *map(_dense_header, proto.sparse_initializer)]
        initializers = {self.define(tensor.name, scope): tensor for tensor in tensors}
        inputs = [self.define(value.name, scope) for value in proto.input if value.name not in scope.maps[0]]
        nodes = [self.node(node, index, scope) for index, node in enumerate(proto.node)]
        for value in (*proto.value_info, *proto.output, *proto.input):
            if value.name in scope.maps[0]:
                self.declared[scope[value.name]] = value.type
        with at("outputs"):
            outputs = [_find(value.name, scope) for value in proto.output]
        return Subgraph(role, inputs, initializers, nodes, outputs)

    def node(self, proto: Any, index: int, scope: ChainMap[str, str]) -> Node:
        place = f"node {index} ({_text(proto.name or proto.op_type)[:80]})"
        with at(place):
            if not _text(proto.op_type):
                raise InputError("it has no op type")
            inputs = [name and _find(name, scope) for name in proto.input]
            bodies = [self.subgraph(a.g, _text(a.name), scope) for a in proto.attribute if a.HasField("g")]
            if proto.op_type in ("Loop", "Scan") and len(bodies) != 1:
                raise InputError(f"it must have one body, not {len(bodies)}")
            outputs = [name and self.define(name, scope) for name in proto.output]
        return Node(proto.op_type, proto, place, inputs, outputs, bodies)

    def define(self, name: str, scope: ChainMap[str, str]) -> str:
        if not _text(name):
            raise InputError("an input or initializer has no name")
        if name in scope.maps[0]:
            raise InputError(f"{quote(name)} is defined twice")
        scope[name] = self.names.take(name)
        return scope[name]


def _find(name: str, scope: ChainMap[str, str]) -> str:
    if _text(name) not in scope:
        raise InputError(
            f"{quote(name)} is not an input, an initializer or an earlier node's output.{suggest(name, scope)}"
        )
    return scope[name]


def _text(name: str | bytes) -> str:
    """protobuf hands over bytes where a string is not UTF-8."""
    if isinstance(name, bytes):
        raise InputError(f"the name {name[:80]!r} is not UTF-8; the file is damaged")
    return name


def _dense_header(sparse: Any) -> Any:
    tensor_proto = require("onnx", "onnx").TensorProto
    return tensor_proto(name=_text(sparse.values.name), data_type=sparse.values.data_type, dims=sparse.dims)
