"""What a stretch of wide ops holds, and how many chunks it is best run in. Only a recorded step works this out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import compat
from ..host_time import HOST_US, TAPED
from ..op_calls import OpCall
from ..op_info import tensors_in
from ..tracker import Tracker
from . import chunks
from .expression import Expression, Leaf, RowOp, Rows, Weight, evaluate
from .products import SharedWeight

FEWEST_ROWS = 4
DEFERRING_US = 100 * HOST_US  # for a stretch that runs in chunks, however few
_OPS_IN_A_CHUNK = 16  # that pick its rows and gather its results, with the engine's start counted as a few
_CAUTION = 1.1  # a footprint is scaled from a few rows
_SMALLEST_CHUNK_BYTES = 5 * 2**19  # for the lowest peak: below it, calling the kernels takes longer than running them
_SHARE_WORTH_A_CHUNK = 0.05  # of all that is held


class Footprint(NamedTuple):
    """Of a stretch that is not split."""

    forward_bytes: int
    saved_bytes: int
    backward_bytes: int
    retained_bytes: int  # in a backward pass that frees nothing that was saved

    @property
    def most_bytes(self) -> int:
        return max(self.forward_bytes, self.backward_bytes)


class Gauge:
    """Reads the part of the step's memory that grows with the rows, during a trial on a few."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._peak_bytes = tracker, 0

    def __contains__(self, shape: Any) -> bool:
        """Whether a tensor of this shape is a weight's kin, such as an unpacked one."""
        return len(shape) == 2 and min(shape) > FEWEST_ROWS

    def live_bytes(self) -> int:
        return self._tracker.seen.scaled_bytes + self._tracker.unseen.scaled_bytes

    def note(self, call: OpCall) -> None:
        """Workspace beyond a wider copy of the rows is a weight's too."""
        row_bytes = sum(each.nbytes for each in (*call.operands, *call.results) if FEWEST_ROWS in each.shape)
        self._peak_bytes = max(self._peak_bytes, self.live_bytes() + min(call.workspace_bytes, 2 * row_bytes))

    def take_peak(self) -> int:
        """Since it was last taken."""
        peak_bytes, self._peak_bytes = max(self._peak_bytes, self.live_bytes()), 0
        return peak_bytes


def footprint_of(
    parts: list[Expression], results: list[Expression], rows: int, is_summed: bool, gauge: Gauge
) -> Footprint:
    """Measured on the first few rows. The weights get no gradient here, so all of it grows with the rows.

    All results but the first are only held by the user's code meanwhile.
    """
    few, given = min(rows, FEWEST_ROWS), dict[Any, Any]()
    for leaf in (part for part in parts if isinstance(part, Leaf)):
        tensor = leaf.tensor.detach()
        if isinstance(leaf, Rows):
            given[leaf] = chunks.rows_of(leaf, tensor, 0, few).requires_grad_(leaf.tensor.requires_grad)
        elif isinstance(leaf, Weight):  # with a gate, its product saves the input, as eager's would
            gate = tensor.detach().requires_grad_() if leaf.tensor.requires_grad else None
            given[leaf] = SharedWeight(tensor.to(leaf.dtype), gate)
        else:
            given[leaf] = tensor
    held = list(given.values())
    start_bytes, _ = gauge.live_bytes(), gauge.take_peak()
    with chunks.unhooked():
        made = evaluate(parts, results, given, torch.is_grad_enabled())[0]
    given.clear()
    made = made if isinstance(made, torch.Tensor) else made[0]
    # The record has the result and its gradient, whole, unless they are summed away.
    result_bytes: int = made.nbytes * (not is_summed)
    forward_bytes, saved_bytes = gauge.take_peak(), gauge.live_bytes() - result_bytes

    def backward_bytes(keeps_graph: bool) -> int:
        if not made.requires_grad:
            return saved_bytes
        gauge.take_peak()
        compat.run_engine((made,), (torch.ones_like(made),), keeps_graph)
        for tensor in tensors_in(held):
            tensor.grad = None
        return gauge.take_peak() - 2 * result_bytes

    retained_bytes = backward_bytes(keeps_graph=True)
    sizes = forward_bytes, saved_bytes, backward_bytes(keeps_graph=False), retained_bytes
    return Footprint(*(max(0, size - start_bytes) * rows // few for size in sizes))


def chunk_us(parts: list[Expression], bytes_per_s: float) -> float:
    """What each chunk adds. It reads each weight for two products, and reads and writes the sum of its gradient."""
    weights = [part.tensor for part in parts if isinstance(part, Weight)]
    moved_bytes = sum(2 * weight.nbytes + 8 * weight.numel() * weight.requires_grad for weight in weights)
    return float(
        1e6 * moved_bytes / bytes_per_s
        + HOST_US * TAPED.forward * (_OPS_IN_A_CHUNK + 3 * sum(isinstance(part, RowOp) for part in parts))
    )


def summed_gradient_bytes(parts: list[Expression], with_rows: bool = False) -> int:
    """The sums of the weights' gradients, in at least 32 bits, and perhaps the gradients of the narrow inputs."""
    trained = [part for part in parts if isinstance(part, Leaf) and part.tensor.requires_grad]
    weight_bytes = sum(
        leaf.tensor.numel() * max(leaf.tensor.itemsize, 4) for leaf in trained if isinstance(leaf, Weight)
    )
    return weight_bytes + with_rows * sum(leaf.tensor.nbytes for leaf in trained if isinstance(leaf, Rows))


def gradient_bytes(parts: list[Expression]) -> int:
    return sum(part.tensor.nbytes for part in parts if isinstance(part, Weight) and part.tensor.requires_grad)


def cast_bytes(parts: list[Expression]) -> int:
    """Of the weights under autocast."""
    weights = [part for part in parts if isinstance(part, Weight) and part.dtype is not part.tensor.dtype]
    return sum(weight.tensor.numel() * weight.dtype.itemsize for weight in weights)


def powers_of_two(most: int) -> Iterator[int]:
    return (2**power for power in range(1, max(2, most).bit_length()))


def need_in_chunks(footprint: Footprint, count: int) -> int:
    return int(_CAUTION * footprint.most_bytes / count)


def count_for_lowest(footprint: Footprint, held_bytes: int, most: int, has_limit: bool) -> int:
    """So fine that a chunk adds little to what is held anyway."""
    room_bytes = max(_SHARE_WORTH_A_CHUNK * held_bytes, 1 if has_limit else _SMALLEST_CHUNK_BYTES)
    return next((count for count in powers_of_two(most) if footprint.most_bytes / count <= room_bytes), most)
