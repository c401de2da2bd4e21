"""Gives every dimension as an expression over the inputs' named dimensions.

Shapes are inferred at a few sizes, and each dimension gets the product or sum that fits them all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import product
from math import lcm, prod
from typing import Any

from ..importing.documents import dimension_name, identifier
from ..ir.dtypes import canonical_dtype
from ..ir.shapes import Dim, evaluate, names_in
from ..support import limits
from ..support.errors import InputError, quote, require
from .inference import Inference, LoopRules
from .loops import loop_results
from .model import Model, Node, Tensor
from .scans import scan_results
from .type_protos import sizes_of, tensor_type

# Multiples of 32 pass through an image model's strides with no remainder; small sizes fit a short table of positions.
_PROBE_UNITS = (32, 2)
_MOST_NAMES = 64
_LOOP_RULES: LoopRules = {"Loop": loop_results, "Scan": scan_results}

Binding = dict[str, int]


def infer_tensors(model: Model) -> dict[str, Tensor]:
    stated = _StatedShapes(model)
    evaluators: dict[Node, Any] = {}

    def infer_at(probe: Binding, leaders: dict[str, str]) -> Inference:
        binding = {name: probe[leader] for name, leader in leaders.items()}
        return Inference(model, partial(stated.type_at, binding), evaluators, _LOOP_RULES)

    attempts = []
    # Exporters often give each input its own names for dimensions that the model needs to be equal.
    for leaders, unit in product(({name: name for name in stated.names}, stated.leaders), _PROBE_UNITS):
        probes = _probes(list(dict.fromkeys(leaders.values())), unit)
        runs = [infer_at(probe, leaders) for probe in probes]
        attempts.append((sum(len(run.failures) for run in runs) / len(runs), probes, runs))
        if not attempts[-1][0] or not stated.names:
            break
    _, probes, runs = min(attempts, key=lambda attempt: attempt[0])
    if runs[0].failures and not stated.names:
        raise InputError(f"{next(iter(runs[0].failures.values()))} (found by ONNX's shape inference)")
    return {name: _tensor(name, probes, runs) for name in runs[0].types if name}


class _StatedShapes:
    """The shapes that the file states, in a graph file's spelling."""

    def __init__(self, model: Model) -> None:
        self.declared = model.declared
        self.inputs = set(model.graph.inputs)
        labels = {dim.dim_param for name in self.inputs for dim in self.declared[name].tensor_type.shape.dim}
        self.known = {label for label in labels if isinstance(label, str) and label.isidentifier()}
        for name in model.graph.inputs:
            if self.declared[name].HasField("tensor_type") and sizes_of(self.declared[name]) is None:
                raise InputError(f"input {quote(name)} has no shape. Export the model with the shapes of its inputs.")
        dims = [dim for name in model.graph.inputs for dim in self.shape(name)]
        self.names = list(dict.fromkeys(n for dim in dims if isinstance(dim, str) for n in names_in(dim)))
        if len(self.names) > _MOST_NAMES:
            raise InputError(f"its inputs have more than {_MOST_NAMES} dynamic dimensions. Give equal ones one name.")
        self.leaders = {name: name for name in self.names}  # the first name on the same axis of any input
        first_on_axis: dict[int, str] = {}
        for axis, dim in (pair for name in model.graph.inputs for pair in enumerate(self.shape(name))):
            if isinstance(dim, str) and dim in self.leaders:
                self.leaders[dim] = first_on_axis.setdefault(axis, self.leaders[dim])

    def shape(self, name: str) -> list[Dim]:
        dims = enumerate(self.declared[name].tensor_type.shape.dim)
        return [self.dimension(dim, name, axis) for axis, dim in dims]

    def dimension(self, dim: Any, name: str, axis: int) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        label = dim.dim_param if isinstance(dim.dim_param, str) else ""
        with contextlib.suppress(InputError):
            if names_in(label) and self.known.issuperset(names_in(label)):
                return label
        if name in self.inputs:
            return identifier(label) if label.strip("?-1") else dimension_name(name, axis)
        return identifier(label) if label and identifier(label) in self.names else None

    def type_at(self, binding: Binding, name: str) -> Any:
        type_: Any = self.declared.get(name)
        if sizes_of(type_) is None:
            return type_ if type_ is not None and type_.WhichOneof("value") else None
        sizes = [evaluate(dim, binding) if isinstance(dim, str) else dim for dim in self.shape(name)]
        sizes = [size if size is not None and 0 <= size < 2**63 else None for size in sizes]
        return tensor_type(type_.tensor_type.elem_type, sizes)


def _probes(names: list[str], unit: int) -> list[Binding]:
    """A base, the base with each name doubled in turn, and one more to check the fit."""
    base = {name: unit * (2 + index) for index, name in enumerate(names)}
    if not names:
        return [base]
    check = {name: size + unit * (1 + 2 * (index % 2)) for index, (name, size) in enumerate(base.items())}
    return [base, *(base | {name: 2 * base[name]} for name in names), check]


def _tensor(name: str, probes: list[Binding], runs: list[Inference]) -> Tensor:
    types = [run.types[name] for run in runs]
    shapes = [sizes_of(type_) for type_ in types]
    ranked = [shape for shape in shapes if shape is not None and len(shape) == len(shapes[0] or ())]
    dtype = _dtype(name, 0 if types[0] is None else types[0].tensor_type.elem_type)
    if len(ranked) < len(shapes) or len(ranked[0]) > limits.RANK:
        return Tensor([None], dtype)
    is_zero = all(name in run.arrays and not run.arrays[name].any() for run in runs)
    return Tensor([_fit(probes, sizes) for sizes in zip(*ranked, strict=True)], dtype, is_zero)


def _dtype(name: str, element: int) -> str:
    data_type = require("onnx", "onnx").TensorProto.DataType
    if element not in data_type.values():
        raise InputError(f"{quote(name)} has the element type {element}, which this release of onnx does not know")
    spelled = data_type.Name(element)
    return "float32" if spelled == "UNDEFINED" else canonical_dtype(spelled)


def _fit(probes: list[Binding], observed: Sequence[int | None]) -> Dim:
    sizes = [size for size in observed if size is not None]
    if len(sizes) < len(observed):
        return None
    if len(set(sizes)) == 1:
        return sizes[0]
    for expression in _candidates(probes[0], sizes):
        with contextlib.suppress(InputError):
            if [evaluate(expression, probe) for probe in probes] == sizes:
                return expression
    return None


def _candidates(base: Binding, sizes: list[int]) -> Iterator[str]:
    size, doubled = sizes[0], dict(zip(base, sizes[1:], strict=False))
    factors = [name for name in base for power in (1, 2) if doubled[name] >= size * 2**power]
    yield _spelled({"*".join(factors): Fraction(size, prod(base[name] for name in factors))})
    slopes = {name: Fraction(doubled[name] - size, base[name]) for name in base}
    yield _spelled(slopes | {"": size - sum((slopes[name] * base[name] for name in base), Fraction())})


def _spelled(terms: dict[str, Fraction]) -> str:
    """A sum of terms with these coefficients, over a common denominator."""
    denominator = lcm(*(coefficient.denominator for coefficient in terms.values()))
    whole = {term: int(coefficient * denominator) for term, coefficient in terms.items() if coefficient}
    parts = [term if number == 1 and term else f"{number}*{term}".rstrip("*") for term, number in whole.items()]
    numerator = "+".join(parts).replace("+-", "-")
    if denominator == 1:
        return numerator
    return f"({numerator})//{denominator}" if len(parts) > 1 else f"{numerator}//{denominator}"
