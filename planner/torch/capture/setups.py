"""Turns a model into the one that is trained: with LoRA adapters, quantized weights or float32 master weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...cost.devices import DEFAULT_CAPABILITY
from ...importing.options import ImportOptions
from ...importing.quantization import SCHEMES, Quantization, configured_quantization, method_of, why_unpacked
from ...support.errors import InputError, at, quote
from .adapters import add_adapters
from .example import Example
from .linear_layers import linear_layers
from .quantizing import quantize

_HALVES = (torch.bfloat16, torch.float16)


@dataclass
class Setup:
    example: Example
    notes: list[str] = field(default_factory=list)
    has_stand_ins: bool = False  # for quantized layers, so that its results mean nothing
    lora_targets: list[str] | str | None = None
    stored_bytes: dict[int, int] = field(default_factory=dict)  # by id, for a weight that is held in fewer bytes
    masters: set[int] = field(default_factory=set)  # ids of the 16-bit weights whose shards are float32


def set_up(
    example: Example, options: ImportOptions, in_place: bool = True, capability: float = DEFAULT_CAPABILITY
) -> Setup:
    """`capability` is that of the card, which decides whether FP8 weights stay packed."""
    setup, has_adapters = Setup(example), bool(options.lora or example.adapter)
    with at(example.source):
        scheme = _quantization(setup, options, capability, has_adapters)
        if not (scheme or has_adapters or options.master_weights):
            return setup
        if not isinstance(example.model, torch.nn.Module):
            raise InputError("--lora, --quantize and --master-weights need an nn.Module, not a function")
        if not in_place:
            setup.example = example = replace(example, model=_twin(example.model))
        layers = linear_layers(example.model)
        if has_adapters:
            setup.lora_targets, notes = add_adapters(example.model, options, example.adapter or {}, layers)
            setup.notes += notes
        if scheme:
            setup.has_stand_ins = True
            setup.notes += quantize(example.model, scheme, layers, setup.stored_bytes)
        if options.master_weights:
            _add_master_weights(setup, options)
    return setup


def _twin(model: Any) -> Any:
    """Other modules and parameters, over the same memory."""
    weights = {id(weight): torch.nn.Parameter(weight.detach(), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, weights | {id(buffer): buffer for buffer in model.buffers()})


def _quantization(setup: Setup, options: ImportOptions, capability: float, has_adapters: bool) -> Quantization | None:
    stated = getattr(getattr(setup.example.model, "config", None), "quantization_config", None)
    if not (isinstance(stated, dict) and stated):  # an object means that a script has loaded the model quantized
        return SCHEMES.get(options.quantize or "")
    method = quote(method_of(stated))
    if options.quantize:
        setup.notes.append(f"--quantize takes the place of {method}, so it needs a checkpoint that is not quantized.")
        return SCHEMES[options.quantize]
    if reason := why_unpacked(stated, capability, has_adapters):
        setup.notes.append(f"Weights quantized by {method} count at their full size, as {reason}.")
        return None
    if not has_adapters:
        setup.notes.append("Only the weights that are not quantized are trained. Trainer refuses that: add --lora.")
    return configured_quantization(stated)


def _add_master_weights(setup: Setup, options: ImportOptions) -> None:
    example = setup.example
    floats = [weight for weight in example.model.parameters() if weight.is_floating_point()]
    half = example.autocast or next((weight.dtype for weight in floats if weight.dtype in _HALVES), torch.bfloat16)
    trained, name = [weight for weight in floats if weight.requires_grad], str(half).removeprefix("torch.")
    is_sharded = (options.shard or 1) > 1
    for weight in floats if is_sharded else trained:
        weight.data = weight.data.to(half if is_sharded else torch.float32)
    if is_sharded:
        setup.masters = set(map(id, trained))
        setup.example = example.with_tensors(
            lambda _, tensor: tensor.to(half) if tensor.is_floating_point() else tensor
        )
        setup.notes.append(
            f"Shards, their gradients and the optimizer's state are float32. Weights are gathered in {name}."
        )
    else:
        setup.example = replace(example, autocast=half)
        setup.notes.append(
            f"Trained weights, gradients and the optimizer's state are float32, under autocast to {name}."
        )
