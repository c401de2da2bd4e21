"""Which calls are a linear layer, and that layer on one chunk.

Autograd would make a whole weight gradient for each chunk, and add those in 16 bits.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ... import compat
from ..device import RuntimeDevice
from ..op_info import is_plain
from .expression import Expression, Modes, RowOp, Weight

_BLOCK_ELEMENTS = 2**22  # of a 16-bit gradient, widened at once


def product_operands(name: str, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The input, the weight and the bias, if the call is such a product."""
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = given.get("input"), given.get("weight"), given.get("bias")
    elif kwargs or len(args) != (3 if name in ("addmm", "einsum") else 2):
        return None
    elif name == "einsum":
        (x, weight), bias = _einsum_operands(*args), None
    else:
        bias, x, weight = args if name == "addmm" else (None, *args)
    if not all(isinstance(tensor, torch.Tensor) for tensor in (x, weight)) or not is_plain(weight) or weight.dim() != 2:
        return None
    columns, depth = weight.shape if name == "linear" else weight.shape[::-1]
    is_usual = x.dim() >= 2 and x.shape[-1] == depth and x.is_floating_point() and weight.is_floating_point()
    if (
        not is_usual
        or x.device != weight.device
        or (bias is not None and not (is_plain(bias) and bias.shape == (columns,)))
    ):
        return None
    return x, weight, bias


def _einsum_operands(equation: Any, x: Any, weight: Any) -> tuple[Any, Any]:
    """As `matmul` would take them, if the equation is such as "btd,vd->btv"."""
    form = r"((?:\.\.\.)?\w*)(\w),(?:\2(\w)|(\w)\2)->\1(\w)"
    found = re.fullmatch(form, equation.replace(" ", "")) if isinstance(equation, str) else None
    if found is None or found[5] != (found[3] or found[4]) or getattr(weight, "ndim", 0) != 2:
        return None, None
    letters = found[1].lstrip(".") + found[2] + found[5]
    return (x, weight if found[3] else weight.T) if len(set(letters)) == len(letters) else (None, None)


def product(
    x: Expression, dtype: torch.dtype, weight: Any, bias: Any, modes: Modes, device: RuntimeDevice
) -> tuple[RowOp, torch.dtype] | None:
    if modes.autocast is not None and torch.float64 not in (dtype, weight.dtype):
        dtype = modes.autocast
    elif any(tensor is not None and tensor.dtype != dtype for tensor in (weight, bias)):
        return None
    weights = [Weight(tensor, dtype) for tensor in (weight, bias) if tensor is not None]
    return RowOp(partial(_linear, device), (x, *weights), modes), dtype


class GradientSum:
    def __init__(self, like: torch.Tensor, spans_backwards: bool = False) -> None:
        self._like, self._spans_backwards = like.detach(), spans_backwards
        self._total: torch.Tensor | None = None
        self._backward = -1

    def total(self) -> torch.Tensor:
        # A backward pass that did not ask for this weight leaves a sum behind, which the next must not add to.
        if self._total is None or not (self._spans_backwards or self._backward == compat.backward_id()):
            self._total = torch.zeros_like(self._like, dtype=torch.promote_types(self._like.dtype, torch.float32))
            self._backward = compat.backward_id()
        return self._total

    def take(self) -> torch.Tensor | None:
        total, self._total = self._total, None
        return total if self._spans_backwards or self._backward == compat.backward_id() else None


@dataclass
class SharedWeight:
    """`cast` is what the product reads, and `gate` what autograd takes for the weight."""

    cast: torch.Tensor
    gate: torch.Tensor | None = None
    gradient: GradientSum | None = None

    @staticmethod
    def of(
        weight: torch.Tensor, dtype: torch.dtype, needs_gradient: bool, spans_backwards: bool = False
    ) -> SharedWeight:
        cast = weight.detach().to(dtype)
        if not needs_gradient:
            return SharedWeight(cast)
        gradient = GradientSum(weight, spans_backwards)
        gate = weight.detach().requires_grad_() if spans_backwards else _Gate.apply(weight, gradient)
        return SharedWeight(cast, gate, gradient)


def _linear(
    device: RuntimeDevice, x: torch.Tensor, weight: SharedWeight, bias: SharedWeight | None = None
) -> torch.Tensor:
    return _ChunkLinear.apply(x.to(weight.cast.dtype), weight.gate, bias and bias.gate, weight, bias, device)


class _Gate(torch.autograd.Function):  # type: ignore[misc]
    """Its backward runs after every chunk's, and hands on their sum."""

    is_transparent = True

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, gradient: GradientSum) -> torch.Tensor:
        context.set_materialize_grads(False)
        context.gradient, context.dtype = gradient, weight.dtype
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, returned: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        total = context.gradient.take()
        if total is None:
            return returned, None
        return (total if returned is None else total + returned).to(context.dtype), None


class _ChunkLinear(torch.autograd.Function):  # type: ignore[misc]
    is_transparent = True

    @staticmethod
    def forward(
        context: Any,
        x: Any,
        gate: Any,
        _bias_gate: Any,
        weight: SharedWeight,
        bias: SharedWeight | None,
        device: RuntimeDevice,
    ) -> Any:
        context.set_materialize_grads(False)
        context.sums, context.device, context.gate = (weight.gradient, bias and bias.gradient), device, gate
        context.save_for_backward(None if gate is None else x, weight.cast if x.requires_grad else None)
        with compat.autocast_off():
            return functional.linear(x, weight.cast, bias and bias.cast)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * 6
        (x, cast), (weight_sum, bias_sum), gate = context.saved_tensors, context.sums, context.gate
        with compat.autocast_off():
            if torch.is_grad_enabled():  # a gradient of this gradient will be asked for
                to_x = None if cast is None else gradient @ (cast if gate is None else with_contents(gate, cast))
                return to_x, weight_sum and gradient.T @ x, bias_sum and gradient.sum(0), None, None, None
            if weight_sum is not None:
                _add_product(context.device, weight_sum.total(), gradient.T, x)
            if bias_sum is not None:
                bias_sum.total().add_(gradient.sum(0, dtype=bias_sum.total().dtype))
            return None if cast is None else gradient @ cast, None, None, None, None, None


def with_contents(tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
    """The contents, in that tensor's place in autograd's graph."""
    return contents + (tensor - tensor.detach()).to(contents.dtype)


def _add_product(device: RuntimeDevice, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    rows = max(1, _BLOCK_ELEMENTS // max(right.shape))
    for block, part in zip(total.split(rows), left.split(rows), strict=True):
        device.add_product(block, part, right)
