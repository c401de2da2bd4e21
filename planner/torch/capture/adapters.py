"""Adds LoRA adapters to a model, with peft's own layers."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ...importing.options import ImportOptions
from ...support.documents import Document
from ...support.errors import InputError, quote, require, suggest
from ...support.names import listed
from .linear_layers import can_be_adapted

Targets = list[str] | str

_EVERY_LAYER = "all-linear"


def add_adapters(
    model: Any, options: ImportOptions, saved: Document, layers: dict[str, Any]
) -> tuple[Targets | None, list[str]]:
    """The `target_modules` that peft was given, and notes. `saved` has the settings of an adapter's repository."""
    peft = require("peft", "huggingface")
    settings = dict(saved) | ({"r": options.lora} if options.lora else {})
    asked = options.lora_targets or saved.get("target_modules") or ()
    unfit = [path for path, layer in layers.items() if not can_be_adapted(layer)]
    is_pattern = isinstance(asked, str) and asked != _EVERY_LAYER
    names = [asked] if isinstance(asked, str) else list(asked)
    if options.lora_targets:
        _check_targets(model, names, layers, unfit)
    if is_pattern or (settings.get("target_parameters") and not asked):
        targets = saved.get("target_modules")
    else:
        targets = _targets(model, names, layers, unfit)
    with warnings.catch_warnings(action="ignore"):
        try:
            config = peft.LoraConfig(**settings | {"target_modules": targets, "init_lora_weights": False})
            peft.inject_adapter_in_model(config, model)
        except (TypeError, ValueError, re.error) as error:
            raise InputError(f"peft cannot adapt those modules: {' '.join(str(error).split())[-300:]}") from None
    for path, weight in model.named_parameters():
        if "lora_" in path:
            weight.data = weight.data.float()  # as `get_peft_model` does
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    count = f"{sum(weight.numel() for weight in trained):,}{' float32' * all(w.element_size() == 4 for w in trained)}"
    where = ", ".join(names) if names and names != [_EVERY_LAYER] else "every linear layer but the head"
    dropout = f"dropout of {config.lora_dropout}" if config.lora_dropout else "no dropout"
    notes = [f"LoRA of rank {config.r} on {where}: {count} weights are trained, with {dropout}."]
    if unfit and (not names or _EVERY_LAYER in names):
        notes.append(f"LoRA leaves out {listed(_shortest_names(model, unfit))}, whose result peft cannot add to.")
    return targets, notes


def _check_targets(model: Any, targets: Sequence[str], layers: dict[str, Any], unfit: Collection[str]) -> None:
    names = sorted({path.rpartition(".")[2] for path in layers})
    for target in (target for target in targets if target != _EVERY_LAYER):
        matches = [path for path, _ in model.named_modules() if f".{path}".endswith(f".{target}")]
        if not matches:
            hint = suggest(target, names) or f" Its linear layers are named {', '.join(names[:20])}."
            raise InputError(f"the LoRA target {quote(target)} matches no module.{hint}")
        if wrong := [path for path in matches if path in unfit]:
            kind = type(layers[wrong[0]]).__name__
            raise InputError(f"the LoRA target {quote(target)} is a {kind}, whose result peft cannot add to")


def _targets(model: Any, asked: Sequence[str], layers: dict[str, Any], unfit: Collection[str]) -> Targets:
    named = [name for name in asked if name != _EVERY_LAYER]
    if named and _EVERY_LAYER not in asked:
        return named
    if not (chosen := [path for path in layers if path not in unfit]) and not named:
        raise InputError("the model has no linear layer for LoRA to adapt. Name modules with --lora-targets.")
    if hasattr(model, "get_output_embeddings") and not (named or unfit):
        return _EVERY_LAYER
    return [*_shortest_names(model, chosen), *named]


def _shortest_names(model: Any, paths: Sequence[str]) -> list[str]:
    """Endings of the paths that match no other module, since peft matches by ending."""
    chosen, matches = set(paths), defaultdict(set)
    for path, _ in model.named_modules():
        for ending in _endings(path):
            matches[ending].add(path)
    names = (next((ending for ending in _endings(path) if matches[ending] <= chosen), path) for path in paths)
    return list(dict.fromkeys(names))


def _endings(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]
