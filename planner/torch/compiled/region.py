"""Run one compiled graph, choosing its schedule when it is called.

A partitioner normally fixes the two halves at compile time. The right plan also depends on the batch size, on whether
gradients are being accumulated, and on which outputs get a gradient, so AOTAutograd is given stand-ins for the halves
and calls `Region.forward` and `Region.backward` in their place. It still takes care of aliasing and of autograd.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...support.errors import BudgetError
from .. import compat
from ..compat import disable_current_modes
from ..global_settings import GlobalSettings
from ..joint import ops, rewrite
from ..joint.graph import JointGraph
from . import pieces, restart
from .probe import Layout
from .problem import Situation
from .shared import OTHER_CODE, Shared
from .sizes import SizeReader
from .variant import Run, Variant, backward_peak_bytes

Unused = frozenset[int]
PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(eq=False)
class ForwardCall:
    """What a forward call leaves for its backward, besides tensors."""

    run: Run
    piece: pieces.Piece
    share: pieces.Share
    start: restart.Start | None
    has_gradients: bool  # its weights had them before it
    settings: GlobalSettings = field(default_factory=GlobalSettings.now)
    saved: Saved | None = None
    dropped: list[tuple[weakref.ref[Any], int]] = field(default_factory=list)  # outputs planned as freed, and sizes
    has_run_backward: bool = False


class Saved:
    """What a plan saves. Autograd holds the tensors, so the user's hooks and its check on in-place changes apply."""

    def __init__(self, items: list[Any]) -> None:
        self._others = {at: item for at, item in enumerate(items) if not isinstance(item, torch.Tensor)}
        # Detached, since a saved output would otherwise keep its own graph alive.
        tensors = [item.detach() for item in items if isinstance(item, torch.Tensor)]
        with torch.enable_grad():
            self._anchor = _Save.apply(torch.empty(0, device="cpu", requires_grad=True), *tensors)

    def items(self) -> list[Any]:
        items = list(self._anchor.grad_fn.saved_tensors)
        for at, item in self._others.items():
            items.insert(at, item)
        return items


class _Save(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*tensors)
        return anchor.detach()


class Region:
    def __init__(self, shared: Shared, read: Callable[[Unused | None], JointGraph], graph_break: str | None) -> None:
        self.shared, self.read, self.graph_break = shared, read, graph_break
        guess = read(None)
        self.variants = {guess.unused_tangents: Variant(guess, shared)}
        self.unused = guess.unused_tangents
        self.never_came: Unused | None = None
        self.num_outputs = guess.num_fwd_outputs
        self.tangents = [ops.result(node) for node in rewrite.tangents(guess.graph)]
        self.sizes = SizeReader(guess.graph)
        self.needs = restart.Needs(guess, self.variants[self.unused].builder.device)
        # Zeros may have to stand in for a tangent, so its size must be known.
        self.may_skip_tangents = not any(map(free_unbacked_symbols, filter(torch.is_tensor, self.tangents)))
        self.latest_call: ForwardCall | None = None
        self._calls: weakref.WeakValueDictionary[int, ForwardCall] = weakref.WeakValueDictionary()
        self._serials = itertools.count(1)

    def forward(self, args: list[Any]) -> list[Any]:
        piece = pieces.Piece(id(self), {id(weight): weight.nbytes for weight in pieces.trained(args)})
        share, between = self._share(args, piece), self.shared.between
        if between is not None:
            between.begin_piece(args)
            if self.shared.is_in_pieces and not (share.is_whole_step or _is_checkpointed()):
                later = between.beside_piece(self.shared.last_call)
                share = share._replace(held_bytes=max(share.held_bytes, later.held_bytes), later_bytes=later.room_bytes)
        run, may_restart = self._run(args, piece, share)
        self.shared.last_plan = run.plan
        if not (share.is_whole_step or run.plan.fits):
            self.shared.note_pieces(OTHER_CODE)
        start = restart.Start(self.needs, args) if may_restart else None
        has_gradients = run.situation.accumulate or any(weight.grad is not None for weight in pieces.trained(args))
        call = self.latest_call = ForwardCall(run, piece, share, start, has_gradients)
        given = [arg.untyped_storage() for arg in args if type(arg) in PLAIN] if run.situation.drops_outputs else None
        results = run.forward(args)
        piece.note(run.plan)
        self.shared.ledger.forward_ran(piece)
        if between is not None:
            between.end_piece(run.plan.peak_bytes - share.held_bytes, results)
        if start is not None:
            start.note(results[: self.num_outputs])

        call.saved = Saved(results[self.num_outputs :])
        if given is not None:
            call.dropped = _storages_only_in(results[: self.num_outputs], results[self.num_outputs :], given)
        # The one tensor that AOTAutograd saves. It holds the call's number, which survives saved-tensor hooks.
        serial = next(self._serials)
        ticket = torch.tensor(serial, device="cpu")
        ticket.call = self._calls[serial] = call
        return [*results[: self.num_outputs], ticket]

    def backward(self, args: list[Any]) -> Any:
        call = self._calls[int(args[0])]
        assert call.saved is not None
        start, saved, run = call.start, call.saved.items(), call.run
        self._check_what_is_held(call)
        if not compat.backward_keeps_graph():
            call.start = call.saved = None
        tangents = args[1:]
        args.clear()

        absent = frozenset(at for at, fake in enumerate(self.tangents) if tangents[at] is None and fake is not None)
        self._learn(absent)
        if not run.variant.joint.unused_tangents <= absent:
            assert start is not None
            saved.clear()
            with call.settings.restored():
                run = self._variant(self.unused).run(replace(run.situation, drops_outputs=False), call.share, False)
                saved += start.run(run)[self.num_outputs :]
        del start
        saved += self._with_zeros(tangents, absent, run.variant.joint, run.situation)
        del tangents
        return run.backward(saved, call.settings)

    def _check_what_is_held(self, call: ForwardCall) -> None:
        """Backward may find more held than forward could know of."""
        gradient_bytes = self.shared.ledger.backward_began(call.piece)
        is_counted = call.has_gradients if call.has_run_backward else not call.share.is_whole_step
        call.has_run_backward = True
        causes = {
            pieces.MADE_EARLIER: 0 if is_counted else gradient_bytes,
            "outputs that get no gradient, such as logits (delete them before backward)": sum(
                size for storage, size in call.dropped if storage() is not None
            ),
        }
        is_retained = compat.backward_keeps_graph()
        if is_retained or any(causes.values()):
            self.shared.check_backward(call.run.plan, backward_peak_bytes(call.run.plan, is_retained), causes)

    def _with_zeros(self, tangents: list[Any], absent: Unused, joint: JointGraph, situation: Situation) -> list[Any]:
        """Zeros for the tangents that did not come, although the graph reads them."""
        for at, node in enumerate(rewrite.tangents(joint.graph)):
            if at in absent and node.name in joint.document["grad_outputs"]:
                tangents[at] = Layout.of(self.tangents[at], situation.sizes).zeros()
        return tangents

    def _learn(self, absent: Unused) -> None:
        """From now on, plan for the tangents that have ever come."""
        self.never_came = absent if self.never_came is None else self.never_came & absent
        is_fixed = self.shared.request.file is not None
        self.unused = self.unused & absent if is_fixed else self.never_came

    def _variant(self, unused: Unused) -> Variant:
        if unused not in self.variants:
            with disable_current_modes():
                self.variants[unused] = Variant(self.read(unused), self.shared)
        return self.variants[unused]

    def _share(self, args: Sequence[Any], piece: pieces.Piece) -> pieces.Share:
        follows_other_code = any(isinstance(arg, torch.Tensor) and arg.grad_fn is not None for arg in args)
        gives_loss = any(isinstance(fake, torch.Tensor) and fake.dim() == 0 for fake in self.tangents)
        is_broken = self.graph_break is not None
        share = self.shared.ledger.share(piece, is_broken or follows_other_code, is_broken or not gives_loss)
        if _is_checkpointed():  # it will run again, and must save the same values then
            cause = "torch.utils.checkpoint runs a part of it again; turn gradient checkpointing off"
            self.shared.note_pieces(cause, is_observable=False)
            return pieces.Share(is_whole_step=False)
        if not share.is_whole_step and (is_broken or follows_other_code or not gives_loss):
            self.shared.note_pieces(self.graph_break or OTHER_CODE)
        return share

    def _run(self, args: Sequence[Any], piece: pieces.Piece, share: pieces.Share) -> tuple[Run, bool]:
        """Also whether it leaves out the gradients of some outputs, so that forward may have to run again."""
        situation, is_fixed = self._situation(args, piece, share), _is_checkpointed()
        may_restart = self.may_skip_tangents and bool(self.unused) and self.needs.is_possible(args)
        if not may_restart:
            return self._variant(frozenset()).run(situation, share, is_fixed), False
        if self.needs.is_doubtful and self.shared.request.file is None:
            with contextlib.suppress(BudgetError):
                return self._variant(frozenset()).run(situation, share, is_fixed, must_fit=True), False
        situation = replace(situation, held_bytes=situation.held_bytes + self.needs.held_bytes(args))
        return self._variant(self.unused).run(situation, share, is_fixed), True

    def _situation(self, args: Sequence[Any], piece: pieces.Piece, share: pieces.Share) -> Situation:
        request = self.shared.request
        gradient_bytes = pieces.gradient_bytes(args)
        accumulate = request.settings.accumulate or bool(request.settings.optimizer and gradient_bytes)
        held_bytes = 0 if accumulate else gradient_bytes
        held_bytes += pieces.bucket_bytes(sum(piece.weights.values()), bool(accumulate or gradient_bytes))
        held_bytes += 0 if request.wants_lowest else share.held_bytes
        sizes = self.sizes.read(args)
        return Situation(
            sizes,
            held_bytes,
            accumulate,
            share.is_whole_step,
            share.later_share,
            has_gradients=bool(gradient_bytes),
            later_bytes=share.later_bytes,
        )


def _storages_only_in(outputs: list[Any], saved: list[Any], given: list[Any]) -> list[tuple[weakref.ref[Any], int]]:
    held = {id(each) for each in (*given, *(item.untyped_storage() for item in saved if type(item) in PLAIN))}
    storages = (output.untyped_storage() for output in outputs if type(output) in PLAIN and output.dim())
    return list({id(each): (weakref.ref(each), each.nbytes()) for each in storages if id(each) not in held}.values())


def _is_checkpointed() -> bool:
    hooks = compat.saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
