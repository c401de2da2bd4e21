"""Reading, making and comparing ONNX's TypeProto. None stands for a type of which nothing is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import inf, prod
from typing import Any

from ..support.errors import require

Sizes = list[int | None]


def sizes_of(type_: Any) -> Sizes | None:
    """None if even the rank is unknown."""
    if type_ is None or not type_.tensor_type.HasField("shape"):
        return None
    dims = type_.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims]


def known_sizes(type_: Any) -> list[int] | None:
    """None unless all are known."""
    sizes = sizes_of(type_)
    return None if sizes is None or None in sizes else [size or 0 for size in sizes]


def tensor_type(element: int, sizes: Iterable[int | None] | None) -> Any:
    return require("onnx", "onnx").helper.make_tensor_type_proto(element, None if sizes is None else list(sizes))


def resized(type_: Any, change: Callable[[Sizes], Iterable[int | None]]) -> Any:
    sizes = sizes_of(type_)
    return type_ if sizes is None else tensor_type(type_.tensor_type.elem_type, change(sizes))


def unknowns(type_: Any) -> float:
    if type_ is None:
        return inf
    if type_.HasField("sequence_type"):
        return unknowns(type_.sequence_type.elem_type)
    sizes = sizes_of(type_)
    return 1e9 if sizes is None else sizes.count(None)


def larger(one: Any, other: Any) -> Any:
    """Unless both are known, it is what they have in common."""
    if one is other:
        return one
    first, second = known_sizes(one), known_sizes(other)
    if first is None or second is None:
        return common(one, other)
    return one if prod(first) >= prod(second) else other


def common(earlier: Any, later: Any) -> Any:
    """A type that holds for both. ONNX's rules already give a sequence the type that holds for all its items."""
    if earlier is None or not earlier.HasField("tensor_type"):
        return later if later is not None and not later.HasField("tensor_type") else earlier
    first, second = sizes_of(earlier), sizes_of(later)
    if first is None or second is None or len(first) != len(second):
        return tensor_type(earlier.tensor_type.elem_type, None)
    return resized(earlier, lambda _: (a if a == b else None for a, b in zip(first, second, strict=True)))
