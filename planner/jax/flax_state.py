"""Flax NNX modules change their variables in place, but a traced call sees only copies of them.

So the call returns what it changed, and that is written to the caller's modules afterwards.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..support.errors import require
from .capture import FunctionCall


def with_module_as_argument(call: FunctionCall) -> FunctionCall:
    """For a function that is itself a module, or a method of one."""
    function = call.function
    if inspect.ismethod(function) and _is_node(function.__self__):
        return FunctionCall(function.__func__, (function.__self__, *call.args), call.kwargs)
    return FunctionCall(type(function).__call__, (function, *call.args), call.kwargs) if _is_node(function) else call


def has_state(call: FunctionCall) -> bool:
    return bool(_nodes(call.args, call.kwargs))


def returning_changes(call: FunctionCall, pack: Callable[[Any, Any], Any] = lambda *pair: pair) -> FunctionCall:
    """The call, whose result is now `pack(result, changes)`."""
    jax, nnx = require("jax", "jax"), sys.modules["flax.nnx"]

    def is_variable(leaf: Any) -> bool:
        return isinstance(leaf, nnx.Variable)

    def arrays_of(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    originals = jax.tree.leaves((call.args, call.kwargs), is_leaf=is_variable)

    @functools.wraps(call.function, updated=())
    def pure(*args: Any, **kwargs: Any) -> Any:
        copies, tree = jax.tree.flatten((args, kwargs), is_leaf=is_variable)
        first: dict[int, Any] = {}  # a variable that two modules share has become two
        pairs = zip(originals, copies, strict=True)
        args, kwargs = tree.unflatten([first.setdefault(id(a), b) if is_variable(a) else b for a, b in pairs])
        nodes = _nodes(args, kwargs)
        before = dict(nnx.to_flat_state(nnx.state(nnx.clone(nodes))))
        result = call.function(*args, **kwargs)
        after = nnx.to_flat_state(nnx.state(nodes))
        changed = [(path, item) for path, item in after if arrays_of(item) != arrays_of(before.get(path))]
        return pack(result, nnx.from_flat_state(changed))

    return FunctionCall(pure, call.args, call.kwargs)


def write_changes(call: FunctionCall, changes: Any) -> None:
    nodes = _nodes(call.args, call.kwargs)
    for position, state in changes.items():
        sys.modules["flax.nnx"].update(nodes[position], state)


def _is_node(leaf: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(leaf, nnx.Pytree | nnx.Variable)


def _nodes(args: Any, kwargs: Any) -> list[Any]:
    return list(filter(_is_node, require("jax", "jax").tree.leaves((args, kwargs), is_leaf=_is_node)))
