"""A Hugging Face model from its configuration alone, with inputs and labels for its task. No weights are read."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ...importing.options import SETUPS, ImportOptions
from ...importing.user_code import cause_of, failures_explained
from ...support.documents import Document
from ...support.errors import InputError, quote, suggest
from .example import Example
from .untrusted_config import hub_switched_off, without_code

Dims = tuple[int | str, ...]

DEFAULT_SEQ = 1024
_AUDIO_SAMPLES = 16_000
_OPTIONS = ("batch", "dtype", "autocast", "static", "cpu_attention", *SETUPS)
# For a configuration that names no class: the first of these that has a model for it.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_PER_TOKEN: dict[str, Dims] = {"labels": ("batch", "seq")}
_PER_EXAMPLE: dict[str, Dims] = {"labels": ("batch",)}
_LABELS_BY_CLASS_ENDING: dict[str, dict[str, Dims]] = {
    "ForTokenClassification": _PER_TOKEN,
    "Classification": _PER_EXAMPLE,
    "ForQuestionAnswering": {"start_positions": ("batch",), "end_positions": ("batch",)},
    **dict.fromkeys(("LM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel"), _PER_TOKEN),
}


def build_example(source: str, content: Document | None, options: ImportOptions) -> Example:
    """The model with fresh weights, in training mode."""
    options.refuse_all_but((*_OPTIONS, "seq"), source, "this model")
    transformers.logging.set_verbosity_error()
    content, replaced = downloaded_configuration(source) if content is None else content, list[str]()
    with failures_explained(source), hub_switched_off(source):
        config = _configuration(source, without_code(content, replaced))
        stated = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
        dtype = getattr(torch, options.dtype) if options.dtype else stated or torch.float32
        model = _model_class(config, source)._from_config(config, dtype=dtype).train()
        floats, labels = _main_input(model, source), _labels(model)
    shapes = floats | labels if floats else {"input_ids": ("batch", "seq"), **labels}
    if config.is_encoder_decoder and "labels" not in labels:
        shapes["decoder_input_ids"] = ("batch", "seq")
    sizes = _sizes(config, shapes, options, source)
    kwargs = {
        name: torch.zeros([sizes.get(dim, dim) for dim in dims], dtype=dtype if name in floats else torch.long)
        for name, dims in shapes.items()
    }
    axes = {dim: [(at, dims.index(dim)) for at, dims in enumerate(shapes.values()) if dim in dims] for dim in sizes}
    autocast = options.autocast and getattr(torch, options.autocast)
    fill = partial(_fill, kwargs, getattr(config.get_text_config(), "vocab_size", 1))
    assumed = [f"the configuration asks for {name}, and PyTorch's own kernels stand in for it." for name in replaced]
    return Example(model, (), kwargs, source, axes, bool(labels), autocast, fill, tuple(dict.fromkeys(assumed)))


def _fill(inputs: dict[str, torch.Tensor], vocab_size: int) -> None:
    """With every row alike, a mix-up of rows would not show. The highest ids often stand for images or sounds."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in inputs.items():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator, device="cpu"))
        elif name.endswith("input_ids"):
            tensor.copy_(torch.randint(max(1, vocab_size // 2), tensor.shape, generator=generator, device="cpu"))


def _configuration(source: str, content: Document) -> Any:
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        hint = suggest(str(kind), transformers.CONFIG_MAPPING.keys())
        raise InputError(
            f"{source}: transformers {transformers.__version__} has no model type {quote(kind)}.{hint} "
            "A model that brings its own code can be built in a script and imported as train.py:build."
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    # Releases from 5.0 on save an infinite number as {"__float__": "Infinity"}.
    config = config_class.from_dict(getattr(config_class, "_decode_special_floats", dict)(content))
    for part in (config, config.get_text_config()):
        part.use_cache = False
    return config


def downloaded_configuration(name: str) -> Document:
    from huggingface_hub import hf_hub_download

    try:
        return dict(json.loads(Path(hf_hub_download(name, "config.json")).read_bytes()))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise InputError(
            f"{name}: no such file, and no configuration of that name came from the Hugging Face hub "
            f"({cause_of(error)}). A gated model needs `hf auth login`; a local config.json works too."
        ) from None


def _model_class(config: Any, source: str) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    for mapping in (*(f"MODEL_FOR_{task}_MAPPING" for task in _TASKS), "MODEL_MAPPING"):
        if type(config) in getattr(transformers, mapping):
            return getattr(transformers, mapping)[type(config)]
    raise InputError(f'{source}: name the model\'s class under "architectures"')


def _image(config: Any) -> Dims:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", None) or 224
    return ("batch", getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


_FLOAT_INPUTS: dict[str, Callable[[Any], Dims]] = {
    "pixel_values": _image,
    "input_values": lambda config: ("batch", "seq"),
    "input_features": lambda config: ("batch", config.num_mel_bins, 2 * config.max_source_positions),
}


def _main_input(model: Any, source: str) -> dict[str, Dims]:
    """Its shape, unless it is token ids."""
    name = model.main_input_name
    if name == "input_ids":
        return {}
    try:
        return {name: _FLOAT_INPUTS[name](model.config)}
    except (KeyError, AttributeError):
        raise InputError(
            f"{source}: the shape of {type(model).__name__}'s input {quote(name)} is not known. "
            "Build the model and its inputs in a script, and import it as train.py:build."
        ) from None


def _labels(model: Any) -> dict[str, Dims]:
    accepted = inspect.signature(model.forward).parameters
    for ending, labels in _LABELS_BY_CLASS_ENDING.items():
        if type(model).__name__.endswith(ending):
            return labels if labels.keys() <= accepted.keys() else {}
    return {}


def _sizes(config: Any, shapes: dict[str, Dims], options: ImportOptions, source: str) -> dict[Any, int]:
    sizes = {"batch": options.batch or 1}
    if not any("seq" in dims for dims in shapes.values()):
        options.refuse_all_but(_OPTIONS, source, "a model that reads no sequence")
        return sizes
    usual = _AUDIO_SAMPLES if "input_values" in shapes else min(longest_seq(config) or DEFAULT_SEQ, DEFAULT_SEQ)
    return sizes | {"seq": options.seq or usual}


def longest_seq(config: Any) -> int | None:
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    return longest if isinstance(longest, int) and longest > 0 else None


def caveats(example: Example, options: ImportOptions) -> list[str]:
    """What was assumed or left out."""
    config, kind = example.model.config, type(example.model).__name__
    longest = longest_seq(config)
    notes = {
        f"--seq is above the {longest} positions that the model is made for.": longest and (options.seq or 0) > longest,
        f"transformers has no fused attention for {kind}.": (
            config._attn_implementation == "eager" and hasattr(config, "num_attention_heads")
        ),
        f"{kind} is imported without a loss: each of its outputs gets a gradient.": not example.loss_only,
        "the model is given text only, so its image encoder does not run.": (
            hasattr(config, "vision_config") and "pixel_values" not in example.kwargs
        ),
    }
    notes |= {f"--{dim} is not given, so it is {n}.": dim not in options.sizes for dim, n in example.sizes.items()}
    return [*example.assumed, *(note for note, applies in notes.items() if applies)]
