"""A loss that never makes whole logits, as Liger-Kernel's and torchtune's do, recorded in place of the model's own.

The model's code runs as it is. Its *logits*, which are the head's result and all that is made from it at that width,
take no memory and no time. In their place stand one chunk of logits, which its gradient overwrites, the head's
products a chunk at a time, and one kernel for each chunk's loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...cost.kernels import STREAMING_SHARE
from ...cost.trace import ACTIVATIONS
from .. import compat
from .op_costs import cost_of
from .origins import is_under_checkpoint
from .recorder import Recorder

aten = torch.ops.aten

_PRODUCTS = frozenset({aten.mm.default, aten.addmm.default, aten.bmm.default})
_ZERO_FILLS = frozenset({aten.new_zeros.default, aten.zeros.default})  # with which indexing begins its gradient
_NORMALISERS = frozenset({"_log_softmax", "logsumexp"})
_PASSES = 3  # the loss reads a chunk twice, and writes its gradient
_FEWEST_CHUNKS, _FEWEST_ROWS = 8, 256


class HeadFinder:
    """A head is a product with a weight that widens to as many classes as a log-softmax then runs over."""

    def __init__(self) -> None:
        self.classes: int | None = None
        self._widths: set[int] = set()

    def __call__(self, op: Any, args: Any, results: Sequence[Any]) -> bool:
        if op in _PRODUCTS:
            depth, width = args[-1].shape[-2:]
            if width > depth and _is_weight(args[-1]) and compat.backward_id() == -1:
                self._widths.add(width)
        elif op.overloadpacket.__name__ in _NORMALISERS and args[0].dim() > 1:
            axes = args[1] if isinstance(args[1], list | tuple) else [args[1]]
            found = {args[0].shape[axis] for axis in axes} & self._widths
            self.classes = max([self.classes or 0, *found]) or None
        return False


class FusedLoss:
    def __init__(self, recorder: Recorder, classes: int) -> None:
        self.recorder, self.classes, self.chunks = recorder, classes, 1
        # By the storage of each tensor of logits: the chunk that stands for it, and lives as long as any of them.
        self._logits: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._lengths: set[int] = set()

    def __call__(self, op: Any, args: Any, results: Sequence[Any]) -> bool:
        if op in _PRODUCTS:
            return self._product(op, args, results[0])
        if not self._logits:
            return False
        wide = [each for each in results if self._is_wide(each)]
        chunk = next((found for each in compat.tree_leaves(args) if (found := self._chunk_of(each)) is not None), None)
        if chunk is None and op in _ZERO_FILLS and results[0].numel() in self._lengths:
            chunk = next(iter(self._logits.values()))
        if chunk is None or not wide:
            return False
        for logits in wide:
            self._stand_in(logits, chunk)
        return True

    def _is_wide(self, item: Any) -> bool:
        return isinstance(item, torch.Tensor) and self.classes in item.shape and item.numel() > self.classes

    def _chunk_of(self, item: Any) -> Any:
        return self._logits.get(item.untyped_storage()) if isinstance(item, torch.Tensor) else None

    def _stand_in(self, logits: Any, chunk: Any) -> None:
        self._logits[logits.untyped_storage()] = chunk
        self._lengths.add(logits.numel())

    def _product(self, op: Any, args: Any, result: Any) -> bool:
        left, right = args[-2:]
        operands = [each for each in (left, right) if self._chunk_of(each) is not None]
        if compat.backward_id() != -1:
            if operands:
                self.recorder.mark([result], ACTIVATIONS)
                self._launch_chunks(left, right, is_summed=left.shape[-1] != self.classes)
            return bool(operands)
        for operand in operands:  # a later layer reads it, so it only had the width of logits
            del self._logits[operand.untyped_storage()]
            self.recorder.mark([operand], ACTIVATIONS)
        if right.shape[-1] != self.classes or not _is_weight(right) or is_under_checkpoint():
            return False
        self._begin(left, right, result)
        return True

    def _begin(self, hidden: Any, weight: Any, logits: Any) -> None:
        rows, recorder = logits.numel() // self.classes, self.recorder
        # Liger makes a chunk as large as the hidden states. With few rows that would be slow, for little memory.
        most = min(-(-self.classes // hidden.shape[-1]), max(_FEWEST_CHUNKS, rows // _FEWEST_ROWS))
        self.chunks = max(1, min(rows, most))
        width = -(-self.classes // self.chunks)
        # A round width has no large prime factor, by which `Trace.rescaled` would take it for a batch.
        unit = 1 << max(0, width.bit_length() - 3)
        chunk = logits.new_empty(rows, -(-width // unit) * unit)
        recorder.mark([chunk], ACTIVATIONS)
        self._stand_in(logits, chunk)
        self._launch_chunks(hidden, weight, is_summed=False)
        moved_bytes = _PASSES * logits.nbytes / self.chunks
        for _ in range(self.chunks):
            recorder.launch(moved_bytes / (recorder.device.bytes_per_s * STREAMING_SHARE) * 1e6)

    def _launch_chunks(self, left: Any, right: Any, is_summed: bool) -> None:
        """The weight's gradient `is_summed` over the rows, so each chunk reads it and writes it back."""
        rows = -(-(left.shape[-1] if is_summed else left.numel() // left.shape[-1]) // self.chunks)
        depth, width = rows if is_summed else left.shape[-1], right.shape[-1]
        result = left.new_empty(left.shape[-2] if is_summed else rows, width)
        operands = left.new_empty(len(result), depth), left.new_empty(depth, width)
        op, args = (aten.addmm.default, (result, *operands)) if is_summed else (aten.mm.default, operands)
        time_us = cost_of(op, args, {}, [result], self.recorder.device).time_us
        for _ in range(self.chunks):
            self.recorder.launch(time_us)


def _is_weight(matrix: Any) -> bool:
    """One matrix for the whole batch, which attention's keys are not."""
    return bool(matrix.dim() == 2 or matrix.stride(0) == 0)
