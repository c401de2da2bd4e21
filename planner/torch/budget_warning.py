"""The warning that the runtimes of all frameworks share."""

from ..support.budget_warning import BudgetWarning, warn

__all__ = ["BudgetWarning", "warn"]
