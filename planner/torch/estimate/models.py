"""Makes a source's model on the `meta` device, afresh for each set-up and size that is asked about."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...importing.options import ImportOptions
from ...importing.user_code import Script, failures_explained
from ...support.documents import Document
from ...support.errors import InputError, require
from ..capture.example import Example
from ..capture.quantized import UnpackedLinear
from ..capture.quantizing import pack_again, replace_layers
from ..capture.setups import Setup, set_up
from ..capture.unallocated import CudaMeans, construction
from .cuda import CAPABILITY
from .values import on_meta
from .weightless import Weightless


class Models:
    """`build` gives an example, what was assumed in making it, and whether its model depends on the sizes."""

    def __init__(self, name: str, build: Callable[[ImportOptions], tuple[Example, list[str], bool]]) -> None:
        self.name, self._build = name, build
        self._latest: tuple[ImportOptions, Setup] | None = None

    def setup(self, options: ImportOptions) -> Setup:
        unsized = replace(options, batch=None, seq=None)
        if self._latest and self._latest[0] == unsized:
            with Weightless():
                return replace(self._latest[1], example=self._latest[1].example.resized(options.sizes))
        example, notes, has_sizes = self._build(options)
        if not isinstance(example.model, torch.nn.Module):
            raise InputError(f"{example.source}: an estimate needs a PyTorch nn.Module, as planner.torch.apply does")
        with failures_explained(example.source):
            example = _on_meta(example)
            with torch.device("meta"), Weightless():
                setup = set_up(example, options, capability=CAPABILITY.get())
                if pack_again(setup.example.model):
                    setup.notes.append(
                        "The layers of bitsandbytes are frozen, and unpacked one at a time in each pass."
                    )
        setup.notes += notes
        self._latest = None if has_sizes else (unsized, setup)
        return setup


def pretrained_models(source: str, config: Document | None, name: str) -> Models:
    require("transformers", "huggingface")
    from ..capture import hub, huggingface
    from .images import with_images

    found = hub.resolved(source, config)

    def build(options: ImportOptions) -> tuple[Example, list[str], bool]:
        with torch.device("meta"), Weightless():
            example = huggingface.build_example(source, found, replace(options, images=None), will_get_images=True)
        with Weightless():
            example = with_images(_on_meta(example), options)
        return example, [_as_sentence(note) for note in huggingface.caveats(example, options)], False

    return Models(name, build)


def _as_sentence(note: str) -> str:
    return note if note.startswith("transformers") else f"{note[0].upper()}{note[1:]}"


def script_models(source: str) -> Models:
    script = Script(source)

    def build(options: ImportOptions) -> tuple[Example, list[str], bool]:
        with construction(real_bytes=0), CudaMeans("cpu"):
            result, sizes = script.call(options.sizes)
        return Example.from_result(result, source).adjusted(options, sizes), [], script.takes_sizes

    return Models(f"{script.path.stem}:{script.function}", build)


def live_models(model: Any, inputs: Any) -> Models:
    name = type(model).__name__
    example = Example.from_result((model, inputs), name)

    def build(options: ImportOptions) -> tuple[Example, list[str], bool]:
        with failures_explained(name):
            stand_ins = _stand_ins(example.model) if isinstance(example.model, torch.nn.Module) else {}
            twin = copy.deepcopy(example.model, stand_ins)
        return replace(example, model=twin).adjusted(options, options.sizes), [], False

    return Models(name, build)


def _on_meta(example: Example) -> Example:
    replace_layers(example.model, lambda layer: UnpackedLinear(layer) if UnpackedLinear.is_needed_for(layer) else None)
    stand_ins = _stand_ins(example.model)
    for module in example.model.modules():
        named = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
        for name, tensor in named:
            if not tensor.is_meta:
                setattr(module, name, stand_ins[id(tensor)])
    return example.with_tensors(lambda _, t: t if t.is_meta else on_meta(t).requires_grad_(t.requires_grad))


def _stand_ins(model: Any) -> dict[int, Any]:
    """By id, for each weight, buffer and packed layer. Only a buffer's contents may steer the model's code."""
    weights = {
        id(weight): torch.nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in model.parameters()
    }
    packed = {id(layer): UnpackedLinear(layer) for layer in model.modules() if UnpackedLinear.is_needed_for(layer)}
    return weights | packed | {id(buffer): on_meta(buffer) for buffer in model.buffers()}
