"""Share one budget among the pieces of a step that graph breaks, or several calls of the model, have split."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...cost.optimizers import optimizer_named
from ...pipeline.result import Plan
from .. import compat

MADE_EARLIER = "the gradients of an earlier backward pass or of another call"
# What a loss outside the graph may hold besides the outputs and their gradients, in copies of those outputs.
# `mse_loss` and `cross_entropy` take up to two, and `x.square().mean()` takes three.
LOSS_COPIES = 3


@dataclass(eq=False)
class Piece:
    """One forward call of a compiled graph."""

    owner: int
    weights: dict[int, int]  # bytes of each trained tensor that it reads, by id
    activation_bytes: int = 0  # what it would leave behind without recomputation, to weigh it against the others
    saved_bytes: int = 0  # what it does save
    output_bytes: int = 0

    def note(self, plan: Plan) -> None:
        problem = plan.simulations.whole
        storages = {problem.storage_of[name] for name in problem.graph.outputs}
        self.output_bytes = sum(problem.sizes[name] for name in storages if name in problem.producers)
        self.activation_bytes = plan.baseline.saved_bytes + self.output_bytes
        self.saved_bytes = plan.saved_bytes


class Share(NamedTuple):
    is_whole_step: bool
    held_bytes: int = 0  # by the other pieces, while this one runs
    certain_bytes: int = 0  # of those, what is surely held
    unplanned_bytes: int = 0  # what they would hold besides, if they recomputed nothing
    later_share: float = 0.0  # the part of the free room to leave to the pieces that follow
    may_continue: bool = False  # it gives no loss, so other pieces may follow
    later_bytes: int = 0  # the least room to leave, for the uncompiled code that follows


@dataclass
class Ledger:
    optimizer: str | None = None
    waiting: weakref.WeakKeyDictionary[Piece, None] = field(default_factory=weakref.WeakKeyDictionary)
    last_step: list[Piece] = field(default_factory=list)
    gradients: dict[int, int] | None = None  # made since backward began: bytes by their weight's id

    def share(self, piece: Piece, is_fragment: bool, may_continue: bool) -> Share:
        earlier = list(self.waiting)
        seen = self.last_step[len(earlier) :]
        is_known = bool(seen) and seen[0].owner == piece.owner
        following = seen[1:] if is_known else []
        if not (is_fragment or earlier or following):
            return Share(is_whole_step=True, may_continue=may_continue)
        weights = {key: size for other in earlier + following for key, size in other.weights.items()}
        others = [size for key, size in weights.items() if key not in piece.weights]
        certain = sum(others) + sum(other.saved_bytes for other in earlier)
        gradients = {key: size for other in following for key, size in other.weights.items()}
        held = certain + sum(gradients.values()) + sum(other.output_bytes for other in earlier)
        if self.optimizer:
            held += sum(sum(optimizer_named(self.optimizer).state_sizes((size // 2,), size)) for size in others)
        unplanned = sum(other.activation_bytes - other.saved_bytes - other.output_bytes for other in earlier)
        to_come = sum(other.activation_bytes for other in following)
        # Until one step has been seen, a piece that others may follow saves the least that it can.
        later = to_come / (1 + to_come + seen[0].activation_bytes) if is_known else float(may_continue)
        return Share(False, held, certain, unplanned, later)

    def forward_ran(self, piece: Piece) -> None:
        self.gradients = None
        self.waiting[piece] = None

    def backward_began(self, piece: Piece) -> int:
        """Returns the bytes of the gradients that backward passes have made since the last forward pass."""
        if self.gradients is None:
            self.gradients = {}
            # Copies, so that remembering a piece does not keep it waiting.
            self.last_step = [Piece(each.owner, each.weights, each.activation_bytes) for each in self.waiting]
        self.waiting.pop(piece, None)
        made_bytes = sum(self.gradients.values())
        self.gradients |= piece.weights
        return made_bytes


def trained(args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad and arg.is_leaf]


def gradient_bytes(args: Sequence[Any]) -> int:
    gradients = (weight.grad for weight in trained(args))
    return sum(gradient.nbytes for gradient in gradients if gradient is not None and not gradient.is_sparse)


def describe_break(reason: Any) -> str | None:
    """Where and why Dynamo ended a graph early, if it did."""
    if reason is None or not reason.graph_break:
        return None
    place = "".join(f" at {Path(frame.filename).name}, line {frame.lineno}" for frame in reason.user_stack[-1:])
    headline = str(reason.reason).strip().partition("\n")[0]
    return f"there is a graph break{place} ({headline})"


def node_behind(outputs: Sequence[Any], first_sequence_nr: int) -> Any:
    """The autograd node of the compiled graph. An output may be a view that AOTAutograd made afterwards."""
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        while node is not None and compat.sequence_nr_of(node) >= first_sequence_nr:
            if node.name() == "CompiledFunctionBackward":
                return node
            node = node.next_functions[0][0] if node.next_functions else None
    return None


def bucket_bytes(weight_bytes: int, has_gradients: bool) -> int:
    """DDP's buckets are another copy of the gradients, unless the gradients are views of them."""
    wrapper = compat.active_ddp()
    return 0 if wrapper is None or (wrapper.gradient_as_bucket_view and has_gradients) else weight_bytes
