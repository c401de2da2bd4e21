"""What a step holds apart from its activations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ...cost.optimizers import optimizer_bytes, optimizer_named
from ...support.errors import InputError
from .. import compat
from .op_info import has_storage


def device_of(weights: Iterable[torch.Tensor], inputs: Iterable[torch.Tensor] = ()) -> torch.device:
    """The one that computes: the accelerator with most of the weights, or else that of the inputs.

    Weights that are offloaded rest on the CPU or on `meta`, and come to the inputs' device only while they are used.
    """
    sizes: Counter[torch.device] = Counter()
    for weight in weights:
        sizes[weight.device] += weight.numel()
    for tensor in inputs:
        sizes[tensor.device] += 0
    rank = {"meta": 0, "cpu": 1}
    return max(sizes, key=lambda device: (rank.get(device.type, 2), sizes[device]), default=torch.device("cpu"))


def local_tensors(tensors: Any, device: torch.device) -> list[torch.Tensor]:
    inner = (part for tensor in tensors for part in compat.inner_tensors(tensor))
    return [tensor for tensor in inner if has_storage(tensor) and tensor.device == device]


def bucket_bytes(wrapper: Any, device: torch.device) -> int:
    """DistributedDataParallel's buckets, which it makes out of our sight."""
    trained = [weight for weight in wrapper.parameters() if weight.requires_grad]
    if wrapper.gradient_as_bucket_view and any(weight.grad is not None for weight in trained):
        return 0
    return sum(weight.nbytes for weight in local_tensors(trained, device))


def optimizer_state(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [item for state in optimizer.state.values() for item in state.values() if isinstance(item, torch.Tensor)]


def optimizer_needs(optimizer: Any, weights: list[nn.Parameter], device: torch.device) -> tuple[int, int]:
    """The state and the temporaries of an optimizer, or of one by that name that trains `weights`."""
    name, settings = optimizer, {}
    if not isinstance(optimizer, str):
        name, settings = type(optimizer).__name__.lower(), optimizer.defaults
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if type(optimizer).__module__.startswith("bitsandbytes"):  # its kernels update in place
            name, settings = "adamw8bit" if optimizer.args.optim_bits == 8 else "adamw32bit", {"fused": True}
        name = "momentum" if name == "sgd" and settings.get("momentum") else name
    else:
        named = optimizer_named(name)
        name, settings = named.name, {"fused": named.implementation == "fused"}
    is_foreach = device.type != "cpu" if settings.get("foreach") is None else settings["foreach"]
    implementation = "fused" if settings.get("fused") else "foreach" if is_foreach else "single"
    trained = [(tuple(t.shape), t.nbytes) for t in local_tensors((w for w in weights if w.requires_grad), device)]
    try:
        return optimizer_bytes(name, trained, implementation, weight_decay=bool(settings.get("weight_decay")))
    except InputError:
        if isinstance(optimizer, str):
            raise
        return optimizer_bytes("adam", trained, implementation)
