"""Writes default scratch memory into an imported graph. Which ops get any, and how much, is in cost/workspace.py."""

from __future__ import annotations

from typing import Any

from ..cost.workspace import default_workspace, has_default_workspace
from ..formats.graph_file import parse_graph
from ..ir.graph import Graph, Value
from ..support.documents import Document


def add_default_workspace(document: Document) -> Document:
    """Give each op that states no workspace its default, in place. Returns the document."""
    values, dims = document["values"], document.get("dims") or {}
    for op in (*document.get("forward", ()), *(document.get("backward") or ())):
        if "workspace_bytes" in op or not has_default_workspace(op["op"]):
            continue
        operands, results = (
            [
                Value(tuple(values[name]["shape"]), values[name]["dtype"])
                for name in names
                if _has_shape(values.get(name))
            ]
            for names in ([*op.get("inputs", ()), *op.get("shape_inputs", ())], op.get("outputs", ()))
        )
        if size := default_workspace(op["op"], operands, results, dims):
            op["workspace_bytes"] = size
    return document


def _has_shape(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("shape")) and "dtype" in value


def imported_graph(document: dict[str, Any]) -> Graph:
    """The graph that `recompute import` writes for this document, so that a plan for either fits both."""
    return parse_graph(add_default_workspace(document), document["name"])
