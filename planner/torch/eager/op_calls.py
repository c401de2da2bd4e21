"""An ATen op with operands of given shapes, and what it allocates besides its results."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ir.optypes import Kind, kind_of
from .op_info import OpInfo, has_storage


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_contiguous: bool

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.dtype.itemsize)


class OpCall:
    __slots__ = (
        "kernel_us",
        "need_bytes",
        "operands",
        "reads_contents",
        "results",
        "time_us",
        "type",
        "workspace_bytes",
    )

    def __init__(self, op_type: str, operands: tuple[Layout, ...], reads_contents: bool) -> None:
        self.type, self.operands = op_type, operands
        self.reads_contents = reads_contents  # on the host, so that the code after it may depend on the data
        self.results: tuple[Layout, ...] = ()
        self.workspace_bytes = 0
        self.need_bytes: int | None = None  # its results and its workspace, once it has run
        self.time_us: float | None = None  # modelled, with the host's, once that has been asked for
        self.kernel_us = 0.0


def layouts_of(tensors: list[torch.Tensor]) -> tuple[Layout, ...]:
    return tuple([Layout(t.shape, t.dtype, t.is_contiguous()) for t in tensors if has_storage(t) and not t.is_nested])


def guessed_result_bytes(info: OpInfo, operands: tuple[Layout, ...], args: tuple[Any, ...], kwargs: Any) -> int:
    """Of a call that has never run. Asking its `meta` kernel would take longer than most kernels do."""
    kind = kind_of(info.type)
    if info.written or (kind is Kind.REDUCTION and "backward" not in info.name):
        return 0
    if (kind is Kind.FILL or info.is_uninitialized or not operands) and (
        shapes := [a for a in args if type(a) is list]
    ):
        dtype = kwargs.get("dtype") or (operands[0].dtype if operands else torch.get_default_dtype())
        return int(prod(shapes[0]) * dtype.itemsize)
    if info.name in ("mm", "addmm", "bmm", "baddbmm") and len(operands) > 1:
        left, right = operands[-2:]
        return Layout((*left.shape[:-1], right.shape[-1]), left.dtype, True).nbytes
    if kind is Kind.POINTWISE and operands:
        with suppress(ValueError):
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
            return int(int(prod(shape)) * max(operand.dtype.itemsize for operand in operands))
    sizes = [operand.nbytes for operand in operands]
    if info.name == "embedding_dense_backward" and isinstance(rows := args[2], int):
        return int(rows * operands[0].shape[-1] * operands[0].dtype.itemsize)
    if info.name == "embedding":
        return prod(operands[1].shape) * operands[0].nbytes // max(1, operands[0].shape[0])
    if info.name == "_to_copy" and operands and (dtype := kwargs.get("dtype")):
        return int(prod(operands[0].shape) * dtype.itemsize)
    return sum(sizes) if kind in (Kind.COPY, Kind.ATTENTION, Kind.CONVOLUTION) else max(sizes, default=0)


def guessed_workspace(info: OpInfo, operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> int:
    """A generous figure for a CPU kernel that has not been measured."""
    kind, sizes = kind_of(info.type), [each.nbytes for each in (*operands, *results)]
    if not sizes or kind is Kind.FILL or info.is_uninitialized:
        return 0
    widest = max(each.dtype.itemsize for each in (*operands, *results))
    casts = sum(o.nbytes // o.dtype.itemsize * widest for o in operands if o.dtype.itemsize < widest)
    copies = sum(operand.nbytes for operand in operands if not operand.is_contiguous)
    if kind is Kind.POINTWISE:
        return 0 if info.name.startswith(("masked_fill", "where")) else casts  # a mask is read as it is
    if info.name in ("sum", "mean"):
        if operands and not operands[0].dtype.is_floating_point and operands[0].dtype.itemsize < 8:
            return 8 * int(prod(operands[0].shape))  # it counts in 64 bits
        return 2 * sizes[0] if widest == 2 else casts
    if kind is Kind.MATMUL:
        is_narrow = widest == 2 or torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        return sum(sizes) // 2 if is_narrow else 0
    if kind is Kind.ATTENTION:
        return min(max(sizes) // 4, _ATTENTION_BYTES_PER_THREAD) * int(torch.get_num_threads())
    if kind is Kind.CONVOLUTION:
        return sum(sizes) + max(sizes) // 2
    if "rnn" in info.name:
        return max(sizes) // 3
    if kind is Kind.NORM:
        whole = max(sizes) * ("batch_norm_backward" in info.name) + max(sizes) // 3 * ("safe" in info.name)
        return copies + whole + min(16 * min(sizes), _NORM_BYTES)
    if info.name.startswith(_NO_WORKSPACE):
        return 0
    return copies + max(sizes) + min(sizes)


_ATTENTION_BYTES_PER_THREAD, _NORM_BYTES = 2**20, 2**14
_NO_WORKSPACE = (
    "_adaptive_avg_pool",
    "_local_scalar",
    "_to_copy",
    "amax",
    "argmax",
    "avg_pool",
    "bernoulli",
    "cat",
    "clone",
    "copy_",
    "embedding",
    "flip",
    "gather",
    "index",
    "linalg_vector_norm",
    "max",
    "nll_loss",
    "repeat",
    "select_backward",
    "set_",
    "slice_backward",
    "stack",
    "var",
)
