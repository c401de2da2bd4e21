"""Makes `meta` tensors take the paths that CUDA tensors take, where PyTorch chooses by device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from ...cost.devices import DEFAULT_CAPABILITY
from ...support.attributes import attribute_replaced
from .. import compat
from ..capture.attention import cuda_attention
from ..capture.autocast import Casts, cuda_autocast_rules

aten = torch.ops.aten

# What `torch.cuda.get_device_capability` would say on the card that is modelled.
CAPABILITY = ContextVar("capability", default=DEFAULT_CAPABILITY)


@contextmanager
def as_on_cuda(capability: float, unfused: set[str]) -> Iterator[None]:
    """`unfused` gathers the reasons why attention had to store its scores."""
    casts: Casts = {}
    with ExitStack() as stack:
        stack.callback(CAPABILITY.reset, CAPABILITY.set(capability))
        library = stack.enter_context(compat.aten_kernels())
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            library.impl("dropout", _dropout, "AutogradMeta")
            library.impl("rms_norm", _rms_norm, "AutogradMeta")
            library.impl("scaled_dot_product_attention", partial(cuda_attention, capability, unfused), "AutogradMeta")
        stack.enter_context(cuda_autocast_rules(casts))
        stack.enter_context(compat.cpu_autocast_for_all_tensors())
        stack.enter_context(attribute_replaced(torch, "clear_autocast_cache", casts.clear))
        # The CPU's autocast stands for the card's, also where the model asks for "cuda" or for its tensors' device.
        stack.enter_context(attribute_replaced(torch.autocast, "__init__", _entering_on_cpu(torch.autocast.__init__)))
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            stack.enter_context(attribute_replaced(torch, name, partial(_asked_of_cpu, getattr(torch, name))))
        stack.enter_context(attribute_replaced(torch.amp, "is_autocast_available", lambda _: True))
        stack.enter_context(attribute_replaced(torch.Tensor, "__format__", _formatted))
        yield


def _formatted(tensor: Any, spec: str) -> str:
    """Some models choose a module by a name that they format from a tensor, which a `meta` one would not spell out."""
    return str(tensor) if tensor.dim() else format(tensor.item(), spec)


def _entering_on_cpu(initialize: Callable[..., None]) -> Callable[..., None]:
    return lambda self, device_type, *args, **kwargs: initialize(self, "cpu", *args, **kwargs)


def _asked_of_cpu(ask: Callable[[str], Any], device_type: str = "cuda") -> Any:
    return ask("cpu")


def _dropout(tensor: Any, p: float, train: bool) -> Any:
    """CUDA's fused kernel keeps a mask of one byte an element. Elsewhere the mask has the tensor's own type."""
    if train and 0 < p < 1 and tensor.numel():
        return aten.native_dropout(tensor, p, train)[0]
    return aten.dropout.default.decompose(tensor, p, train)


def _rms_norm(tensor: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    """CUDA fuses it, with the kernels of layer norm, unless the weight has another type."""
    if weight is not None and weight.dtype is not tensor.dtype:
        return aten.rms_norm.default.decompose(tensor, shape, weight, eps)
    return aten.native_layer_norm(tensor, shape, weight, None, eps or 0.0)[0]
