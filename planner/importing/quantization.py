"""How many bytes a quantized weight takes in training, by a scheme's name or a Hugging Face `quantization_config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from ..support.errors import InputError

FP8_CAPABILITY = 8.9  # below it, transformers unpacks FP8 weights as it loads them

# Methods other than bitsandbytes and FP8 whose layers pass a gradient back while their weights stay packed.
_TRAINED_PACKED = ("awq", "eetq", "gptq", "hqq")


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int
    group_size: int  # weights that share a scale; 0 for a whole row
    scale_bytes: float  # for each group, with its zero point
    skipped: tuple[str, ...] = ()  # patterns of the modules that stay as they are
    covers_experts: bool = False  # stacked in one tensor, which most methods leave alone
    only_text_layers: bool = False  # and not an image encoder's
    keeps_input: bool = False  # for backward, though a frozen layer has no use for it
    compute_dtype: str | None = None  # if it is not the input's

    def sizes(self, rows: int, columns: int) -> tuple[int, int]:
        """The bytes of the packed weights and of their scales."""
        groups = ceil(rows * columns / self.group_size) if self.group_size > 0 else rows
        return ceil(rows * columns * self.bits / 8), ceil(groups * self.scale_bytes)


SCHEMES = {"nf4": Quantization("nf4", 4, 64, 4), "int8": Quantization("int8", 8, 0, 4, keeps_input=True)}


def method_of(config: Mapping[str, Any]) -> str:
    return str(config.get("quant_method") or "bitsandbytes").lower()


def why_unpacked(config: Mapping[str, Any], capability: float, has_adapters: bool) -> str | None:
    """The reason why training holds these weights at their full size, or None if they stay packed."""
    method = method_of(config)
    reasons = {
        "the configuration asks to dequantize them": config.get("dequantize"),
        "transformers unpacks them in the first forward pass": method == "compressed-tensors",
        "transformers can train them only with Mxfp4Config(dequantize=True)": method == "mxfp4",
        f"transformers unpacks them on a card below compute capability {FP8_CAPABILITY}": (
            method == "fp8" and capability < FP8_CAPABILITY
        ),
        "packed weights are frozen, and no adapters are trained": method == "fp8" and not has_adapters,
        "training on them in packed form is not modelled": configured_quantization(config) is None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def configured_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """None for a method that does not train on packed weights, or whose sizes are not known."""
    try:
        scheme = _scheme(method_of(config), config)
        lists = ("llm_int8_skip_modules", "modules_to_not_convert", "skip_modules")
        return scheme and replace(scheme, skipped=tuple(str(name) for key in lists for name in config.get(key) or ()))
    except (TypeError, ValueError):
        raise InputError('"quantization_config" has a size, a type or a list of modules that makes no sense') from None


def _scheme(method: str, config: Mapping[str, Any]) -> Quantization | None:
    if method == "bitsandbytes" and (config.get("load_in_4bit") or config.get("_load_in_4bit")):
        # Double quantization stores a byte for each scale, and a float32 for each 256 of those.
        scale_bytes = 1 + 4 / 256 if config.get("bnb_4bit_use_double_quant") else 4
        compute_dtype = str(config.get("bnb_4bit_compute_dtype") or "float32").removeprefix("torch.")
        if compute_dtype not in ("bfloat16", "float16", "float32"):
            raise ValueError(compute_dtype)
        return replace(SCHEMES["nf4"], scale_bytes=scale_bytes, compute_dtype=compute_dtype)
    if method == "bitsandbytes":
        return None if config.get("llm_int8_has_fp16_weight") else SCHEMES["int8"]
    if method == "fp8":
        rows, columns = map(int, config.get("weight_block_size") or (0, 0))
        return Quantization(method, 8, rows * columns, 4, covers_experts=True)
    bits = config.get("bits") or config.get("w_bit") or (8 if method == "eetq" else None)
    if method not in _TRAINED_PACKED or type(bits) is not int or not 1 <= bits <= 8:
        return None
    group_size = int(config.get("group_size") or 0)
    return Quantization(f"{bits}-bit {method}", bits, group_size, 2 + bits / 8, only_text_layers=method == "gptq")
