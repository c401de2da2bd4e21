"""A Hugging Face model from its configuration alone, with inputs and labels for its task. No weights are read."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import transformers

from ...importing.configurations import MOST_MODULES, library_of, unknown_words_named
from ...importing.options import SETUPS, ImportOptions
from ...importing.user_code import failures_explained
from ...support.documents import Document
from ...support.errors import InputError, quote
from . import diffusion, hub, model_classes
from .example import Example
from .task_inputs import Inputs, longest_seq, task_inputs
from .untrusted_config import hub_switched_off, lora_settings, without_code

__all__ = ["build_example", "caveats", "longest_seq", "takes_images_with_text"]

_OPTIONS = ("batch", "seq", "image_size", "dtype", "autocast", "static", "cpu_attention", *SETUPS)
_MOST_TOKENS = 2**26
# The classes that peft's tasks are trained with. Its other tasks take the base model's own class.
_ADAPTER_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def build_example(
    source: str, content: Document | hub.Resolved | None, options: ImportOptions, will_get_images: bool = False
) -> Example:
    """The model with fresh weights, in training mode. A vision-language model gets its text alone."""
    if options.images:
        raise InputError(f"{source}: --images applies only to `recompute estimate`. A graph is made from text alone.")
    options.refuse_all_but(_OPTIONS, source, "this model")
    transformers.logging.set_verbosity_error()
    replaced: list[str] = []
    found = content if isinstance(content, hub.Resolved) else hub.resolved(source, content)
    config, adapter = without_code(found.config, replaced), found.adapter
    assumed = [f"the configuration asks for {name}, and PyTorch's own kernels stand in for it." for name in replaced]
    lead = "no model can be built from this configuration: "
    with (
        failures_explained(source, lead),
        hub_switched_off(source),
        _modules_limited(source),
        unknown_words_named(config, source),
    ):
        if library_of(config) == "diffusers":
            model, dtype = diffusion.built_model(source, config, options.dtype)
            inputs = diffusion.denoising_inputs(model, source, options.image_size, assumed)
        else:
            config = _for_transformers(source, config, adapter)
            model, dtype = model_classes.built_model(source, config, options.dtype, assumed)
            inputs = task_inputs(model, source, options.image_size)
    if options.image_size and not (inputs.has_images or (will_get_images and takes_images_with_text(model))):
        raise InputError(f"{source}: --image-size does not apply to a model that is given no image.")
    if adapter:
        assumed.append(
            f"this is an adapter for {quote(adapter.get('base_model_name_or_path'))}, and is counted with that model. "
            "Load it with peft's is_trainable=True."
        )
    kwargs, axes = _tensors(inputs, _sizes(inputs, options, source), dtype)
    vocab_size = getattr(model.config.get_text_config(), "vocab_size", 1) if "input_ids" in kwargs else 1
    return Example(
        model.train(),
        kwargs=kwargs | inputs.settings,
        source=source,
        axes=axes,
        loss_only=inputs.has_loss,
        autocast=options.autocast and getattr(torch, options.autocast),
        fill_inputs=partial(_fill, kwargs, vocab_size),
        assumed=tuple(dict.fromkeys(assumed)),
        adapter=adapter and lora_settings(adapter, source),
        has_made_up_inputs=True,
    )


def takes_images_with_text(model: Any) -> bool:
    """Whether it is a vision-language model, as opposed to one that compares the two."""
    accepted = inspect.signature(model.forward).parameters
    return {"input_ids", "pixel_values"} <= accepted.keys() and "return_loss" not in accepted


def _for_transformers(source: str, content: Document, adapter: Document | None) -> Document:
    if library_of(content) == "timm" or content.get("model_type") == "timm_wrapper":
        return model_classes.for_timm(source, content)
    ending = adapter and _ADAPTER_TASKS.get(str(adapter.get("task_type")))
    if ending and (kind := content.get("model_type")) in transformers.CONFIG_MAPPING:
        return content | {"architectures": [transformers.CONFIG_MAPPING[kind].__name__.removesuffix("Config") + ending]}
    return content


@contextmanager
def _modules_limited(source: str) -> Iterator[None]:
    made = count(1)

    def check(*_: Any) -> None:
        if next(made) > MOST_MODULES:
            raise InputError(f"{source}: the model has more than the limit of {MOST_MODULES:,} modules")

    with torch.nn.modules.module.register_module_module_registration_hook(check):
        yield


def _sizes(inputs: Inputs, options: ImportOptions, source: str) -> dict[Any, int]:
    sizes = {"batch": options.batch or 1}
    if any("seq" in dims for dims in (inputs.floats | inputs.integers).values()):
        sizes["seq"] = options.seq or inputs.usual_seq
    elif options.seq:
        raise InputError(f"{source}: --seq does not apply to a model that reads no sequence.")
    if (tokens := sizes["batch"] * sizes.get("seq", 1)) > _MOST_TOKENS:
        raise InputError(f"{source}: --batch times --seq is {tokens:,}, which is past the limit of {_MOST_TOKENS:,}")
    return sizes


def _tensors(inputs: Inputs, sizes: dict[Any, int], dtype: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments, and their named axes."""
    kwargs: dict[str, Any] = {}
    shapes = inputs.floats | inputs.integers
    for path, dims in shapes.items():
        holder, _, name = path.rpartition(".")
        tensor = torch.zeros(
            [sizes.get(dim, dim) for dim in dims], dtype=dtype if path in inputs.floats else torch.long
        )
        (kwargs.setdefault(holder, {}) if holder else kwargs)[name] = tensor
    return kwargs, {
        dim: [(at, dims.index(dim)) for at, dims in enumerate(shapes.values()) if dim in dims] for dim in sizes
    }


def _fill(inputs: dict[str, Any], vocab_size: int) -> None:
    """With every row alike, a mix-up of rows would not show. The highest ids often stand for images or sounds."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in inputs.items():
        if isinstance(tensor, dict):
            _fill(tensor, vocab_size)
        elif tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator, device="cpu"))
        elif name.endswith("input_ids"):
            tensor.copy_(torch.randint(max(1, vocab_size // 2), tensor.shape, generator=generator, device="cpu"))


def caveats(example: Example, options: ImportOptions) -> list[str]:
    """What was assumed or left out."""
    config, kind = example.model.config, type(example.model).__name__
    longest = longest_seq(config)
    notes = {
        f"--seq is above the {longest} positions that the model is made for.": longest and (options.seq or 0) > longest,
        f"transformers has no fused attention for {kind}.": (
            getattr(config, "_attn_implementation", None) == "eager" and hasattr(config, "num_attention_heads")
        ),
        "the model is given text only, so its image encoder does not run.": (
            hasattr(config, "vision_config") and "pixel_values" not in example.kwargs
        ),
    }
    notes |= {f"--{dim} is not given, so it is {n}.": dim not in options.sizes for dim, n in example.sizes.items()}
    return [*example.assumed, *(note for note, applies in notes.items() if applies)]
