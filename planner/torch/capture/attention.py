"""Attention as a GPU runs it: the choice of kernel, for imported graphs and for `estimate`.

The CPU has a fused kernel too, which holds the same tensors. But with dropout or a trained mask it falls back to
plain products and a softmax, whose seq x seq matrices no GPU would store.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from ...cost.devices import DEFAULT_CAPABILITY
from .. import compat
from ..compat import DispatchKey

aten = torch.ops.aten

_AMPERE = 8
_WIDEST_FLASH_HEAD = 256


def gpu_attention() -> AbstractContextManager[None]:
    """Inside, tracing records a GPU's kernel wherever the CPU has no fused one. Such a graph cannot run on a CPU."""
    keys = (DispatchKey.AutogradCPU, DispatchKey.AutogradMeta)
    return compat.traced_as(aten.scaled_dot_product_attention.default, keys, _imported_attention)


def _imported_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    trained_mask = attn_mask is not None and attn_mask.requires_grad
    if dropout_p > 0 or trained_mask or query.is_meta or query.shape[-1] != value.shape[-1]:
        # A graph is for no one card, so it gets the kernels of the default card.
        return cuda_attention(DEFAULT_CAPABILITY, set(), query, key, value, attn_mask, dropout_p, is_causal, **options)
    return _by_device(query, key, value, attn_mask, dropout_p, is_causal, **options)


def cuda_attention(
    capability: float,
    unfused: set[str],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Flash attention if it can run, else the memory-efficient kernel, else plain products. `unfused` is told why."""
    scale = options.get("scale")
    if _suits_flash(capability, query, key, value, attn_mask, is_causal):
        return compat.flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if obstacle := _why_not_efficient(capability, query, key, value):
        unfused.add(obstacle)
        return _by_device(query, key, value, attn_mask, dropout_p, is_causal, **options)
    bias = None if attn_mask is None else _additive_mask(attn_mask, query).expand(*query.shape[:-1], key.shape[-2])
    return compat.efficient_attention(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


def _by_device(*args: Any, **options: Any) -> Any:
    """PyTorch's own choice for the tensors' device, which is plain products where that has no fused kernel."""
    return aten.scaled_dot_product_attention.default.decompose(*args, **options)


def _suits_flash(capability: float, query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool) -> bool:
    # Comparing named sizes constrains them, so they are compared only if nothing else has decided.
    return bool(
        capability >= _AMPERE
        and query.dim() == key.dim() == 4
        and query.dtype in (torch.float16, torch.bfloat16)
        and attn_mask is None
        and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and (not is_causal or query.shape[-2] == key.shape[-2])
    )


def _why_not_efficient(capability: float, query: Any, key: Any, value: Any) -> str | None:
    if not query.dim() == key.dim() == 4:
        return "its inputs do not have four axes"
    if query.dtype is torch.float64 or (query.dtype is torch.bfloat16 and capability < _AMPERE):
        return f"this card has no fused kernel for {str(query.dtype).removeprefix('torch.')}"
    if query.shape[1] != key.shape[1]:
        return "only flash attention takes grouped queries, and it needs 16 bits, no mask and Ampere or later"
    if any(tensor.shape[-1] * tensor.element_size() % 16 for tensor in (query, value)):
        return "its heads are not a multiple of 16 bytes wide"
    return None


def _additive_mask(mask: Any, query: Any) -> Any:
    if mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), query.new_full((), float("-inf")))
