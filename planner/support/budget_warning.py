"""How a runtime says that a step ran without its budget."""

from __future__ import annotations

import warnings


class BudgetWarning(UserWarning):
    """The step runs, but the budget is not assured."""


def warn(message: str) -> None:
    warnings.warn(f"recompute: {message}", BudgetWarning, stacklevel=2)
