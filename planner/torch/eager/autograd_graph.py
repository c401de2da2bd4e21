"""Walks autograd's own graph, for what the user's code has added to it outside the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import compat


def nodes_behind(roots: Sequence[Any], stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    pending = [root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None) for root in roots]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and (following := node.next_functions):
            seen.add(node)
            if not stop(node):
                yield node
                pending += (earlier for earlier, _ in following)


def saved_tensors(node: Any) -> list[torch.Tensor]:
    return [item for item in compat.saved_by(node) if isinstance(item, torch.Tensor)]


@contextmanager
def usual_formulas(roots: Sequence[Any]) -> Iterator[None]:
    """Under any dispatch mode, a few nodes use another formula, which rounds differently."""
    with ExitStack() as hooks:
        for node in nodes_behind(roots):
            if node.name().startswith(("Cumprod", "Prod")):
                hooks.callback(node.register_prehook(compat.leave_our_dispatch_modes).remove)
        yield
