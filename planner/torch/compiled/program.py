"""A schedule as callables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...ir.schedule import Schedule
from .. import compat
from ..global_settings import GlobalSettings
from ..joint import ops, rewrite
from ..joint.graph import JointGraph
from .emit import OP_NAME, emit

Boxed = Callable[[list[Any]], Any]

aten = torch.ops.aten
# Half of a graph's ops are views. A tensor's method reaches the same kernel much sooner than `torch.ops` does.
VIEW_METHODS = {
    aten.detach.default: "detach",
    aten.expand.default: "expand",
    aten.permute.default: "permute",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
    aten.unsqueeze.default: "unsqueeze",
    # A kernel's result may have other strides than tracing said, and then cannot be viewed.
    aten.view.default: "reshape",
    compat.UNSAFE_VIEW: "reshape",
}


@dataclass(frozen=True)
class Program:
    """Each takes a list and empty it, so that the caller keeps no tensor alive."""

    forward: Boxed  # returns the outputs, then what is saved
    backward: Boxed  # takes what is saved, then the tangents
    # The same, for a backward that finds other global settings than forward had. It takes forward's first.
    backward_restoring: Boxed

    @staticmethod
    def of(joint: JointGraph, schedule: Schedule, watched: Collection[str], watch: Callable[..., Any]) -> Program:
        """The ops named in `watched` run as `watch(name, op, *args, **kwargs)`."""
        halves = emit(joint, schedule)
        for node in (node for half in halves for node in half.nodes if node.meta.get(OP_NAME) in watched):
            node.target = _watching(watch, node.meta[OP_NAME], node.target)
        root = joint.graph.owning_module
        forward, backward = _module(root, halves.forward), _module(root, halves.backward)
        restoring = functools.cache(lambda: _restoring(backward))
        return Program(forward.forward, backward.forward, lambda args: restoring()(args.pop(0), args))


def _watching(watch: Callable[..., Any], name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        return watch(name, op, *args, **kwargs)

    return watched


def _restoring(backward: fx.GraphModule) -> Callable[[GlobalSettings, list[Any]], Any]:
    """Only forward's ops get forward's settings. The gradients' own ops keep backward's, as they do in eager."""
    graph = rewrite.duplicate(backward)
    with graph.inserting_before():
        settings = graph.placeholder("settings")
    for node in graph.nodes:
        if node.op == "call_function" and node.meta.get(ops.OF_FORWARD):
            node.target, node.args = _under_settings(node.target), (settings, *node.args)
    return fx.GraphModule(backward, graph).forward  # type: ignore[no-any-return]


def _under_settings(op: Callable[..., Any]) -> Callable[..., Any]:
    def under_settings(settings: GlobalSettings, /, *args: Any, **kwargs: Any) -> Any:
        return settings.call(op, *args, **kwargs)

    return under_settings


def _module(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    for target, method in VIEW_METHODS.items():
        for node in graph.find_nodes(op="call_function", target=target):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method(method, node.args, node.kwargs))
            graph.erase_node(node)
    _take_one_list(graph)
    return fx.GraphModule(root, graph)


def _take_one_list(graph: fx.Graph) -> None:
    """Each input is popped from the list, so that its last use frees it."""
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before():
        given = graph.placeholder("given")
    for node in placeholders:
        with graph.inserting_after(given):
            node.replace_all_uses_with(graph.call_method("pop", (given,)))
        graph.erase_node(node)
