"""Builds the transformers model that a configuration describes, in the types that `from_pretrained` gives it."""

from __future__ import annotations

import re
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from ...importing.quantization import method_of
from ...support.documents import Document
from ...support.errors import InputError, quote, suggest
from .quantizing import unstack_experts

# For a configuration that names no class: the first of these that has a model for it.
_TASKS = (
    *("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"),
    *("ZERO_SHOT_IMAGE_CLASSIFICATION", "IMAGE_CLASSIFICATION"),
)
_TASK_IN_NAME = re.compile(r"For[A-Z]\w+$")


def built_model(source: str, content: Document, dtype_name: str | None, assumed: list[str]) -> tuple[Any, Any]:
    """With fresh weights, and the type of most of them. `assumed` gains a note if another class has to stand in."""
    config = _configuration(source, content)
    quantization = getattr(config, "quantization_config", None)
    method = method_of(quantization) if isinstance(quantization, dict) and quantization else None
    stated = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    unstated = torch.bfloat16 if method in ("fp8", "mxfp4") else torch.float32  # those two unpack to bfloat16
    dtype = getattr(torch, dtype_name) if dtype_name else stated or unstated
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise InputError(f"{source}: weights of the type {quote(dtype)} cannot be trained. Name another with --dtype.")
    model_class, text = _model_class(config, source, assumed), config.get_text_config()
    if text is not config and model_class.config_class is type(text):  # the language model of a larger one
        config, text.quantization_config = text, quantization
    if model_class.__name__.endswith("SequenceClassification") and getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0  # a decoder classifies no batch without one, so its trainer sets it
    model = model_class._from_config(config, dtype=dtype)
    if method:
        unstack_experts(model, method)
    _keep_in_float32(model, dtype)
    return model, dtype


def for_timm(source: str, content: Document) -> Document:
    """A timm configuration, as transformers reads it."""
    if find_spec("timm") is None:
        raise InputError(
            f"{source}: this model needs timm, which is not installed. "
            'In the recompute-planner folder, run: pip install ".[timm]"'
        )
    import timm

    name = content["architecture"]
    # timm would take a name such as "hf-hub:owner/model" as an order to fetch it.
    if not (isinstance(name, str) and ":" not in name and timm.is_model(name)):
        hint = suggest(str(name), timm.list_models())
        raise InputError(f"{source}: timm {timm.__version__} has no architecture {quote(name)}.{hint}")
    usual = timm.get_pretrained_cfg(name.partition(".")[0])
    defaults = {"num_classes": usual.num_classes, "pretrained_cfg": {"input_size": usual.input_size}} if usual else {}
    content = defaults | content
    kind = "TimmWrapperForImageClassification" if content.get("num_classes") else "TimmWrapperModel"
    return {"architectures": [kind], **content, "model_type": "timm_wrapper"}


def _configuration(source: str, content: Document) -> Any:
    kind = content.get("model_type")
    if not (isinstance(kind, str) and kind):
        raise InputError(f'{source}: "model_type" must name a family of models, such as "llama"')
    if not isinstance(content.get("quantization_config") or {}, dict):
        raise InputError(f'{source}: "quantization_config" must be an object')
    if kind not in transformers.CONFIG_MAPPING:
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


def _model_class(config: Any, source: str, assumed: list[str]) -> Any:
    names = config.architectures or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError(f'{source}: "architectures" must be a list of class names')
    if found := next(filter(None, (_class_named(name, config) for name in names)), None):
        return found
    family = type(config).__name__.removesuffix("Config")
    same_task = (_class_named(family + task, config) for name in names for task in _TASK_IN_NAME.findall(name))
    mappings = (
        getattr(transformers, name) for name in (*(f"MODEL_FOR_{task}_MAPPING" for task in _TASKS), "MODEL_MAPPING")
    )
    usual = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    if (found := next(filter(None, same_task), None) or next(usual, None)) is None:
        raise InputError(f'{source}: name one of the classes of transformers under "architectures"')
    found = found[0] if isinstance(found, tuple) else found
    if names and found.__name__ not in names:  # a model type may be another name for a family
        assumed.append(
            f"transformers has no class {quote(names[0])} for the model type {quote(config.model_type)}, so these "
            f"figures are those of {found.__name__}. To count the model's own code, build it in a script."
        )
    return found


def _class_named(name: str, config: Any) -> Any:
    found: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(found, "__mro__", ()):
        return None
    # A class may read a configuration of another type, such as a part of the same family, if it lives beside it.
    family = type(config).__module__.rpartition(".")[0]
    return found if found.__module__.startswith(f"{family}.") or isinstance(config, found.config_class) else None


def _keep_in_float32(model: Any, dtype: Any) -> None:
    """As loading does for layers that would overflow in float16, or that need the precision in either 16-bit type."""
    lists = {"_keep_in_fp32_modules": (torch.float16,), "_keep_in_fp32_modules_strict": (torch.float16, torch.bfloat16)}
    patterns = [name for key, types in lists.items() if dtype in types for name in getattr(model, key, None) or ()]
    for path, tensor in model.state_dict(keep_vars=True).items() if patterns else ():
        if tensor.is_floating_point() and any(re.search(pattern.replace("*", ".*"), path) for pattern in patterns):
            tensor.data = tensor.data.float()
