"""The inputs and labels that a transformers model is trained on, by its task."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ...support.errors import InputError, quote

Dims = tuple[int | str, ...]

DEFAULT_SEQ = 1024
_AUDIO_SAMPLES = 16_000
_USUAL_IMAGE_SIZE = 224
_PER_TOKEN: dict[str, Dims] = {"labels": ("batch", "seq")}
_PER_EXAMPLE: dict[str, Dims] = {"labels": ("batch",)}
_LABELS_BY_CLASS_ENDING: dict[str, dict[str, Dims]] = {
    "ForTokenClassification": _PER_TOKEN,
    "Classification": _PER_EXAMPLE,
    "ForQuestionAnswering": {"start_positions": ("batch",), "end_positions": ("batch",)},
    **dict.fromkeys(("LM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel"), _PER_TOKEN),
}


class Inputs(NamedTuple):
    """Each is by the name of its argument. A dot in a name stands for a key of a dict."""

    floats: dict[str, Dims]
    integers: dict[str, Dims]
    settings: dict[str, Any]  # the arguments that are not tensors
    usual_seq: int
    has_loss: bool
    has_images: bool


def task_inputs(model: Any, source: str, image_size: int | None) -> Inputs:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    floats, labels, settings = _main_input(model, source, image_size), _labels(model), {}
    if {"input_ids", "pixel_values", "return_loss"} <= accepted.keys() and not labels:  # as CLIP compares the two
        floats, settings = {"pixel_values": _image(config, image_size)}, {"return_loss": True}
    reads_text = not floats or ("input_ids" in accepted and not config.is_encoder_decoder)
    integers: dict[str, Dims] = {"input_ids": ("batch", "seq")} if reads_text else {}
    if config.is_encoder_decoder and "labels" not in labels:
        integers["decoder_input_ids"] = ("batch", "seq")
    if "interpolate_pos_encoding" in accepted and image_size:
        settings["interpolate_pos_encoding"] = True
    usual_seq = _AUDIO_SAMPLES if "input_values" in floats else min(longest_seq(config) or DEFAULT_SEQ, DEFAULT_SEQ)
    has_loss = bool(labels) or "return_loss" in settings
    return Inputs(floats, integers | labels, settings, usual_seq, has_loss, "pixel_values" in floats)


def longest_seq(config: Any) -> int | None:
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    longest = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def _image(config: Any, side: int | None) -> Dims:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    channels, *timms_size = (getattr(config, "pretrained_cfg", None) or {}).get("input_size") or (3,)
    size: Any = side or timms_size or getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
    return ("batch", getattr(config, "num_channels", channels), *((size, size) if isinstance(size, int) else size))


_FLOAT_INPUTS: dict[str, Callable[[Any, int | None], Dims]] = {
    "pixel_values": _image,
    "input_values": lambda config, _: ("batch", "seq"),
    "input_features": lambda config, _: ("batch", config.num_mel_bins, 2 * config.max_source_positions),
}


def _main_input(model: Any, source: str, image_size: int | None) -> dict[str, Dims]:
    """Its shape, unless it is token ids."""
    name = model.main_input_name
    if name == "input_ids":
        return {}
    try:
        return {name: _FLOAT_INPUTS[name](model.config, image_size)}
    except (KeyError, AttributeError, TypeError):
        raise unknown_input(model, name, source) from None


def unknown_input(model: Any, name: Any, source: str) -> InputError:
    return InputError(
        f"{source}: the shape of {type(model).__name__}'s input {quote(name)} is not known. "
        "Build the model and its inputs in a script, and import it as train.py:build."
    )


def _labels(model: Any) -> dict[str, Dims]:
    accepted = inspect.signature(model.forward).parameters
    for ending, labels in _LABELS_BY_CLASS_ENDING.items():
        if type(model).__name__.endswith(ending):
            return labels if labels.keys() <= accepted.keys() else {}
    return {}
