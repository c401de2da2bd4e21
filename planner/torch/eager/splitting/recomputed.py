"""Evaluates an expression in chunks and keeps only its inputs. Backward evaluates each chunk again.

To the tape this is one call, which can itself run again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ... import compat
from ..taping_mode import TapingMode
from . import chunks
from .expression import Expression, Leaf, RowOp, Rows, Weight, evaluate, in_order
from .late_writes import RereadWeights
from .pending import Pending
from .products import SharedWeight

_NO_TENSOR = torch.empty(0, device="cpu")


def recomputed(pending: Pending, count: int) -> torch.Tensor:
    result, site = pending.rows, pending.sites[0]
    copies: dict[Expression, Any] = {}
    for part in in_order([result]):
        if isinstance(part, RowOp):
            copies[part] = RowOp(part.run, tuple(copies[inner] for inner in part.inputs), part.modes)
        else:
            copies[part] = replace(part, tensor=_NO_TENSOR)
    leaves = [part for part in copies if isinstance(part, Leaf)]
    saved = chunks.saved_parts(result) if torch.is_grad_enabled() else set(leaves)
    # The program may write to an input or a bias that eager does not save. A plan can drop the copy at little cost.
    tensors = [
        leaf.tensor.clone() if leaf not in saved and (isinstance(leaf, Rows) or leaf.tensor.dim() < 2) else leaf.tensor
        for leaf in leaves
    ]
    recipe = _Recipe(copies[result], [copies[leaf] for leaf in leaves], pending.shape, pending.dtype, count)
    made = _Recomputed.apply(recipe, *tensors)
    if made.requires_grad:
        pairs = zip(leaves, tensors, strict=True)
        weights = [tensor for leaf, tensor in pairs if tensor is leaf.tensor and not isinstance(leaf, Rows)]
        made.register_hook(witness := RereadWeights(site.path, site.evaluator.checks_versions, weights, pending.modes))
        site.evaluator.guard(witness, witness.expression)
    return made


@dataclass(frozen=True)
class _Recipe:
    """It holds no tensor, or none could be dropped."""

    result: Expression
    leaves: list[Leaf]
    shape: torch.Size
    dtype: torch.dtype
    count: int

    @property
    def rows(self) -> int:
        return int(self.shape[:-1].numel())

    @contextmanager
    def given(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        try:
            for leaf, tensor in zip(self.leaves, tensors, strict=True):
                leaf.tensor = tensor
            yield
        finally:
            for leaf in self.leaves:
                leaf.tensor = _NO_TENSOR


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    is_transparent, is_closed = False, True

    @staticmethod
    def forward(context: Any, recipe: _Recipe, *tensors: torch.Tensor) -> torch.Tensor:
        context.recipe = recipe
        context.save_for_backward(*tensors)
        with compat.suspended(compat.top_function_mode(TapingMode)):  # it writes only to its result
            parts, made = in_order([recipe.result]), tensors[0].new_empty(recipe.shape, dtype=recipe.dtype)
            whole: dict[Leaf, Any] = {
                leaf: SharedWeight.of(tensor, leaf.dtype, False) if isinstance(leaf, Weight) else tensor.detach()
                for leaf, tensor in zip(recipe.leaves, tensors, strict=True)
            }
            for start, stop in chunks.bounds_of(recipe.rows, recipe.count):
                given = {leaf: item[start:stop] if isinstance(leaf, Rows) else item for leaf, item in whole.items()}
                made.view(recipe.rows, -1)[start:stop] = evaluate(parts, [recipe.result], given, with_grad=False)[0]
        return made

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        recipe, tensors = context.recipe, context.saved_tensors
        seeds = gradient.reshape(recipe.rows, -1)
        with recipe.given(tensors):
            if torch.is_grad_enabled():
                found = dict(chunks.gradients_of(recipe.result, recipe.rows, recipe.count, seeds))
                return None, *(found[leaf] for leaf in recipe.leaves)
            needs = list(context.needs_input_grad[1:])
            summing = chunks.Summing(recipe.result, recipe.leaves, needs, recipe.rows, recipe.count, 1.0, seeds=seeds)
            gradients = summing.with_gradients()[1]
        return None, *(
            each if each is None else each.to(like.dtype) for each, like in zip(gradients, tensors, strict=True)
        )
