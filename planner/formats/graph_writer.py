"""From a Graph to its document, its file and its content hash."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..ir.graph import Graph, Op, Value
from ..ir.shapes import evaluate
from .graph_file import ROLES, VERSION

_OP_FLAGS_AND_LISTS = (
    *("inputs", "outputs", "shape_inputs", "writes"),
    *("workspace_bytes", "random", "replayable", "effect", "recompute", "scope"),
)


def graph_document(graph: Graph) -> dict[str, Any]:
    """The graph in the file format's plainest spelling."""
    document: dict[str, Any] = {"version": VERSION, "name": graph.name}
    document |= {key: dict(items) for key, items in (("dims", graph.dims), ("meta", graph.meta)) if items}
    document["values"] = {name: _value(value) for name, value in graph.values.items()}
    document |= {role: list(getattr(graph, role)) for role in ROLES}
    document["forward"] = _ops(graph.forward)
    if graph.backward is not None:
        document["backward"] = _ops(graph.backward)
    return document


def graph_text(graph: Graph) -> str:
    """The file, with one value or op a line."""
    parts = []
    for key, item in graph_document(graph).items():
        if key == "values" and item:
            text = _lines("{", (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in item.items()), "}")
        elif key in ("forward", "backward") and item:
            text = _lines("[", map(json.dumps, item), "]")
        else:
            text = json.dumps(item)
        parts.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def content_hash(graph: Graph) -> str:
    """Plan files carry this hash, so what goes into it must not change between releases."""
    document = graph_document(_without_sources(_with_default_dims(graph) if graph.dims else graph))
    content = {key: item for key, item in document.items() if key not in ("version", "name", "meta", "dims")}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _without_sources(graph: Graph) -> Graph:
    """So that a plan outlives a renamed file or an added comment."""

    def bare(op: Op) -> Op:
        if not (op.source or op.blocks):
            return op
        attrs = {key: item for key, item in op.attrs.items() if not (key == "source" and op.source)}
        blocks = tuple(replace(block, ops=tuple(map(bare, block.ops))) for block in op.blocks)
        return replace(op, attrs=attrs, blocks=blocks)

    backward = graph.backward and tuple(map(bare, graph.backward))
    return replace(graph, forward=tuple(map(bare, graph.forward)), backward=backward)


def _with_default_dims(graph: Graph) -> Graph:
    """So that a model captured with named dimensions, and again with fixed ones, is the same graph."""

    def bound(amount: Any) -> Any:
        size = evaluate(amount, graph.dims) if isinstance(amount, str) else None
        return amount if size is None else size

    def bound_ops(ops: tuple[Op, ...]) -> tuple[Op, ...]:
        return tuple(
            replace(
                op,
                flops=bound(op.flops),
                workspace_bytes=bound(op.workspace_bytes),
                blocks=tuple(replace(block, ops=bound_ops(block.ops)) for block in op.blocks),
            )
            for op in ops
        )

    values = {name: replace(v, shape=v.shape and tuple(map(bound, v.shape))) for name, v in graph.values.items()}
    backward = graph.backward and bound_ops(graph.backward)
    return replace(graph, values=values, forward=bound_ops(graph.forward), backward=backward)


def _flops(amount: float | str) -> int | str:
    return amount if isinstance(amount, str) else int(float(amount))


def _plainest(item: Any) -> Any:
    """With 1.0 as 1, since a pass through jq or JavaScript does that, and must not change the hash."""
    if isinstance(item, dict):
        return {key: _plainest(child) for key, child in item.items()}
    if isinstance(item, list | tuple):
        return [*map(_plainest, item)]
    return int(item) if isinstance(item, float) and item.is_integer() and abs(item) <= 2**53 else item


def _lines(opening: str, rows: Iterable[str], closing: str) -> str:
    return f"{opening}\n    " + ",\n    ".join(rows) + f"\n  {closing}"


def _value(value: Value) -> dict[str, Any]:
    entry: dict[str, Any] = {} if value.shape is None else {"shape": list(value.shape)}
    for key, item in (("dtype", value.dtype), ("view_of", value.view_of), ("bytes", value.bytes)):
        if item is not None:
            entry[key] = item
    if not value.initialized:
        entry["initialized"] = False
    return entry


def _ops(ops: Iterable[Op]) -> list[dict[str, Any]]:
    return [_op(op) for op in ops]


def _op(op: Op) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": op.name, "op": op.op}
    for key in _OP_FLAGS_AND_LISTS:
        if item := getattr(op, key):
            entry[key] = list(item) if type(item) is tuple else item
    if op.time_us is not None:
        entry["time_us"] = float(op.time_us)
    if op.flops is not None:
        entry["flops"] = _flops(op.flops)
    if op.attrs:
        entry["attrs"] = _plainest(dict(op.attrs))
    if op.blocks:
        entry["blocks"] = [{"ops": _ops(block.ops), "outputs": list(block.outputs)} for block in op.blocks]
    return entry
