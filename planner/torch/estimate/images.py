"""Gives a vision-language model its images, and the tokens that stand for them in its text.

A configuration does not say how its model takes images. Each layout that suits the model's arguments is tried, the
model's own encoder tells how many tokens an image becomes, and the first layout on which the whole model runs is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch

from ...importing.options import ImportOptions
from ...importing.user_code import cause_of
from ...support.errors import InputError
from ...support.names import counted
from .. import compat
from ..capture.example import Example
from ..capture.huggingface import takes_images_with_text
from ..capture.shorten import shortened
from .image_layouts import Layout, layouts_for
from .values import literals_remembered, on_meta

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_TEXT_TOKENS = 2  # at the least, after the images


def with_images(example: Example, options: ImportOptions) -> Example:
    """The example as it is, if its model takes no images beside its text. Call this under `Weightless`."""
    model, count = example.model, 1 if options.images is None else options.images
    if not (takes_images_with_text(model) and "input_ids" in example.kwargs):
        if options.images is not None:
            raise InputError(f"{example.source}: --images applies only to a vision-language model")
        return example
    if not count:
        return example
    try:
        layout, tokens = _working_layout(example, options.image_size)
        sizes = example.sizes | ({} if options.seq else {"seq": example.sizes["seq"] + count * tokens})
        kwargs_at = partial(_kwargs, example, layout, tokens, count)
        kwargs = kwargs_at(sizes)
    except InputError as error:
        if options.images or options.image_size:
            raise
        reason = str(error).removeprefix(f"{example.source}: ")
        return replace(example, assumed=(*example.assumed, f"no image is counted: {reason}"))
    share = f", which take{'s' * (count == 1)} {count * tokens:,} of its tokens" * bool(tokens)
    note = (
        f"each example has {counted(count, 'image')} of {layout.description}{share}. "
        "If your processor cuts an image into more tiles, count each with --images. --images 0 is text alone."
    )
    axes = {"batch": [(0, 0)], "seq": [(0, 1)]}
    return replace(example, kwargs=kwargs, axes=axes, kwargs_at=kwargs_at, assumed=(*example.assumed, note))


def _working_layout(example: Example, side: int | None) -> tuple[Layout, int]:
    """And the tokens that one image takes."""
    model, failures = example.model, []
    for layout in layouts_for(model, side):
        try:
            with torch.no_grad(), literals_remembered():
                tokens = _tokens_per_image(model, layout)
                _run_briefly(model, _kwargs(example, layout, tokens, 1, {"batch": 1, "seq": tokens + 1 + _TEXT_TOKENS}))
            return layout, tokens
        except Exception as error:  # the model's own, on inputs that it does not take
            failures.append(error)
    size = f" of {side} pixels" * bool(side)
    raise InputError(
        f"{example.source}: {type(model).__name__} does not run on the images{size} that were made for it. "
        f"Build the model and its inputs in a script. The failure was: {cause_of(failures[0])}"
    )


def _run_briefly(model: Any, kwargs: dict[str, Any]) -> None:
    with shortened(model), suppress(Exception):  # a model that counts its layers runs whole
        model(**kwargs)
        return
    model(**kwargs)


def _tokens_per_image(model: Any, layout: Layout) -> int:
    encode = next((part.get_image_features for part in model.modules() if hasattr(part, "get_image_features")), None)
    if encode is None or _image_token(model.config) is None:
        return 0
    images, accepted = layout.tensors(1, 1, 1), inspect.signature(encode).parameters
    stated = {name: item for name in accepted if (item := getattr(model.config, name, None)) is not None}
    made = encode(**stated | {name: tensor for name, tensor in images.items() if name in accepted})
    for name in ("pooler_output", "last_hidden_state"):
        if (features := getattr(made, name, None)) is not None:
            made = features
            break
    return sum(prod(leaf.shape[:-1]) for leaf in compat.tree_leaves(made))


def _image_token(config: Any) -> int | None:
    token: int | None = getattr(config, "image_token_id", getattr(config, "image_token_index", None))
    return token


def _kwargs(example: Example, layout: Layout, tokens: int, count: int, sizes: Mapping[str, int]) -> dict[str, Any]:
    model, batch, seq = example.model, sizes["batch"], sizes["seq"]
    if tokens and seq < (least := count * (tokens + 1) + _TEXT_TOKENS):
        raise InputError(
            f"{example.source}: an image takes {tokens:,} tokens, so --seq must be at least {least:,} to hold "
            f"{counted(count, 'image')}. --images 0 is text alone."
        )
    ids = torch.zeros(seq, dtype=torch.long)
    is_image = torch.zeros_like(ids)
    for start in range(1, count * (tokens + 1), tokens + 1) if tokens else ():
        ids[start - 1] = getattr(model.config, "vision_start_token_id", None) or int(not _image_token(model.config))
        ids[start : start + tokens], is_image[start : start + tokens] = _image_token(model.config), 1
    accepted = inspect.signature(model.forward).parameters
    rows = {"input_ids": ids} | {name: is_image for name in _TOKEN_TYPES if name in accepted and tokens}
    others = example.resized({"batch": batch, "seq": seq}).kwargs
    made = {name: on_meta(row).repeat(batch, 1) for name, row in rows.items()} | layout.tensors(batch, count, seq)
    return made | {name: item for name, item in others.items() if name not in made}
