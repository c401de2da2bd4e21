"""Evaluates an expression a few rows at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from ....support.errors import PlannerError
from ... import compat
from ..taping_mode import TapingMode
from .expression import Expression, Leaf, Rows, Weight, evaluate, in_order
from .products import SharedWeight, with_contents

_NONE: Mapping[Leaf, torch.Tensor] = {}


def bounds_of(rows: int, count: int) -> list[tuple[int, int]]:
    count = max(1, min(count, rows))
    return list(pairwise(-(-rows * at // count) for at in range(count + 1)))


def rows_of(leaf: Rows, tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor[start:stop] if leaf.index is None else tensor.index_select(0, leaf.index[start:stop])


def joined(result: Expression, rows: int, count: int, before: Callable[[int], None] = lambda _: None) -> Any:
    """For all the rows. Autograd sees every chunk's ops, so a plan can keep some and recompute others.

    `before` is called with the number of each chunk, and with their count once the last is done.
    """
    parts, bounds, with_grad = in_order([result]), bounds_of(rows, count), torch.is_grad_enabled()
    shared: dict[Any, Any] = {}
    pieces: dict[Rows, Sequence[torch.Tensor]] = {}
    for leaf in (part for part in parts if isinstance(part, Leaf)):
        needs_gradient = with_grad and leaf.tensor.requires_grad
        if isinstance(leaf, Weight):
            shared[leaf] = SharedWeight.of(leaf.tensor, leaf.dtype, needs_gradient)
        elif not isinstance(leaf, Rows):
            shared[leaf] = leaf.tensor
        elif needs_gradient:  # the gradient of a slice would be as large as the whole
            picked = leaf.tensor if leaf.index is None else leaf.tensor.index_select(0, leaf.index)
            pieces[leaf] = picked.split([stop - start for start, stop in bounds])
    made = []
    for number, (start, stop) in enumerate(bounds):
        before(number)
        given = dict(shared)
        for leaf in (part for part in parts if isinstance(part, Rows)):
            given[leaf] = pieces[leaf][number] if leaf in pieces else rows_of(leaf, leaf.tensor, start, stop)
        made.append(_compact(evaluate(parts, [result], given, with_grad)[0]))
        del given
    before(len(bounds))
    return _concatenated(made)


def _compact(result: Any) -> Any:
    """A few columns of a wide tensor would keep all of it alive."""
    with compat.overrides_off():
        is_part = isinstance(result, torch.Tensor) and result.untyped_storage().nbytes() > 2 * result.nbytes
    return result.clone() if is_part else result


def _concatenated(chunks: Sequence[Any]) -> Any:
    if isinstance(chunks[0], torch.Tensor):
        return torch.cat(chunks)
    return type(chunks[0])([torch.cat(column) for column in zip(*chunks, strict=True)])


def summed(
    result: Expression, rows: int, count: int, scale: torch.Tensor | float, is_tied: bool, checks_versions: bool
) -> torch.Tensor:
    """`scale` times the sum of every element, in at least 32 bits. A tied weight gets another gradient later."""
    leaves = [part for part in in_order([result]) if isinstance(part, Leaf)]
    needs_gradient = [torch.is_grad_enabled() and leaf.tensor.requires_grad for leaf in leaves]
    return _Sum.apply(
        Summing(result, leaves, needs_gradient, rows, count, scale, is_tied, checks_versions),
        *(leaf.tensor for leaf in leaves),
    )


@dataclass
class Summing:
    result: Expression
    leaves: list[Leaf]
    needs: list[bool]
    rows: int
    count: int
    scale: Any
    is_tied: bool = False
    checks_versions: bool = True
    seeds: torch.Tensor | None = None  # a gradient for each row of the result, in place of its sum's
    seed: torch.Tensor | None = None  # of each chunk's backward pass

    def with_gradients(self) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """Each chunk's backward runs at once, while its wide tensors are at hand."""
        parts, shared, gathered = in_order([self.result]), dict[Leaf, Any](), dict[Leaf, Any]()
        for leaf, is_needed in zip(self.leaves, self.needs, strict=True):
            if isinstance(leaf, Weight):
                shared[leaf] = SharedWeight.of(leaf.tensor, leaf.dtype, is_needed, spans_backwards=True)
            elif not isinstance(leaf, Rows):
                shared[leaf] = leaf.tensor.detach().requires_grad_(is_needed)
            elif is_needed:
                gathered[leaf] = torch.zeros_like(leaf.tensor)
        with torch.set_grad_enabled(any(self.needs)), unhooked():
            sums = [self._chunk(parts, shared, gathered, *bounds) for bounds in bounds_of(self.rows, self.count)]
        gradients = dict(gathered)
        for leaf, given in shared.items():
            gradients[leaf] = (given.gradient and given.gradient.take()) if isinstance(leaf, Weight) else given.grad
        return torch.stack(sums).sum() * self.scale, [gradients.get(leaf) for leaf in self.leaves]

    def _chunk(self, parts: list[Expression], shared: Any, gathered: Any, start: int, stop: int) -> torch.Tensor:
        inputs = {
            leaf: rows_of(leaf, leaf.tensor.detach(), start, stop) for leaf in self.leaves if isinstance(leaf, Rows)
        }
        for leaf in gathered:
            inputs[leaf].requires_grad_()
        [made] = evaluate(parts, [self.result], shared | inputs, any(self.needs))
        if self.seeds is not None:
            compat.run_engine((made,), (self.seeds[start:stop],))
            made = made.new_zeros(())
        total = made.sum(dtype=torch.promote_types(made.dtype, torch.float32))
        del made
        if total.requires_grad:
            if self.seed is None:
                self.seed = torch.ones_like(total) * self.scale
            compat.run_engine((total,), (self.seed,))
        for leaf, whole in gathered.items():
            if (gradient := inputs[leaf].grad) is not None and leaf.index is None:
                whole[start:stop] = gradient
            elif gradient is not None:
                whole.index_add_(0, leaf.index[start:stop], gradient)
        return total.detach()


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """Autograd keeps the tensors themselves, whatever hooks are on."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        yield


class _Sum(torch.autograd.Function):  # type: ignore[misc]
    """A sum's gradients are those for a seed of one, scaled. So they are made in forward, and no product runs twice."""

    is_transparent = False  # it runs once

    @staticmethod
    def forward(context: Any, summing: Summing, *_: torch.Tensor) -> torch.Tensor:
        with compat.suspended(compat.top_function_mode(TapingMode)):  # it writes only to tensors of its own
            total, context.gradients = summing.with_gradients()
            # Eager saves no bias, so a program may change one before a backward pass that evaluates all this again.
            biases = (leaf for leaf in summing.leaves if isinstance(leaf, Weight) and leaf.tensor.dim() == 1)
            context.summing, context.biases = summing, {leaf: leaf.tensor.clone() for leaf in biases}
        return total

    @staticmethod
    def backward(context: Any, seed: torch.Tensor) -> tuple[Any, ...]:
        summing, gradients = context.summing, context.gradients
        if summing is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if changed := [leaf for leaf in summing.leaves if leaf.has_changed and leaf not in context.biases]:
            _refuse_if_needed(changed, summing)
        if torch.is_grad_enabled():
            found = gradients_of(summing.result, summing.rows, summing.count, seed * summing.scale, context.biases)
            return None, *(each for _, each in found)
        if is_last := not compat.backward_keeps_graph():
            context.summing = context.gradients = context.biases = None
        else:
            gradients = list(gradients)
        for at, leaf in enumerate(summing.leaves):
            if gradients[at] is not None:
                # The engine adds in place only to a gradient made in backward. A tied weight would have three.
                in_place = is_last and not (
                    gradients[at].dtype == leaf.tensor.dtype and isinstance(leaf, Weight) and summing.is_tied
                )
                gradients[at] = (gradients[at].mul_(seed) if in_place else gradients[at] * seed).to(leaf.tensor.dtype)
        return None, *gradients


def _refuse_if_needed(changed: list[Leaf], summing: Summing) -> None:
    parts = saved_parts(summing.result)
    saved = [leaf for leaf in changed if leaf in parts]
    for leaf in saved if summing.checks_versions else ():
        compat.unchanged((leaf.tensor, leaf.version or 0))
    if saved or torch.is_grad_enabled():
        raise PlannerError(
            f"a loss was summed in chunks, and since then a tensor of shape {list((saved or changed)[0].tensor.shape)} "
            "that it was made from has been changed in place. Change it after backward, or pass split=False to "
            "planner.torch.apply."
        )


def saved_parts(result: Expression) -> set[Expression]:
    """Those whose own tensors eager would save, and not a cast of them, as a trial on one row shows."""
    parts, given, saved = in_order([result]), dict[Any, Any](), list[torch.Tensor]()
    with compat.modes_off(), compat.overrides_off(), torch.inference_mode(False):
        for leaf in (part for part in parts if isinstance(part, Leaf)):
            tensor, needs_gradient = leaf.tensor.detach(), leaf.tensor.requires_grad
            if isinstance(leaf, Weight):
                given[leaf] = SharedWeight.of(tensor, leaf.dtype, needs_gradient, spans_backwards=True)
            else:
                tensor = rows_of(leaf, tensor, 0, 1) if isinstance(leaf, Rows) else tensor
                given[leaf] = tensor.requires_grad_(needs_gradient)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, compat.unchanged):
            made = evaluate(parts, parts, given, with_grad=True)
        storages = [tensor.untyped_storage() for tensor in saved]
        saved.clear()  # their nodes hold the hook, and so this list: a cycle that no collector can see
        made = [part.tensor if isinstance(part, Weight) else each for part, each in zip(parts, made, strict=True)]
        return {
            part
            for part, each in zip(parts, made, strict=True)
            if isinstance(each, torch.Tensor) and any(each.untyped_storage() is storage for storage in storages)
        }


def gradients_of(
    result: Expression, rows: int, count: int, seed: torch.Tensor, originals: Mapping[Leaf, torch.Tensor] = _NONE
) -> list[tuple[Leaf, torch.Tensor | None]]:
    """For each leaf, by evaluating again. They can be differentiated in turn if grad mode is on.

    `originals` has the contents that some leaves had at first.
    """
    leaves, create_graph = [part for part in in_order([result]) if isinstance(part, Leaf)], torch.is_grad_enabled()
    tensors = [leaf.tensor for leaf in leaves]
    with torch.enable_grad():
        # Views, so that a tensor that is two leaves, or lies behind another leaf, gets each leaf's gradient apart.
        views = [tensor.view_as(tensor) for tensor in tensors]
        try:
            for leaf, view in zip(leaves, views, strict=True):
                leaf.tensor = with_contents(view, originals[leaf]) if leaf in originals else view
            made = joined(result, rows, count)
        finally:
            for leaf, tensor in zip(leaves, tensors, strict=True):
                leaf.tensor = tensor
    wanted, seeds = [view for view in views if view.requires_grad], seed.to(made.dtype).expand_as(made)
    found = iter(torch.autograd.grad(made, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [(leaf, next(found) if view.requires_grad else None) for leaf, view in zip(leaves, views, strict=True)]
