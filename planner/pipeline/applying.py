"""What the runtimes share: getting a plan that is fit to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..cost.sizing import dimension_names
from ..ir.graph import Graph
from ..memory.problem import prepare
from ..support.errors import BudgetError, InputError, quote
from ..support.units import bytes_apart
from .planning import plan_for
from .replay import replay_file
from .request import Budget, PlanSource, Request, make_request
from .result import Plan
from .splitting import SPLIT_HINT


def budget_or_plan(budget: Budget, plan: PlanSource | None, options: Mapping[str, Any]) -> Request:
    """For the runtimes that keep and recompute, but do not split."""
    if plan is not None and (budget is not None or options):
        raise InputError("a plan already states its budget and options: give either the plan or those")
    request = make_request(budget, plan=plan, **options)
    if request.split or (request.file and request.file.splits):
        cause = f"{request.file.source} splits ops" if request.file else "split=True was given"
        raise InputError(f"{cause}, but only PyTorch can run ops in chunks. Plan without split=True or --split.")
    return request


def plan_to_run(graph: Graph, request: Request) -> Plan:
    """The given plan once checked, or a new one. Raises BudgetError if no plan found meets the budget."""
    if request.file is not None:
        return replay_file(graph, request.file, request.settings)
    unbound = [name for name in dimension_names(graph) if name not in request.settings.dims]
    if unbound and request.budget is not None:
        example = ", ".join(f"{quote(name)}: 32" for name in unbound)
        raise InputError(
            f"{graph.name} has dynamic dimensions. For a budget, give their largest sizes: dims={{{example}}}"
        )
    plan = plan_for(prepare(graph, request.settings), request)
    if not plan.fits:
        raise budget_error(plan, graph.name)
    return plan


def budget_error(plan: Plan, subject: str = "the step", detail: str = "") -> BudgetError:
    lowest = "the plan's peak" if plan.solver == "check" else "the lowest peak found"
    budget, peak, plain = bytes_apart(plan.budget_bytes or 0, plan.peak_bytes, plan.baseline.peak_bytes)
    message = (
        f"{subject} does not fit in {budget}: {lowest} is {peak} ({plan.peak_bytes:,} bytes)"
        f", and without recomputation it is {plain}.{detail}"
    )
    if plan.status == "infeasible" and plan.reason:
        message += f" No plan can fit: {plan.reason.rstrip('.')}."
    return BudgetError(" ".join([message, *(note for note in plan.notes if note.startswith(SPLIT_HINT))]))
