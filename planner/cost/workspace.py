"""The scratch memory that a graph's convolutions and norms get by default.

The rules need only shapes, which may have named dimensions, and serve every framework. They follow the CPU's kernels:
docs/costs.md says what they were measured on. `estimate` has CUDA's own, in torch/estimate/op_costs.py.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from ..ir.amounts import product, total
from ..ir.dtypes import BITS, canonical_dtype
from ..ir.graph import Value
from ..ir.optypes import Kind, base_name, kind_of
from ..ir.shapes import Dim, evaluate
from ..support import limits

Size = int | str  # bytes, or an expression over dims

# d // _HUGE is -1 for a negative d and 0 otherwise, which lets an expression choose the larger of two sizes.
_HUGE = 2**62


def has_default_workspace(op_type: str) -> bool:
    return kind_of(op_type) in (Kind.CONVOLUTION, Kind.NORM)


def default_workspace(
    op_type: str, operands: Iterable[Value], results: Iterable[Value], dims: Mapping[str, int]
) -> Size:
    """0 for any op but a convolution, a norm, or the gradient of one."""
    if not has_default_workspace(op_type):
        return 0
    read, made = ([_Tensor.of(value, dims) for value in values if value.shape] for values in (operands, results))
    return _default(op_type, read, made)


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[Dim, ...]
    example_shape: tuple[int, ...]  # at the graph's default dims
    size: Size

    @staticmethod
    def of(value: Value, dims: Mapping[str, int]) -> _Tensor:
        shape = tuple(1 if dim is None or dim == -1 else dim for dim in value.shape or ())
        example = tuple(dim if isinstance(dim, int) else evaluate(dim, dims) or 1 for dim in shape)
        return _Tensor(
            shape, example, product([*shape, max(1, BITS[canonical_dtype(value.dtype or "uint8")] // 8)]) or 0
        )

    @property
    def elements(self) -> int:
        return prod(self.example_shape)


def _default(op_type: str, operands: list[_Tensor], results: list[_Tensor]) -> Size:
    name = base_name(op_type)
    is_gradient = name.endswith(("_grad", "_backward"))
    if kind_of(op_type) is Kind.CONVOLUTION:
        return _convolution(is_gradient, operands, results)
    if not (is_gradient and operands):
        return 0
    if name.replace("_", "").removeprefix("native").startswith(("batchnorm", "instancenorm")):
        return max(operands, key=lambda tensor: tensor.elements).size
    # The other norms only sum the gradients of their scale and shift. A softmax has neither.
    scale = next((tensor.size for tensor in operands if len(tensor.shape) == 1), 0)
    return total([scale, scale])


def _convolution(is_gradient: bool, operands: list[_Tensor], results: list[_Tensor]) -> Size:
    """Kernels copy their operands and their result into a blocked layout, and back."""
    trio = [tensor for tensor in operands + results if len(tensor.shape) > 2][:3]
    if len(trio) < 3:
        return 0
    # The two images share their batch size. Which comes first differs between frameworks, in backward.
    could_be_weight = [i for i in range(3) if trio[i - 1].shape[0] == trio[i - 2].shape[0]]
    weight = trio.pop(min(could_be_weight, key=lambda i: prod(trio[i].example_shape[2:]), default=1))
    if not is_gradient:
        return _larger(total([trio[0].size, weight.size]), trio[1].size)
    coarse, fine = sorted(trio, key=lambda image: prod(image.example_shape[2:]))
    # A strided convolution makes its input's gradient twice over.
    is_strided = fine.example_shape[-1] >= 1.5 * coarse.example_shape[-1]
    remakes_input = is_strided and fine.elements > coarse.elements and any(r.shape == fine.shape for r in results)
    return _larger(total([fine.size, (fine if remakes_input else coarse).size]), weight.size)


def _larger(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    gap = f"({left}-({right}))"
    for expression in (f"{left}+{gap}*({gap}//{_HUGE})", f"{left}+{right}", left):
        if len(str(expression)) <= limits.EXPRESSION_CHARACTERS:
            return expression
    return 0
