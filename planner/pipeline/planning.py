"""From a request to a plan: what the goal is, which solver serves it, and whether to search for splits."""

from __future__ import annotations

from dataclasses import replace

from ..memory.problem import Problem
from ..memory.simulate import Simulation, simulate
from ..solvers import SOLVERS, or_tools
from ..solvers.task import Control, Task
from ..support.errors import InputError, quote, suggest
from ..support.units import format_bytes, means_lowest
from .request import Request, budget_in_bytes, slowdown_share
from .result import Plan
from .solving import TINY_OPS, solved
from .splitting import plan_with_splits, with_split_hint

_NEARBY, _MUCH_QUICKER = (1.2, 1.08, 1.02), 0.75  # times the lowest plan's peak, and its time


def make_plan(
    problem: Problem,
    budget: int | str | None = None,
    solver: str = "auto",
    max_slowdown: float | str | None = None,
    control: Control | None = None,
    split: bool = False,
) -> Plan:
    before = simulate(problem, problem.baseline)
    task = task_for(before, budget, max_slowdown, control or Control())
    solver = _solver_name(solver, task)
    if split and task.has_goal:
        return plan_with_splits(problem, task, solver)
    return solved(problem, task, solver)


def plan_for(problem: Problem, request: Request) -> Plan:
    return make_plan(problem, request.budget, request.solver, request.max_slowdown, request.control, request.split)


def with_hints(plan: Plan, request: Request) -> Plan:
    """With notes on what another request would gain. They take a search of their own, so they are for a last answer."""
    if request.wants_lowest or not plan.fits:
        plan = replace(plan, notes=(*plan.notes, *_quicker_nearby(plan, request), *_unsettled(plan, request)))
    if not (plan.fits or request.split):
        return with_split_hint(plan, plan.budget_bytes or 0, request.control)
    return plan


def _quicker_nearby(lowest: Plan, request: Request) -> list[str]:
    """The last bytes can cost several times the step, so name the tightest budget that saves most of that."""
    quick, found = replace(request.control, effort=0, progress=None), None
    most_us = lowest.time_us * _MUCH_QUICKER
    for room in _NEARBY if most_us > lowest.baseline.time_us and lowest.solver != "mincut" else ():
        if quick.should_stop:
            break
        budget = format_bytes(lowest.peak_bytes * room).replace(" ", "")
        plan = make_plan(lowest.simulations.whole, budget, control=quick, split=request.split)
        if not plan.fits or plan.time_us > most_us:
            break
        most_us = min(most_us, plan.time_us + (lowest.time_us - plan.time_us) / 5)
        found = f"--budget {budget} ({room - 1:.0%} more) adds about {plan.added_time:.0%}"
    return [f"Much quicker, and near: {found}."] if found else []


def _unsettled(lowest: Plan, request: Request) -> list[str]:
    """Says so where the exact solver would have had a part in the plan, and is missing."""
    floor_bytes = lowest.lower_bound_bytes or 0
    is_open = floor_bytes < lowest.peak_bytes if request.wants_lowest else lowest.status == "not_found"
    if lowest.solver != "budget" or len(lowest.simulations.problem.ops) > TINY_OPS or not is_open:
        return []
    hint = or_tools.hint(request.control, "may find a lower peak for so small a graph, or prove that there is none")
    return [hint] if hint else []


def task_for(before: Simulation, budget: int | str | None, max_slowdown: float | str | None, control: Control) -> Task:
    if max_slowdown is not None:
        if budget is not None:
            raise InputError("give a budget or a largest slowdown, not both")
        return Task(max_added_us=slowdown_share(max_slowdown) * before.figures.time_us, control=control)
    if budget is None:
        return Task(control=control)
    if means_lowest(budget):
        return Task(lowest_peak=True, control=control)
    return Task(budget_in_bytes(budget, before.figures.peak_bytes), control=control)


def _solver_name(solver: str, task: Task) -> str:
    if solver == "auto":
        return "budget" if task.has_goal else "mincut"
    if solver not in SOLVERS or solver == "modules":
        raise InputError(f"unknown solver {quote(solver)}.{suggest(solver, SOLVERS) or ' Use auto, mincut or exact.'}")
    if solver != "mincut" and not task.has_goal:
        raise InputError(f'the {solver} solver needs a budget, such as "24GiB" or "min"')
    if solver == "mincut" and task.max_added_us is not None:
        raise InputError("the mincut solver cannot keep to a largest slowdown. Use the auto solver.")
    return solver
