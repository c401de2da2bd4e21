"""Chooses the layers that transformers would quantize, and puts stand-ins in their place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from ...importing.quantization import Quantization
from ...support.names import listed
from ...support.units import format_bytes
from .linear_layers import has_own_forward, is_only_a_product
from .quantized import QuantizedLinear, UnpackedLinear

_TEXT_LAYER = re.compile(r"(?!.*(?:vision|visual|audio)).*\.\d+\.")


def quantize(model: Any, scheme: Quantization, layers: dict[str, Any], stored_bytes: dict[int, int]) -> Iterator[str]:
    """Yields notes. `layers` are by their paths before any adapter wrapped them. `stored_bytes` gains the experts'."""
    skipped = (*scheme.skipped, *_never_quantized(model))

    def is_covered(path: str) -> bool:
        is_skipped = any(fnmatchcase(f".{path}.", f"*.{name.replace('.*', '*').rstrip('$')}.*") for name in skipped)
        return not is_skipped and (not scheme.only_text_layers or bool(_TEXT_LAYER.match(path)))

    chosen = {id(layer): layer for path, layer in layers.items() if is_covered(path) and is_only_a_product(layer)}
    replace_layers(model, lambda layer: QuantizedLinear(layer, scheme) if id(layer) in chosen else None)
    yield f"{len(chosen)} linear layers are frozen in {scheme.name}, and unpacked one at a time in each pass."
    subclassed = [layer for layer in chosen.values() if has_own_forward(layer)]
    if subclassed:
        kinds = listed(sorted({type(layer).__name__ for layer in subclassed}))
        more_bytes = sum(layer.weight.nbytes - sum(scheme.sizes(*layer.weight.shape)) for layer in subclassed)
        yield (
            f"{kinds} counts as quantized. Some releases of transformers leave such a subclass of nn.Linear as it is, "
            f"so check the loaded model: that would take {format_bytes(more_bytes)} more."
        )
    experts = [w for path, w in model.named_parameters() if w.dim() == 3 and "expert" in path and is_covered(path)]
    for weight in experts if scheme.covers_experts else ():
        weight.requires_grad_(False)
        stored_bytes[id(weight)] = sum(scheme.sizes(weight.shape[0] * weight.shape[1], weight.shape[2]))
    if experts:
        fate = "count at their packed size" if scheme.covers_experts else f"are not quantized by {scheme.name}"
        yield f"The experts' stacked weights {fate}."


def pack_again(model: Any) -> bool:
    """Whether the model was loaded with bitsandbytes's layers, which now have their stand-ins."""

    def packed(layer: Any) -> Any:
        return QuantizedLinear(layer, layer.scheme) if isinstance(layer, UnpackedLinear) and layer.scheme else None

    return replace_layers(model, packed)


def replace_layers(model: Any, replacement: Callable[[Any], Any]) -> bool:
    """Whether it gave one for any module."""
    places = [
        (parent, name, replacement(layer)) for parent in model.modules() for name, layer in parent.named_children()
    ]
    for parent, name, layer in places:
        if layer is not None:
            setattr(parent, name, layer)
    return any(layer is not None for _, _, layer in places)


def _never_quantized(model: Any) -> list[str]:
    """A transformers model's last layer, and those that need float32's range."""
    if not hasattr(model, "get_output_embeddings"):
        return []
    *_, last = (path for path, _ in model.named_parameters() if "lora_" not in path)
    last_layer = last.rpartition(".")[0].removesuffix(".base_layer")
    return [last_layer, *(getattr(model, "_keep_in_fp32_modules", None) or ())]


def unstack_experts(model: Any, method: str) -> None:
    """In some quantized checkpoints, such as Llama 4's, each expert is a module with linear layers of its own."""
    from transformers.quantizers import base

    replacements = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    for path, module in list(model.named_modules()):
        entry = replacements.get(type(module).__name__)
        if entry and method in entry["quantization_methods"]:
            dtype = next(module.parameters()).dtype
            model.set_submodule(path, entry["module_name"](model.config.get_text_config()).to(dtype))
