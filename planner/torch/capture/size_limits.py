"""The largest size of each named dimension that a model can run, as read from its symbolic trace.

Two things end a trace's validity. A guard, such as `seq <= 512`, is an assertion or a slice of a table that runs out,
or only a branch: tracing past it tells which. A position that indexes a table leaves no guard, as PyTorch checks it
only on real numbers, so the range of each index is worked out here.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch

from ...support.documents import Document

NO_BOUNDS: Document = {"guards": {}, "indexes": {}}

_LARGEST = 2**24  # guards above this are about the width of an index, and no model's own
_MOST_BRANCHES = 4
# These give the numbers of their first operand.
_SAME_NUMBERS = frozenset(
    {"_to_copy", "_unsafe_view", "alias", "clone", "detach", "expand", "permute", "repeat", "reshape"}
    | {"squeeze", "t", "transpose", "unsqueeze", "view"}
)


class Span(NamedTuple):
    """The least and the most of a tensor's elements, as expressions."""

    low: Any
    high: Any


_MASK = Span(sympy.S.Zero, sympy.S.One)


def trace_bounds(graph: torch.fx.Graph, symbols: Mapping[str, str], sizes: Mapping[str, int]) -> Document:
    """For each name, the last size at which all of the trace's `guards` hold, and all of its `indexes` are in range."""
    fakes = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    shape_env = next((fake.fake_mode.shape_env for fake in fakes if hasattr(fake, "fake_mode")), None)
    if shape_env is None or not symbols:
        return NO_BOUNDS
    guards = (guard.expr for guard in shape_env.guards if _may_be_a_limit(guard))
    return {
        "guards": _last_sizes(map(shape_env.replace, guards), symbols, sizes),
        "indexes": _last_sizes(_index_conditions(graph), symbols, dict.fromkeys(sizes, 1)),
    }


def largest_size(name: str, size: int, bounds: Document, bounds_at: Callable[[int], Document | None]) -> int | None:
    """`bounds` are those of the trace at `size`. `bounds_at` traces another size, and gives None if the model fails."""
    for _ in range(_MOST_BRANCHES):
        guard, index = (bounds[kind].get(name) for kind in ("guards", "indexes"))
        if guard is None or (index is not None and index < guard):
            return index  # type: ignore[no-any-return]
        # A multiple of the example's size also meets whatever must divide it.
        if (beyond := bounds_at((guard // size + 1) * size)) is None:
            return guard  # type: ignore[no-any-return]
        bounds = beyond
    return None


def _may_be_a_limit(guard: Any) -> bool:
    """Not worth another trace are what must divide a size, and PyTorch's choice of a convolution's kernel."""
    has_remainder = any(type(part).__name__.endswith("Mod") for part in guard.expr.atoms(sympy.Function))
    return not (has_remainder or str(guard.sloc).endswith(" in conv)"))


def _last_sizes(conditions: Iterable[Any], symbols: Mapping[str, str], first: Mapping[str, int]) -> dict[str, int]:
    """Of the conditions on one name alone that hold at its `first` size, and fail at the largest."""
    found: dict[str, int] = {}
    for condition in set(conditions):
        names = {symbols.get(symbol.name, "") for symbol in condition.free_symbols}
        if len(names) != 1 or (name := names.pop()) not in first:
            continue
        fails = partial(_fails, condition)
        if fails(_LARGEST) and not fails(first[name]):
            last = bisect_left(range(_LARGEST), True, first[name], key=fails) - 1
            found[name] = min(last, found.get(name, last))
    return found


def _fails(condition: Any, size: int) -> bool:
    try:
        return condition.xreplace(dict.fromkeys(condition.free_symbols, sympy.Integer(size))) is sympy.false
    except (
        ZeroDivisionError,
        AssertionError,
    ):  # a size so small that a divisor is 0, or a remainder's operand negative
        return False


def _index_conditions(graph: torch.fx.Graph) -> Iterator[Any]:
    span_of = cache(lambda operand: _span(operand, span_of))
    for node in graph.nodes:
        if (name := _name(node)) == "embedding":
            lookups = [(0, node.args[1])]
        elif name in ("gather", "index_select"):
            lookups = [node.args[1:3]]
        else:
            lookups = list(enumerate(node.args[1])) if name == "index" else []
        for axis, index in lookups:
            if index is not None and index.meta["val"].dtype is not torch.bool and (span := span_of(index)):
                yield span.high < _shape(node.args[0])[axis]


def _span(operand: Any, span_of: Callable[[Any], Span | None]) -> Span | None:
    """None where the numbers depend on data, or come from an op that may bound them, such as `clamp`."""
    value = operand.meta.get("val") if isinstance(operand, torch.fx.Node) else operand
    if isinstance(value, int | torch.SymInt):
        return Span(_expression(value), _expression(value))
    if not isinstance(value, torch.Tensor):
        return None
    name, args = _name(operand), operand.args
    if name in _SAME_NUMBERS or (name == "slice" and _shape(operand) == _shape(args[0])):
        return span_of(args[0])
    if name == "arange":
        start, step = span_of(args[0] if len(args) > 1 else 0), args[2] if len(args) > 2 else 1
        is_rising = isinstance(step, int) and step > 0
        return Span(start.low, start.low + step * (_shape(operand)[0] - 1)) if start and is_rising else None
    if name in ("ones", "ones_like", "new_ones"):
        return span_of(1)
    if name == "ne":  # as in `ids != pad`
        return _MASK
    if name == "cumsum":
        # An input that is summed up into positions is such a mask too.
        each = _MASK if _is_input(args[0]) else span_of(args[0])
        return each and Span(each.low, each.high * _shape(operand)[args[1]])
    if name in ("add", "sub", "mul") and len(args) == 2 and not operand.kwargs:
        left, right = map(span_of, args)
        return left and right and _combined(name, left, right)
    return None


def _combined(name: str, left: Span, right: Span) -> Span | None:
    if name == "mul":
        is_rising = left.low.is_nonnegative and right.low.is_nonnegative
        return Span(left.low * right.low, left.high * right.high) if is_rising else None
    if name == "sub":
        right = Span(-right.high, -right.low)
    return Span(left.low + right.low, left.high + right.high)


def _is_input(operand: Any) -> bool:
    while _name(operand) in _SAME_NUMBERS:
        operand = operand.args[0]
    return getattr(operand, "op", None) == "placeholder" and isinstance(operand.meta.get("val"), torch.Tensor)


def _name(node: Any) -> str:
    """Of an ATen op, and "" for anything else."""
    return getattr(getattr(getattr(node, "target", None), "overloadpacket", None), "__name__", "")


def _shape(node: Any) -> list[Any]:
    return [_expression(length) for length in node.meta["val"].shape or (1,)]


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)
