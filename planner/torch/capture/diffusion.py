"""A diffusers model for images, from its configuration, and the inputs of one denoising step."""

from __future__ import annotations

import inspect
from importlib.util import find_spec
from typing import Any

import torch

from ...support.documents import Document
from ...support.errors import InputError, quote, suggest
from .task_inputs import Dims, Inputs, unknown_input

_CLIP_TOKENS, _T5_TOKENS = 77, 512
_TIME_IDS = 6  # SDXL's sizes and crops of an image
_USUAL_SIDE, _USUAL_PACKED_SIDE = 512, 1024
# The pixels along one side of what the model sees as one position.
_LATENT, _PACKED_LATENT, _SANA_LATENT = 8, 16, 32
_TEXT_WIDTHS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cap_feat_dim", "cross_attention_dim")


def built_model(source: str, content: Document, dtype_name: str | None) -> tuple[Any, Any]:
    """With fresh weights, and their type."""
    if find_spec("diffusers") is None:
        raise InputError(
            f"{source}: this model needs diffusers, which is not installed. "
            'In the recompute-planner folder, run: pip install ".[diffusers]"'
        )
    import diffusers

    diffusers.logging.set_verbosity_error()
    name = str(content["_class_name"])
    if name.endswith(("Pipeline", "Scheduler")):
        raise InputError(f"{source}: {name} is not one model. Give the pipeline's folder, or its unet/config.json.")
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        hint = suggest(name, dir(diffusers))
        raise InputError(f"{source}: diffusers {diffusers.__version__} has no model class {quote(name)}.{hint}")
    dtype = getattr(torch, dtype_name or "float32")
    return found.from_config(content).to(dtype), dtype  # type: ignore[attr-defined]


def denoising_inputs(model: Any, source: str, image_size: int | None, assumed: list[str]) -> Inputs:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    first, kind = next(iter(accepted)), type(model).__name__
    if first not in ("sample", "hidden_states") or any(word in kind for word in ("1D", "3D", "Video", "Temporal")):
        raise unknown_input(model, first, source)
    channels, is_packed = config["in_channels"], not {"img_ids", "img_shapes"}.isdisjoint(accepted)
    scale = _PACKED_LATENT if is_packed else _SANA_LATENT if kind.startswith("Sana") else _LATENT if channels > 3 else 1
    usual = config.get("sample_size") or (_USUAL_PACKED_SIDE if is_packed else _USUAL_SIDE) // scale
    size = max(1, image_size // scale) if image_size else usual
    height, width = (size, size) if isinstance(size, int) else size
    assumed.append(
        f"images are {height * scale} by {width * scale} pixels, which --image-size changes. Only {kind} is counted, "
        "so latents and text embeddings are taken to be made beforehand."
    )
    floats: dict[str, Dims] = {
        first: ("batch", height * width, channels) if is_packed else ("batch", channels, height, width)
    }
    floats |= _conditions(config, accepted, height, width)
    integers: dict[str, Dims] = {"timestep": ("batch",)} if "timestep" in accepted else {}
    if "class_labels" in accepted and (config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"):
        integers["class_labels"] = ("batch",)
    if "encoder_attention_mask" in accepted and accepted["encoder_attention_mask"].default is inspect.Parameter.empty:
        raise unknown_input(model, "encoder_attention_mask", source)
    settings = {"img_shapes": [(1, height, width)]} if "img_shapes" in accepted else {}
    return Inputs(floats, integers, settings, _CLIP_TOKENS if first == "sample" else _T5_TOKENS, False, True)


def _conditions(config: Any, accepted: Any, height: int, width: int) -> dict[str, Dims]:
    """What the model is told beside the noisy image."""
    text_width = next(filter(None, map(config.get, _TEXT_WIDTHS)), None)
    axes = len(config.get("axes_dims_rope") or ())
    shapes: dict[str, Any] = {
        "encoder_hidden_states": text_width
        and ("batch", "seq", text_width if isinstance(text_width, int) else text_width[0]),
        "pooled_projections": ("batch", config.get("pooled_projection_dim")),
        "guidance": config.get("guidance_embeds") and ("batch",),
        "img_ids": (height * width, axes),
        "txt_ids": ("seq", axes),
        "controlnet_cond": ("batch", config.get("conditioning_channels"), height * _LATENT, width * _LATENT),
    }
    if config.get("addition_embed_type") == "text_time":
        pooled = config["projection_class_embeddings_input_dim"] - _TIME_IDS * config["addition_time_embed_dim"]
        shapes |= {
            "added_cond_kwargs.text_embeds": ("batch", pooled),
            "added_cond_kwargs.time_ids": ("batch", _TIME_IDS),
        }
    elif config.get("norm_type") == "ada_norm_single":
        shapes |= {"added_cond_kwargs.resolution": ("batch", 2), "added_cond_kwargs.aspect_ratio": ("batch", 1)}
    return {name: dims for name, dims in shapes.items() if name.partition(".")[0] in accepted and dims and all(dims)}
