"""A fused plan is fixed when it is compiled. These notice a step that holds more than it was planned for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from ..global_settings import GlobalSettings
from . import pieces
from .fused_plan import Fused
from .shared import OTHER_CODE, Shared

MEASURED_CALLS = 2  # an accelerator's first is not typical


def checked(
    compiled: Callable[..., Any], fused: Fused, shared: Shared, on_backward: Callable[[GlobalSettings], None]
) -> Callable[..., Any]:
    """`on_backward` is told the global settings of a call just before that call's backward runs."""
    accumulates = shared.request.settings.accumulate

    def run(*args: Any) -> Any:
        shared.last_plan = fused.plan
        if any(isinstance(arg, torch.Tensor) and arg.grad_fn is not None for arg in args):
            shared.note_pieces(OTHER_CODE)
        weights = {id(weight): weight.nbytes for weight in pieces.trained(args)}
        gradient_bytes = pieces.gradient_bytes(args)
        held = {
            "gradients are held from an earlier step. Give the backend accumulate=True": gradient_bytes
            * (not accumulates),
            "DDP's buckets are held too. Give the backend a reserve": max(
                0, pieces.bucket_bytes(sum(weights.values()), bool(gradient_bytes)) - shared.request.reserve_bytes
            ),
            "an earlier forward pass is still held": sum(each.saved_bytes for each in shared.ledger.waiting),
        }
        if any(held.values()) and not shared.is_in_pieces:
            shared.note_peak(fused.plan.peak_bytes + sum(held.values()), max(held, key=held.__getitem__))
        piece, before = pieces.Piece(id(fused), weights, saved_bytes=fused.peak.turn), compat.next_sequence_nr()
        if shared.between is not None:
            shared.between.begin_piece(args)
        settings = GlobalSettings.now()
        outputs = compiled(*args)
        if shared.between is not None:
            shared.between.end_piece(
                fused.plan.peak_bytes + gradient_bytes * (not accumulates), outputs, fused.peak.turn
            )
        shared.ledger.forward_ran(piece)

        def before_backward(_gradients: Any) -> None:
            on_backward(settings)
            made_bytes = shared.ledger.backward_began(piece) * (not (gradient_bytes or accumulates))
            peak_bytes = fused.peak.retained if compat.backward_keeps_graph() else fused.peak.backward
            if not shared.is_in_pieces:
                shared.check_backward(fused.plan, fused.resident_bytes + peak_bytes, {pieces.MADE_EARLIER: made_bytes})

        if (node := pieces.node_behind(outputs, before)) is not None:
            node.register_prehook(before_backward)
        return outputs

    return run


def measuring_custom_ops(half: Callable[..., Any], fused: Fused, shared: Shared) -> Callable[..., Any]:
    """Only the real step can tell a custom op's scratch memory."""
    calls = 0

    class Measuring(compat.TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if str(op) not in fused.peak.at_custom_ops:
                return op(*args, **kwargs or {})
            key = repr((op, [getattr(arg, "shape", None) for arg in args]))
            result = shared.probe.observe(key, fused.device, op, *args, **kwargs or {})
            if (cost := shared.probe.costs.get(key)) is not None:
                peak_bytes = fused.resident_bytes + fused.peak.at_custom_ops[str(op)] + cost.workspace_bytes
                peak_bytes -= min(cost.workspace_bytes, shared.request.reserve_bytes)
                shared.note_peak(peak_bytes, f"{op} needs scratch memory. Give the backend a reserve for it")
            return result

    def run(args: list[Any]) -> Any:
        nonlocal calls
        calls += 1
        if calls > MEASURED_CALLS:
            return half(args)
        with Measuring():
            return half(args)

    return run
