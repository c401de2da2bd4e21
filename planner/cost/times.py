"""The work of an op in a graph, from its type and shapes, and so its time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod, sqrt

from ..ir.dtypes import BITS
from ..ir.graph import Op, Value
from ..ir.optypes import Kind, base_name, kind_of
from .devices import Device
from .kernels import Work, kernel_time_us

Shape = tuple[int, ...]

# These read only the elements that they return, however large their source is.
READS_PART = frozenset(
    {"dynamic_slice", "embedding", "gather", "gather_nd", "index", "index_select", "select", "slice", "strided_slice"}
)
_BIAS_COMES_FIRST = frozenset({"addbmm", "addmm", "addmv", "baddbmm"})
_GROUPED = ("grouped_m", "ragged_dot", "scaled_grouped_mm")
# Their layout is [batch, seq, heads, width]; the others' is [batch, heads, seq, width].
_SEQ_BEFORE_HEADS = ("dot_product_attention", "flash_att", "efficient_attention", "memory_efficient_attention")


def estimate_time_us(
    op: Op,
    flops: float | None,
    values: Mapping[str, Value],
    sizes: Mapping[str, int],
    shape_of: Callable[[str], Shape | None],
    device: Device,
) -> float:
    """The time of one run of `op`. `flops` is what it states, or None to judge by its type and shapes."""
    written = sum(sizes[name] for name in op.outputs if values[name].view_of is None)
    if op.outputs and not (written or flops or op.writes):
        return 0.0
    kind = kind_of(op.op)
    moved = _bytes_read(op, kind, written, values, sizes) + written + sum(sizes[name] for name in op.writes)
    shapes: list[Shape] = []
    if kind in _FLOP_COUNTERS or kind is Kind.POINTWISE:
        shapes = [shape for name in (*op.inputs, *op.shape_inputs) if (shape := shape_of(name))]
    if flops is None and kind in _FLOP_COUNTERS:
        results = [shape for name in op.outputs if (shape := shape_of(name)) is not None]
        flops = count_flops(op.op, shapes, results)
    bits = _operand_bits(op, values, sizes, device) if flops or device.card else 16
    row_lengths = tuple(length for shape in shapes if len(shape) > 1 for length in shape[-2:])
    is_broadcast = kind is Kind.POINTWISE and len(set(shapes)) > 1
    return kernel_time_us(Work(kind, moved, flops or 0, bits, row_lengths, is_broadcast), device)


def count_flops(op_type: str, operands: list[Shape], results: list[Shape]) -> float:
    """0 for a type whose time follows from the bytes that it moves."""
    counter = _FLOP_COUNTERS.get(kind_of(op_type))
    return counter(base_name(op_type), operands, results) if counter else 0


def _bytes_read(op: Op, kind: Kind, written: int, values: Mapping[str, Value], sizes: Mapping[str, int]) -> int:
    if kind is Kind.FILL:
        return 0
    read = 0
    for name in set(op.inputs):
        # A broadcast view is larger than the storage that is really read.
        base = values[name].view_of
        read += sizes[name] if base is None else min(sizes[name], sizes[base])
    return min(read, written) if base_name(op.op) in READS_PART else read


def _operand_bits(op: Op, values: Mapping[str, Value], sizes: Mapping[str, int], device: Device) -> int:
    largest = max(op.inputs or op.outputs, key=sizes.__getitem__, default=None)
    dtype = "" if largest is None else values[largest].dtype or ""
    return device.computing_bits(dtype, BITS.get(dtype, 16))


def _is_gradient(name: str) -> bool:
    return name.endswith(("_grad", "_backward"))


def _matmul_flops(name: str, operands: list[Shape], results: list[Shape]) -> float:
    """The three matrices of a product hold mk, kn and mn elements, whichever are transposed or being solved for."""
    if name in _BIAS_COMES_FIRST:
        operands = operands[-2:]
    runs = 1
    if _is_gradient(name):
        operands = [shape for shape in operands if len(shape) > 1]
        results = [shape for shape in results if len(shape) > 1]
        runs = len(results)
    else:
        operands = operands[:2]
    trio = (operands + results)[:3]
    if len(trio) < 3:
        return 0
    # In a grouped product, each row of the two-axis operands meets only one of the stacked matrices.
    count = min if name.startswith(_GROUPED) else max
    return 2 * runs * sqrt(prod(prod(shape[-2:]) for shape in trio)) * count(prod(shape[:-2]) for shape in trio)


def _convolution_flops(name: str, operands: list[Shape], results: list[Shape]) -> float:
    """Two per weight and position, at the positions of the side that has the weight's first channel count."""
    results = [shape for shape in results if len(shape) > 2]
    trio = ([shape for shape in operands if len(shape) > 2] + results)[:3]
    if len(trio) < 3:
        return 0
    # The two images share their batch size.
    could_be_weight = [i for i in range(3) if trio[i - 1][0] == trio[i - 2][0]]
    weight = trio.pop(min(could_be_weight, key=lambda i: prod(trio[i]), default=1))
    channels_first = [prod(image) // image[1] for image in trio if image[1] == weight[0] != 0]
    positions = channels_first or [prod(image[:-1]) for image in trio]
    return 2 * prod(weight) * min(positions) * (len(results) if _is_gradient(name) else 1)


def _attention_flops(name: str, operands: list[Shape], results: list[Shape]) -> float:
    """Two products forward. Backward has four, and repeats the first."""
    tensors = [shape for shape in operands if len(shape) > 2]
    if not tensors:
        return 0
    query, key = tensors[0], tensors[min(2, len(tensors) - 1)]
    seq = key[-3] if len(key) > 3 and name.startswith(_SEQ_BEFORE_HEADS) else key[-2]
    return 2 * prod(query) * seq * (5 if _is_gradient(name) else 2)


_FLOP_COUNTERS: dict[Kind, Callable[[str, list[Shape], list[Shape]], float]] = {
    Kind.MATMUL: _matmul_flops,
    Kind.CONVOLUTION: _convolution_flops,
    Kind.ATTENTION: _attention_flops,
}
