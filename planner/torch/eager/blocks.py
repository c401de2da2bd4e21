"""The modules that an expert would checkpoint: a model's repeated layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from math import isqrt

from torch import nn

from .. import compat

_LISTS = (nn.ModuleList, nn.Sequential)
_MOST_IN_A_BRANCH = 4


@dataclass(frozen=True)
class Place:
    """Where a module stands in the model."""

    path: str
    block: int | None = None
    starts_block: bool = False
    ends_block: bool = False
    is_unit: bool = False  # of FSDP, which has its weights only during its own passes
    is_compiled: bool = False
    has_fast_path: bool = False  # that PyTorch takes in evaluation, unless a function mode is on
    chunked_width: int | None = None  # if it may run in chunks as a whole
    mark: str | None = None  # if `keep` or `recompute` names it


def has_fast_path(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder)


def find_blocks(model: nn.Module) -> list[list[nn.Module]]:
    """Each block is one layer, or a run of layers too small to stand alone. With no list of layers, the children."""
    # A list of one layer may be called again and again, as ALBERT's is.
    lone = (part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == 1)
    blocks = list(_blocks_in(model)) or [list(part) for part in lone if _has_children(part[0])][:1]
    while not blocks and len(children := list(model.children())) == 1:
        model = children[0]
    return blocks or _runs(list(model.children()))


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The blocks that are one module with parts, and not the only one of their class."""
    layers = list(dict.fromkeys(block[0] for block in _blocks_in(model) if len(block) == 1 and _has_children(block[0])))
    counts = Counter(map(type, layers))
    return [layer for layer in layers if counts[type(layer)] > 1]


def _blocks_in(module: nn.Module) -> Iterator[list[nn.Module]]:
    children = list(module.children())
    if not isinstance(module, _LISTS) or len(children) < 2:
        # Layers are also written out one by one, as a U-Net's `down1` to `down4` are.
        kinds = [type(child) for child in children]
        for child in children:
            is_repeated = kinds.count(type(child)) > 1 and not isinstance(child, _LISTS) and _has_children(child)
            inner = list(_blocks_in(child))
            yield from [[child]] if (is_repeated and not _is_stage(child, inner)) else inner
        return
    for has_children, run in groupby(children, _has_children):
        if not has_children:
            yield from _runs(list(run))
            continue
        for child in run:
            inner = list(_blocks_in(child))
            is_never_called = isinstance(child, nn.ModuleList | nn.ModuleDict)
            yield from (inner or [list(child.children())]) if is_never_called or _is_stage(child, inner) else [[child]]


def _has_children(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def _is_stage(module: nn.Module, inner: list[list[nn.Module]]) -> bool:
    """Whether it is little more than a list of like layers, as a ResNet's stage is, and an expert layer is not."""
    layers = [compat.uncompiled(block[0]) for block in inner if _has_children(block[0])]
    inside = {id(part) for layer in layers for part in layer.modules()}
    others = [
        part for part in module.modules() if id(part) not in inside and next(part.parameters(False), None) is not None
    ]
    if len(layers) <= _MOST_IN_A_BRANCH and all(_matrix_count(layer) == 1 for layer in layers):
        return False  # a residual block's few convolutions, each with its norm
    firsts = {block[0] for block in inner}
    parents = [part for part in module.modules() if not firsts.isdisjoint(part.children())]
    if len(parents) > 1 and not any(isinstance(part, _LISTS) for part in parents):
        return False  # adapters that someone has put around the linear layers of both attention and the MLP
    return len(layers) > 1 and len(others) <= 2 and len({type(layer) for layer in layers}) <= max(1, len(layers) // 2)


def _matrix_count(module: nn.Module) -> int:
    return sum(not nn.parameter.is_lazy(weight) and weight.dim() > 1 for weight in module.parameters())


def _runs(layers: list[nn.Module]) -> list[list[nn.Module]]:
    """A recurrent layer holds far more than its input. Others do not, so they go in runs of about the root."""
    if (len({type(layer) for layer in layers}) == 1 and isinstance(layers[0], nn.RNNBase)) or all(
        map(_has_children, layers)
    ):
        return [[layer] for layer in layers]
    length = max(2, isqrt(len(layers)) + 1)
    widths = list(accumulate(layers, lambda width, layer: getattr(layer, "out_features", width), initial=0))
    cuts = [0]
    while cuts[-1] < len(layers):  # each is where the least would be kept, and so not inside an MLP
        cuts.append(min(range(cuts[-1] + length, cuts[-1] + 2 * length), key=lambda at: widths[min(at, len(layers))]))
    return [layers[start:stop] for start, stop in pairwise(cuts)]
