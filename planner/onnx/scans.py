"""The types that a Scan gives. Its directions only reorder the slices, and its state keeps its shape."""

from __future__ import annotations

from typing import Any

from ..support.errors import InputError
from .inference import Inference
from .model import Node
from .type_protos import Sizes, resized, sizes_of

_LAST_BATCHED_OPSET = 8  # its first input gives the lengths, and the others have the batch as their first axis


def scan_results(inference: Inference, node: Node) -> list[Any]:
    is_batched = inference.model.opsets_of(node).get("", 0) == _LAST_BATCHED_OPSET
    operands = [inference.types.get(name) for name in node.inputs[is_batched:]]
    if not is_batched:
        return _unbatched(inference, node, operands)
    batch = next((sizes[0] for sizes in map(sizes_of, operands) if sizes), None)
    results = _unbatched(inference, node, [resized(type_, lambda sizes: sizes[1:]) for type_ in operands])
    return [resized(type_, lambda sizes: [batch, *sizes]) for type_ in results]


def _unbatched(inference: Inference, node: Node, operands: list[Any]) -> list[Any]:
    body, scanned = node.bodies[0], node.attribute("num_scan_inputs")
    if not isinstance(scanned, int) or not 0 < scanned <= len(operands):
        raise InputError(f'"num_scan_inputs" must be a number from 1 to {len(operands)}')
    states = len(operands) - scanned
    if len(body.inputs) != len(operands) or len(body.outputs) < states:
        raise InputError(f"its body must take {len(operands)} values, and give at least {states}")

    lengths: list[int | None] = []

    def sliced(type_: Any, axis: int) -> Any:
        def without_axis(sizes: Sizes) -> Sizes:
            lengths.append(sizes.pop(_position(axis, len(sizes), "scan_input_axes")))
            return sizes

        return resized(type_, without_axis)

    slices = list(map(sliced, operands[states:], _axes(node, "scan_input_axes", scanned)))
    inference.visit(body, operands[:states] + slices)
    known = list(dict.fromkeys(length for length in lengths if length is not None))
    if len(known) > 1:
        inference.failures[node] = f"{node.place}: it scans inputs of different lengths, {known[0]} and {known[-1]}"

    def stacked(type_: Any, axis: int) -> Any:
        def with_axis(sizes: Sizes) -> Sizes:
            sizes.insert(_position(axis, len(sizes) + 1, "scan_output_axes"), known[0] if known else None)
            return sizes

        return resized(type_, with_axis)

    made = [inference.types[name] for name in body.outputs]
    return made[:states] + list(map(stacked, made[states:], _axes(node, "scan_output_axes", len(made) - states)))


def _axes(node: Node, name: str, count: int) -> list[int]:
    axes = node.attribute(name) or [0] * count
    if not isinstance(axes, list) or len(axes) != count or not all(isinstance(axis, int) for axis in axes):
        raise InputError(f'"{name}" must list one axis for each of its {count} scanned values')
    return axes


def _position(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise InputError(f'"{name}" has the axis {axis}, but the value has {rank} dimensions')
    return axis % rank
