"""The time and the scratch memory of one ATen op on a CUDA card.

The scratch rules are those of CUDA's kernels. They read strides, and give each allocation apart, since the allocator
rounds each. A graph has no strides, so its defaults in cost/workspace.py are other rules, taken from the CPU's kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from ...cost.devices import Device
from ...cost.kernels import Work, kernel_time_us
from ...cost.times import READS_PART, count_flops
from ...ir.optypes import Kind, base_name, kind_of
from .. import compat

_OVERWRITERS = frozenset({"bernoulli", "copy", "fill", "normal", "uniform", "zero"})
# They read a label and touch one element of its row.
_LOSS_PICKERS = frozenset({"nll_loss_forward", "nll_loss2d_forward"})
_ZERO_FILLERS = frozenset({"embedding_dense_backward", "nll_loss_backward", "nll_loss2d_backward"})
_ROWS_SUMMED_AT_ONCE, _FEWEST_SORTED_INDICES = 10, 3072


class Cost(NamedTuple):
    time_us: float
    scratch: tuple[int, ...] = ()  # allocated and freed within the op
    uses_blas: bool = False


def cost_of(op: Any, args: Any, kwargs: Any, results: Sequence[Any], device: Device) -> Cost:
    op_type = f"{op.namespace}.{op.overloadpacket.__name__}"
    name, kind = base_name(op_type), kind_of(op_type)
    inputs, outputs = _tensors((args, kwargs)), _tensors(results)
    if "empty" in name or not outputs:
        return Cost(0.0)
    written = sum(map(_bytes, outputs))
    read = sum(map(_bytes, inputs[1:] if name in _OVERWRITERS else inputs))
    if kind is Kind.FILL or name in _ZERO_FILLERS:
        kind, read = Kind.FILL, 0
    elif name in READS_PART or name in _LOSS_PICKERS:
        read = min(read, written)
    largest = max(inputs or outputs, key=torch.Tensor.numel)
    bits = device.computing_bits(str(largest.dtype).removeprefix("torch."), 8 * largest.element_size())
    flops = _flops(op, op_type, args, kwargs, inputs, outputs)
    matrices = [tensor for tensor in (*inputs, *outputs) if tensor.dim() > 1]
    rows = tuple(max(tensor.stride()[-2:]) for tensor in matrices) if kind is Kind.MATMUL else ()
    is_strided = not flops and len({(t.shape, t.stride()) for t in (*inputs, *outputs) if t.dim()}) > 1
    scratch = _SCRATCH[name](inputs, outputs) if name in _SCRATCH else ()
    if kind is Kind.CONVOLUTION:
        # cuDNN's fast kernels work with channels last, and copy both images and the weight into that layout.
        trio = [tensor for tensor in (*inputs, *outputs) if tensor.dim() > 2][:3]
        scratch = tuple(tensor.nbytes for tensor in trio if tensor.stride(1) != 1)
    elif kind is Kind.MATMUL:  # cuBLAS needs one axis of each matrix to be dense
        scratch = tuple(t.nbytes for t in inputs[-2:] if t.dim() > 1 and 1 not in t.stride()[-2:])
    moved = read + written + (0 if flops else sum(scratch) * 2)
    time_us = kernel_time_us(Work(kind, moved, flops, bits, rows, is_strided and kind is not Kind.FILL), device)
    return Cost(time_us, scratch, kind is Kind.MATMUL)


def _tensors(items: Any) -> list[Any]:
    return [leaf for leaf in compat.tree_leaves(items) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor: Any) -> int:
    """A broadcast axis is read once."""
    return int(prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.element_size())


def _flops(op: Any, op_type: str, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any]) -> float:
    flops = count_flops(op_type, *([tuple(t.shape) for t in tensors if t.dim()] for tensors in (inputs, outputs)))
    named = dict(zip((argument.name for argument in compat.schema_of(op).arguments), args, strict=False)) | kwargs
    return flops / 2 if named.get("is_causal") else flops


def _flash_backward(inputs: list[Any], outputs: list[Any]) -> tuple[int, ...]:
    """The queries' gradient is summed in float32, and grouped keys and values get a gradient for each query head."""
    query, key = inputs[1:3]
    groups = query.shape[1] // key.shape[1]
    return (4 * query.numel(), 4 * query.numel() // query.shape[-1], *[groups * key.nbytes] * 2 * (groups > 1))


def _embedding_backward(inputs: list[Any], outputs: list[Any]) -> tuple[int, ...]:
    """Float32 partial sums, for as many distinct rows as there could be."""
    count, (rows, width) = inputs[1].numel(), outputs[0].shape
    sums = count * (4 * width // _ROWS_SUMMED_AT_ONCE), 4 * width * min(count, rows)
    return sums if count > _FEWEST_SORTED_INDICES else ()


_SCRATCH: dict[str, Callable[[list[Any], list[Any]], tuple[int, ...]]] = {
    "scaled_dot_product_flash_attention_backward": _flash_backward,
    "scaled_dot_product_efficient_attention_backward": lambda inputs, outputs: (4 * inputs[1].numel(),),
    "softmax_backward_data": lambda inputs, outputs: (inputs[0].nbytes,),  # the gradient times the result
    "embedding_dense_backward": _embedding_backward,
}
