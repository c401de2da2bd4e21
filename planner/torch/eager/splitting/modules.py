"""Runs a whole MLP or norm in chunks of rows, where no single product could stand for it.

That is so if its layers are quantized, adapted or fused. The module is given a deferred input, and all that it does to
that stays deferred until it returns. Its Python runs once, and any call that is not known to treat rows independently
makes everything whole, as eager would have it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import compat
from ..op_info import is_plain
from ..record import without_numbers
from . import counts
from .deferred import Deferred
from .expression import Modes, RowOp, Rows, in_order
from .pending import Pending, Site, fixed
from .recomputed import recomputed
from .sites import Splitter

_MLP_NAMES = ("mlp", "feedforward")


def chunked_width(module: nn.Module) -> int | None:
    """Of its widest layer, or 0 for a norm. None if it is no such module."""
    name, home = type(module).__name__.lower(), type(module).__module__
    if name.endswith("norm") and not home.startswith("torch."):
        return 0
    if not any(word in name for word in _MLP_NAMES):
        return None
    layers = [part for part in module.modules() if isinstance(getattr(part, "out_features", None), int)]
    is_plain_mlp = all(type(layer) is nn.Linear for layer in layers) and not _is_fused(module)
    return None if is_plain_mlp or not layers else max(int(layer.out_features) for layer in layers)


def _is_fused(module: nn.Module) -> bool:
    """Liger also patches the forward of a model that has been built."""
    return (getattr(module.forward, "__module__", None) or "").startswith("liger_kernel")


def call_in_chunks(
    splitter: Splitter, module: nn.Module, path: str, width: int, call: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """If that is worth it."""
    if (given := _deferred_input(splitter, module, path, width, args)) is None:
        with splitter.suspended():  # an adapter's product would be deferred in vain, and hold more for it
            return call(*args, **kwargs)
    root, site = given.pending, given.pending.sites[0]
    try:
        with splitter.suspended():
            result = call(given, *args[1:], **kwargs)
    finally:
        site.is_open = False
    del given
    with site.running():
        return _evaluated(splitter, root, result)


@compat.untraced
def _deferred_input(splitter: Splitter, module: nn.Module, path: str, width: int, args: Any) -> Deferred | None:
    host = splitter.host
    with compat.overrides_off():
        if not (args and type(x := args[0]) is torch.Tensor and x.dim() > 1 and x.is_floating_point() and is_plain(x)):
            return None
        rows, key = x.shape[:-1].numel(), (*host.segments.key[1:3], (without_numbers(path), splitter.number(path)))
        if not splitter.may_defer(x, rows) or not host.taper.is_taping or host.taper.tape.template is not None:  # type: ignore[union-attr]
            return None
        # Chunks would draw other masks.
        if any(isinstance(part, nn.Dropout) and part.training and part.p for part in module.modules()):
            return None
        if not splitter.is_worth_deferring(key, 4 * rows * (width or x.shape[-1]), None):
            return None
        modes = Modes.present(x.device.type)
        site = Site(splitter, key, path, x.device, width, host.segments.unit, modes.with_grad, is_open=True)
        first = RowOp(_itself, (Rows(fixed(x, 0, True).reshape(rows, -1)),), modes, site)
        pending = Pending((lambda: x, (), {}), first, x.shape, x.dtype, modes)
        pending.is_given, host.taper.is_self_contained = True, False
        return Deferred.of(pending)


def _itself(chunk: torch.Tensor) -> torch.Tensor:
    return chunk


@compat.untraced
def _evaluated(splitter: Splitter, root: Pending, result: Any) -> Any:
    last = result.pending if isinstance(result, Deferred) else None
    others = [each for each in root.later() if each.tensor() is not None and each is not root and each is not last]
    if last is None or others or not _is_self_contained(root, last):
        root.make()
        return result if last is None else last.make()
    rows, site = last.row_count, root.sites[0]
    count = (
        splitter.count_for_module(last)
        if splitter.host.meter.recording
        else -(-rows // (splitter.planned_rows(site.key) or rows))
    )
    if count < 2:
        return last.make()
    last.check()
    site.count = count
    splitter.note_chunks(site, count, -(-rows // count))
    splitter.log.modules.add(without_numbers(site.path))
    with splitter.keeping_only_inputs(last) as done:
        last.value = done(recomputed(last, count))
    root.value = root.call[0]()
    return last.value


def _is_self_contained(root: Pending, last: Pending) -> bool:
    """Whether it follows row by row from the module's input, of which nothing has been made."""
    if last is root or last.base is not None or any(each.is_made for each in last.earlier()):
        return False
    is_in_order = all(part.index is None for part in in_order([last.rows]) if isinstance(part, Rows))
    return is_in_order and last.is_by_rows and last.sites == root.sites and last.row_count >= counts.FEWEST_ROWS


compat.untraced(call_in_chunks, callees_too=False)
