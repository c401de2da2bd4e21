"""What the user is told when a budget cannot be met."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...support.errors import BudgetError
from ...support.units import exact_bytes, format_bytes


class OutOfBudget(BudgetError, torch.OutOfMemoryError):  # type: ignore[misc]
    """Accelerate's and Lightning's batch-size finders know running out of memory by this type and by its last words."""


def refusal(budget_bytes: int, lowest_bytes: int, place: str, held: Mapping[str, int], advice: str) -> BudgetError:
    parts = "; ".join(f"{format_bytes(size)} of {name}" for name, size in held.items() if size > 0)
    return OutOfBudget(
        f"the step does not fit in {format_bytes(budget_bytes)}: the lowest budget found to work is "
        f"{exact_bytes(lowest_bytes)}, set by {place}. It holds {parts}. {advice} "
        "A card of this size would raise CUDA out of memory."
    )


def weights_refusal(budget_bytes: int, weight_bytes: int, has_reserve: bool) -> BudgetError:
    """No smaller batch can help, so this is no error for a batch-size finder."""
    return BudgetError(
        f"the step does not fit in {format_bytes(budget_bytes)}: the weights alone take {exact_bytes(weight_bytes)}"
        f"{', besides the reserve' * has_reserve}. Use a narrower type, or shard them."
    )
