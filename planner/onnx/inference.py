"""Shape inference at given input sizes.

ONNX's own pass gives up where a shape is computed with Div, Where or Range, as exporters often do. So each node's
shapes come from ONNX's rule for it, and the small tensors that shapes are computed from are evaluated on the way.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..support.errors import at, require
from .external import MOST_ELEMENTS
from .functions import defining_model, domain_of
from .model import Model, Node, Subgraph, parse_model, walk
from .type_protos import known_sizes, sizes_of, tensor_type, unknowns

_FOLDED = """
    Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten Floor Gather Greater
    GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range Reciprocal ReduceMax ReduceMin
    ReduceProd ReduceSum Relu Reshape Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where
"""
_FOLDED_TYPES = frozenset(_FOLDED.split())
_SKIPPED_WORK = 1 / 32  # of passing over a node, in nodes inferred
# Beyond this much work, each loop's body is looked at once. Nested loops would otherwise multiply it without bound.
_MOST_WORK, _VISITS_OF_EACH = 50_000, 16

LastOperands = dict[Node, list[Any]]
# By op type, what gives the types of a node's results, by visiting its body as often as it needs.
LoopRules = Mapping[str, Callable[["Inference", Node], list[Any]]]


class Inference:
    def __init__(
        self, model: Model, declared: Callable[[str], Any], evaluators: dict[Node, Any], loop_rules: LoopRules
    ) -> None:
        """`declared` gives the type that the file states for a value, at these sizes."""
        self.onnx = require("onnx", "onnx")
        self.model, self.declared, self.evaluators = model, declared, evaluators
        self.loop_rules = loop_rules
        self.types: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        self.failures: dict[Node, str] = {}
        self.trusts_stated = True  # else only a value that no rule gives a type takes the file's
        self.work = 0.0  # in nodes inferred
        self.most_work = _MOST_WORK + _VISITS_OF_EACH * sum(1 for _ in walk(model.graph.nodes))
        self.visit(model.graph)

    def visit(
        self, graph: Subgraph, types: Sequence[Any] = (), arrays: Sequence[Any] = (), last: LastOperands | None = None
    ) -> None:
        """A loop gives `last`, so that a node whose operands are those of the trip before is passed over."""
        self.work += 1
        self.assign(graph.inputs, types, arrays)
        for name, tensor in graph.initializers.items():
            if name not in self.types:
                self.types[name] = tensor_type(tensor.data_type, tensor.dims)
                if prod(tensor.dims) <= MOST_ELEMENTS:
                    self.remember([name], lambda: [self.onnx.numpy_helper.to_array(tensor)])  # noqa: B023
        for node in graph.nodes:
            if last is not None and self.is_unchanged(node, last):
                self.work += _SKIPPED_WORK
                continue
            self.work += 1
            if node.bodies:
                with at(node.place):
                    self.control_flow(node)
            else:
                self.assign(node.outputs, self.infer(node))
                self.fold(node)

    def is_unchanged(self, node: Node, last: LastOperands) -> bool:
        operands = [known.get(name) for name in node.inputs if name for known in (self.types, self.arrays)]
        is_same = not node.bodies and node in last and all(map(operator.is_, operands, last[node]))
        last[node] = operands
        return is_same

    def assign(self, names: list[str], types: Sequence[Any], arrays: Sequence[Any] = ()) -> None:
        for index, name in enumerate(names):
            inferred = types[index] if index < len(types) else None
            is_enough = unknowns(inferred) == 0 or not (inferred is None or self.trusts_stated)
            type_ = inferred if is_enough else min(inferred, self.declared(name), key=unknowns)
            if name not in self.types or self.types[name] != type_:  # an equal one keeps its identity
                self.types[name] = type_
            self.arrays.pop(name, None)
            if name and index < len(arrays) and arrays[index] is not None:
                self.arrays[name] = arrays[index]

    def scalar(self, name: str) -> Any:
        """None unless the value is known, and is one number."""
        array = self.arrays.get(name) if name else None
        return array.item() if array is not None and array.size == 1 else None

    def infer(self, node: Node) -> list[Any]:
        proto, domain, opsets = node.proto, domain_of(node.proto), self.model.opsets_of(node)
        given = {own: name for own, name in zip(proto.input, node.inputs, strict=True) if name}
        if domain not in opsets or any(self.types[name] is None for name in given.values()):
            return []
        try:
            schema = self.onnx.defs.get_schema(node.type, opsets[domain], domain)
        except (self.onnx.defs.SchemaError, TypeError):
            return []
        types = {own: self.types[name] for own, name in given.items()}
        from_array = self.onnx.numpy_helper.from_array
        try:
            has_rule = schema.has_type_and_shape_inference_function
            if not has_rule and (definition := defining_model(schema, proto, opsets[domain], types)):
                return self.by_definition(node, parse_model(definition))
            arrays = {own: self.arrays[name] for own, name in given.items() if name in self.arrays}
            # Runtimes take a list of one for a Range's scalar, and ONNX's own function bodies rely on that.
            data = {own: from_array(each.squeeze() if node.type == "Range" else each) for own, each in arrays.items()}
            opset_ids = [self.onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
            found = self.onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opset_ids)
        except Exception as error:  # the library raises several unrelated types
            headline = str(error).strip().partition("\n")[0]
            self.failures[node] = f"{node.place}: {headline[:300]}"
            return []
        return [found.get(name) for name in proto.output]

    def by_definition(self, node: Node, definition: Model) -> list[Any]:
        """Some standard ops have no rule for their shapes, only a body. They stay one op."""
        inner = Inference(definition, definition.declared.get, {}, self.loop_rules)
        for failure in list(inner.failures.values())[:1]:
            self.failures[node] = f"{node.place}: in its definition, {failure}"
        return [inner.types.get(name) for name in node.proto.output]

    def control_flow(self, node: Node) -> None:
        if rule := self.loop_rules.get(node.type):
            self.assign(node.outputs, rule(self, node))
        else:
            self.branch(node)

    def branch(self, node: Node) -> None:
        known = self.scalar(node.inputs[0]) if node.type == "If" and node.inputs else None
        taken = [b for b in node.bodies if known is not None and b.role == ("then_branch" if known else "else_branch")]
        for body in node.bodies:
            failures = dict(self.failures)
            self.visit(body)
            if taken and body not in taken:  # it is often written for other shapes
                self.failures = failures
        bodies = (taken or node.bodies) if node.type == "If" else []
        branches = zip(*([self.types[name] for name in body.outputs] for body in bodies), strict=False)
        types = [max(each, key=lambda type_: prod(size or 1 for size in sizes_of(type_) or [])) for each in branches]
        self.assign(node.outputs, types, [self.arrays.get(name) for body in taken[:1] for name in body.outputs])

    def fold(self, node: Node) -> None:
        if node.type in ("Shape", "Size") and node.inputs:
            sizes = sizes_of(self.types.get(node.inputs[0]))
            self.remember(node.outputs, lambda: [np.array(_measured(node, sizes), np.int64)])
        elif node.type in _FOLDED_TYPES and all(name in self.arrays for name in node.inputs if name):
            shapes = [known_sizes(self.types[name]) for name in node.outputs]
            if all(sizes is not None and prod(size or 1 for size in sizes) <= MOST_ELEMENTS for sizes in shapes):
                self.remember(node.outputs, lambda: self.evaluate(node))

    def evaluate(self, node: Node) -> Any:
        if node not in self.evaluators:
            evaluator = require("onnx.reference", "onnx").ReferenceEvaluator
            helper, proto = self.onnx.helper, node.proto
            ends = [
                [helper.make_empty_tensor_value_info(n) for n in names if n] for names in (proto.input, proto.output)
            ]
            graph = helper.make_graph([proto], "node", *ends)
            self.evaluators[node] = evaluator(graph, opsets=self.model.opsets_of(node))
        feeds = {own: self.arrays[name] for own, name in zip(node.proto.input, node.inputs, strict=True) if name}
        return self.evaluators[node].run(None, feeds)

    def remember(self, names: list[str], compute: Callable[[], Any]) -> None:
        """A value that cannot be computed only leaves later shapes unknown."""
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            self.arrays.update(zip(names, map(np.asarray, compute()), strict=True))


def _measured(node: Node, sizes: Any) -> Any:
    return prod(sizes) if node.type == "Size" else sizes[node.attribute("start") : node.attribute("end")]
