"""Stand-ins for quantized linear layers. They hold and allocate what bitsandbytes's do, but compute nothing of use."""

from __future__ import annotations

from typing import Any

import torch

from ...importing.quantization import Quantization, configured_quantization


class UnpackedLinear(torch.nn.Linear):  # type: ignore[misc]
    """Takes the place of one of bitsandbytes's own layers, which need their weights, until adapters have been added."""

    def __init__(self, loaded: Any) -> None:
        state = getattr(loaded.weight, "quant_state", None)
        dtype = getattr(state, "dtype", torch.float16)
        super().__init__(loaded.in_features, loaded.out_features, loaded.bias is not None, "meta", dtype)
        self.requires_grad_(False)
        stated = {
            "load_in_4bit": hasattr(loaded, "compute_dtype"),
            "bnb_4bit_use_double_quant": getattr(state, "nested", False),
            "bnb_4bit_compute_dtype": getattr(loaded, "compute_dtype", None) or dtype,
        }
        self.scheme = configured_quantization(stated)

    @staticmethod
    def is_needed_for(module: Any) -> bool:
        return isinstance(module, torch.nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, scheme: Quantization) -> None:
        super().__init__()
        like = layer.weight.detach()
        self.out_features, self.in_features = like.shape if isinstance(layer, torch.nn.Linear) else like.shape[::-1]
        self.keeps_input, self.compute_dtype = scheme.keeps_input, getattr(torch, scheme.compute_dtype or "", None)
        packed_bytes, scale_bytes = scheme.sizes(self.out_features, self.in_features)
        self.weight = torch.nn.Parameter(like.new_empty(packed_bytes, dtype=torch.uint8), requires_grad=False)
        self.register_buffer("scales", like.new_empty(max(1, scale_bytes // like.element_size())))
        self.bias = None if layer.bias is None else layer.bias.requires_grad_(False)

    def forward(self, x: Any) -> Any:
        shape, dtype = (self.out_features, self.in_features), self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        product = _ProductOfAllRows if self.keeps_input else _Product
        result = product.apply(x.to(dtype), self.weight, self.scales, bias, shape, self.keeps_input)
        return result.to(x.dtype) if self.compute_dtype else result


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Each pass unpacks the weight and frees it again."""

    stands_for = "MatMul4Bit"  # so `apply` may run it in chunks of rows

    @staticmethod
    def forward(
        ctx: Any, x: Any, packed: Any, scales: Any, bias: Any, shape: tuple[int, int], keeps_input: bool
    ) -> Any:
        ctx.shape, ctx.dtype = shape, x.dtype
        ctx.save_for_backward(packed, scales)
        ctx.input = x if keeps_input else None  # out of the reach of saved-tensor hooks, as in bitsandbytes
        return torch.nn.functional.linear(x, _unpacked(packed, scales, shape).to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        packed, scales = ctx.saved_tensors
        weight = _unpacked(packed, scales, ctx.shape).to(gradient.dtype)
        return (gradient @ weight).to(ctx.dtype), None, None, None, None, None


class _ProductOfAllRows(_Product):
    stands_for = "MatMul8bitLt"  # it picks its outlying columns by every row


def _unpacked(packed: Any, scales: Any, shape: tuple[int, int]) -> Any:
    return packed[:1].expand(shape) * scales[:1]
