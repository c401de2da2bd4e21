"""The peak of a call that graph breaks have cut into pieces, with the code that runs between them.

Only forward is observed. Backward passes each place again, holding at most what was alive there, the gradients of the
weights that were read after it, and what the op or the piece there needs itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ...pipeline.request import Request
from .. import compat
from ..eager.op_calls import guessed_workspace, layouts_of
from ..eager.op_info import OP_INFO, dispatches_itself, tensors_in
from ..eager.resident import optimizer_needs
from ..eager.tracker import Tracker
from .pieces import LOSS_COPIES, bucket_bytes, trained


class Later(NamedTuple):
    """What a piece must leave to the rest of the call, and cannot know when it runs."""

    held_bytes: int  # all through it: weights and their state, and the gradients made before its own
    room_bytes: int = 0  # between its two passes, for uncompiled code


class _Piece(NamedTuple):
    place: int
    found_bytes: int
    live_bytes: int  # after it, without what was found


class Between(compat.DispatchMode):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.tracker = request, Tracker(torch.device("cpu"))
        self.follows_other_code = self.is_paused = False
        self._first_node = compat.next_sequence_nr()
        self._found_bytes = 0  # what was there before the call, which counts at every place
        self._levels: list[int] = []  # at each place, without that
        self._weights: dict[torch.Tensor, int] = {}  # the trained ones, with the last place that read each
        self._pieces: list[_Piece] = []
        self._beside_bytes = self._result_bytes = 0

    @contextmanager
    def paused(self, may_leave: bool) -> Iterator[None]:
        is_left, was_paused = may_leave and compat.top_dispatch_mode() is self, self.is_paused
        self.is_paused = True
        if is_left:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.is_paused = was_paused
            if is_left:
                self.__enter__()

    @compat.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if info.kernel is not op and any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass turns it into plain ops, which come here
        if self.is_paused:
            return info.kernel(*args, **kwargs)
        given = tensors_in((*args, *kwargs.values()))
        self._meet(given)
        made = info.kernel(*args, **kwargs)
        if not info.is_view:
            results = tensors_in([made])
            self.tracker.find_all(results)
            need_bytes = guessed_workspace(info, layouts_of(given), layouts_of(results))
            if torch.is_grad_enabled() and (wanting := layouts_of([each for each in given if each.requires_grad])):
                self._result_bytes = sum(result.nbytes for result in layouts_of(results))
                # The gradients that come and go, and a temporary of their formula.
                need_bytes += 2 * self._result_bytes + sum(operand.nbytes for operand in wanting)
            self._levels.append(self.tracker.live_bytes - self._found_bytes + self.request.reserve_bytes + need_bytes)
        return made

    def _meet(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Gives them with the gradients that their weights hold."""
        if self.tracker.device.type == "cpu" and (device := next((t.device for t in tensors if not t.is_cpu), None)):
            self.tracker, self._found_bytes = Tracker(device), 0
        weights = trained(tensors)
        self._weights |= dict.fromkeys(weights, len(self._levels))
        nodes = (tensor.grad_fn for tensor in tensors)
        self.follows_other_code |= any(node and compat.sequence_nr_of(node) < self._first_node for node in nodes)
        tensors, before_bytes = tensors + [w.grad for w in weights if w.grad is not None], self.tracker.live_bytes
        self.tracker.find_all(tensors)
        self._found_bytes += max(0, self.tracker.live_bytes - before_bytes)
        return tensors

    def _state_bytes(self, weights: list[Any]) -> tuple[int, int]:
        """DDP's buckets with the optimizer's state, and the optimizer's temporaries."""
        optimizer = self.request.settings.optimizer
        state, temporaries = optimizer_needs(optimizer, weights, self.tracker.device) if optimizer else (0, 0)
        has_gradients = any(weight.grad is not None for weight in weights)
        return state + bucket_bytes(sum(weight.nbytes for weight in weights), has_gradients), temporaries

    def begin_piece(self, args: Sequence[Any]) -> None:
        tensors = self._meet(tensors_in(args))
        own_bytes = sum({id(each): each.nbytes for each in self.tracker.find_all(tensors)}.values())
        self._beside_bytes = self.tracker.live_bytes - own_bytes - self._state_bytes(trained(args))[0]

    def beside_piece(self, last_call: Sequence[Later]) -> Later:
        """What is held beside the piece that has begun, as far as that is known."""
        is_known = len(self._pieces) < len(last_call)
        later = last_call[len(self._pieces)] if is_known else Later(self._state_bytes(list(self._weights))[0])
        return later._replace(held_bytes=max(0, self._beside_bytes + later.held_bytes))

    def end_piece(self, peak_bytes: int, results: Sequence[Any], hidden_bytes: int = 0) -> None:
        """`peak_bytes` is of the piece alone. It leaves `results` behind, and `hidden_bytes` besides."""
        tracker, found_bytes = self.tracker, self._found_bytes
        tracker.find_all(tensors_in(results))
        tracker.hidden_bytes += hidden_bytes
        self._pieces.append(_Piece(len(self._levels), found_bytes, tracker.live_bytes - found_bytes))
        self._levels.append(self._beside_bytes - found_bytes + peak_bytes)
        self._result_bytes = 0  # its plan has room for a loss

    def finish(self) -> tuple[int, list[Later]]:
        """The peak, and what the next call's pieces should know."""
        state_bytes, temporary_bytes = self._state_bytes(list(self._weights))
        made = [0] * (len(self._levels) + 1)
        for weight, place in self._weights.items():
            made[place] += weight.nbytes * (weight.grad is None or self.request.settings.accumulate)
        all_bytes = sum(made)
        gradient_bytes = [all_bytes - earlier for earlier in accumulate(made)]
        reserve_bytes = self.request.reserve_bytes
        at_loss = self.tracker.live_bytes - self._found_bytes + (LOSS_COPIES + 1) * self._result_bytes + reserve_bytes
        levels = [*self._levels, at_loss]
        highest_bytes = max(map(sum, zip(levels, gradient_bytes, strict=True)))
        peak_bytes = self._found_bytes + state_bytes + max(highest_bytes, all_bytes + temporary_bytes + reserve_bytes)
        later, room_bytes, end = list[Later](), 0, len(levels)
        for piece in reversed(self._pieces):
            room_bytes = max(
                room_bytes, max(levels[piece.place + 1 : end], default=0) - piece.live_bytes - reserve_bytes
            )
            held_bytes = self._found_bytes - piece.found_bytes + state_bytes + gradient_bytes[piece.place]
            later.append(Later(held_bytes, room_bytes))
            end = piece.place
        return peak_bytes, later[::-1]
