"""The ways in which vision-language models take their images, as their processors would make them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from math import isqrt
from typing import Any, NamedTuple

import torch

from .values import on_meta

_USUAL_SIDE = 448  # for a model that takes any size


class Layout(NamedTuple):
    description: str
    # The model's arguments for a batch size, the images in each example, and a sequence length.
    tensors: Callable[[int, int, int], dict[str, Any]]


def layouts_for(model: Any, side: int | None) -> Iterator[Layout]:
    """The likeliest first."""
    accepted, images = inspect.signature(model.forward).parameters, _Images(model, side)
    if "image_grid_thw" in accepted:
        yield from images.as_rows_of_patches()
    if "aspect_ratio_ids" in accepted:
        yield images.as_padded_tiles()
    if "image_position_ids" in accepted:
        yield images.as_placed_patches()
    if "spatial_shapes" in accepted:
        yield images.as_masked_patches()
    if getattr(model.config, "image_grid_pinpoints", None):
        yield images.as_overview_and_tiles()
    if "pixel_attention_mask" in accepted:
        yield images.by_example()
    yield images.whole(with_sizes=False)
    if "image_sizes" in accepted:
        yield images.whole(with_sizes=True)


class _Images:
    def __init__(self, model: Any, side: int | None) -> None:
        self.model, self.asked_side = model, side
        self.vision = getattr(model.config, "vision_config", None) or model.config
        self.channels = self.size("num_channels", "in_channels") or 3
        self.patch = self.size("patch_size") or 14
        self.side = side or self.size("image_size") or _USUAL_SIDE
        self.description = f"{self.side} by {self.side} pixels"

    def size(self, *names: str) -> int | None:
        found = (getattr(config, name, None) for name in names for config in (self.vision, self.model.config))
        sizes = (size[0] if isinstance(size, list | tuple) and size else size for size in found)
        return next((size for size in sizes if type(size) is int), None)

    def pixels(self, *shape: int) -> Any:
        """Not zeros, which some models take for padding."""
        return torch.ones(shape, dtype=self.model.dtype, device="meta")

    def whole(self, with_sizes: bool) -> Layout:
        def tensors(batch: int, count: int, seq: int) -> dict[str, Any]:
            sizes = {"image_sizes": _repeated([self.side] * 2, batch * count)} if with_sizes else {}
            return {"pixel_values": self.pixels(batch * count, self.channels, self.side, self.side), **sizes}

        return Layout(self.description, tensors)

    def by_example(self) -> Layout:
        """As Idefics and SmolVLM."""
        shape = self.channels, self.side, self.side
        return Layout(self.description, lambda batch, count, seq: {"pixel_values": self.pixels(batch, count, *shape)})

    def as_rows_of_patches(self) -> Iterator[Layout]:
        """As Qwen's models, which merge squares of patches into tokens."""
        merge, frames = self.size("spatial_merge_size") or 2, self.size("temporal_patch_size") or 1
        grid = merge * max(1, round((self.asked_side or _USUAL_SIDE) / (merge * self.patch)))
        for row in ((self.channels * frames * self.patch**2,), (self.channels, self.patch, self.patch)):

            def tensors(batch: int, count: int, seq: int, row: tuple[int, ...] = row) -> dict[str, Any]:
                return {
                    "pixel_values": self.pixels(batch * count * grid**2, *row),
                    "image_grid_thw": _repeated([1, grid, grid], batch * count),
                }

            yield Layout(f"{grid * self.patch} by {grid * self.patch} pixels", tensors)

    def as_padded_tiles(self) -> Layout:
        """As Llama 3.2, whose text attends to the image and holds no token for it."""
        tiles = self.size("max_num_tiles") or 1

        def tensors(batch: int, count: int, seq: int) -> dict[str, Any]:
            return {
                "pixel_values": self.pixels(batch, count, tiles, self.channels, self.side, self.side),
                "aspect_ratio_ids": _ones(batch, count),
                "aspect_ratio_mask": _ones(batch, count, tiles),
                "cross_attention_mask": _ones(batch, seq, count, tiles),
            }

        return Layout(f"{tiles} tiles of {self.description}", tensors)

    def as_placed_patches(self) -> Layout:
        """As Gemma 4, which scales every image to about the same number of tokens."""
        pool, tokens = self.size("pooling_kernel_size") or 1, self.size("vision_soft_tokens_per_image") or 280
        rows = max(length for length in range(1, isqrt(tokens) + 1) if tokens % length == 0)
        asked = self.asked_side and max(1, self.asked_side // (pool * self.patch))
        height, width = pool * (asked or rows), pool * (asked or tokens // rows)
        places = [[x, y] for y in range(height) for x in range(width)]

        def tensors(batch: int, count: int, seq: int) -> dict[str, Any]:
            return {
                "pixel_values": self.pixels(batch * count, len(places), self.channels * self.patch**2),
                "image_position_ids": _repeated(places, batch * count),
            }

        return Layout(f"{height * self.patch} by {width * self.patch} pixels", tensors)

    def as_masked_patches(self) -> Layout:
        """As SigLIP 2's flexible encoder."""
        grid = 2 * max(1, self.side // (2 * self.patch))

        def tensors(batch: int, count: int, seq: int) -> dict[str, Any]:
            return {
                "pixel_values": self.pixels(batch * count, grid**2, self.channels * self.patch**2),
                "pixel_attention_mask": _ones(batch * count, grid**2),
                "spatial_shapes": _repeated([grid, grid], batch * count),
            }

        return Layout(f"{grid * self.patch} by {grid * self.patch} pixels", tensors)

    def as_overview_and_tiles(self) -> Layout:
        """As LLaVA-NeXT, which adds to a small copy of the image as many tiles as cover it."""
        tile = self.size("image_size") or _USUAL_SIDE
        side = self.asked_side or 2 * tile

        def tensors(batch: int, count: int, seq: int) -> dict[str, Any]:
            count_tiles = sys.modules[type(self.model).__module__].image_size_to_num_patches
            tiles = count_tiles([side, side], self.model.config.image_grid_pinpoints, tile)
            return {
                "pixel_values": self.pixels(batch * count, tiles, self.channels, tile, tile),
                "image_sizes": _repeated([side, side], batch * count),
            }

        return Layout(f"{side} by {side} pixels", tensors)


def _repeated(row: list[Any], times: int) -> Any:
    return on_meta(torch.tensor([row] * times))


def _ones(*shape: int) -> Any:
    return torch.ones(shape, dtype=torch.long, device="meta")
