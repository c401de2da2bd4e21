"""One problem, with its splits fixed, through one solver: solve, verify, measure."""

from __future__ import annotations

from dataclasses import replace

from ..ir.shapes import names_in
from ..memory.problem import Problem
from ..memory.simulate import Simulation, simulate
from ..memory.verify import verify
from ..passes.optimizer_memory import optimizer_notes
from ..solvers import exact, or_tools, solver_named
from ..solvers.task import AlwaysUnmet, Control, Solution, Task
from ..support.errors import InvalidSchedule, PlannerError, at
from .result import Plan, Simulations

# Times are sums of floats, so a plan and its bound count as equal within this share.
_ROUNDING = 1e-9
STOPPED_EARLY = "The search was stopped early; this is the best plan that it had found."
TINY_OPS, _EXACT_EFFORT = 30, 0.05


def solved(problem: Problem, task: Task, solver: str) -> Plan:
    """The problem's splits, if it has any, stay as they are."""
    before, own_task = simulate(problem.whole, problem.whole.baseline), task
    if task.max_added_us is not None:
        spent_us = simulate(problem, problem.baseline).figures.time_us - before.figures.time_us
        own_task = replace(task, max_added_us=max(0.0, task.max_added_us - spent_us))
    with at(problem.original.label):
        solution = _solve(problem, own_task, solver)
    return graded(simulate(problem, problem.baseline), task, solver, solution)


def _solve(problem: Problem, task: Task, solver: str) -> Solution:
    try:
        solution = solver_named(solver)(problem, task)
    except AlwaysUnmet as error:
        return _odd_schedule(problem, task.control, error)
    if solver == "budget" and _may_go_lower(problem, task, solution) and or_tools.may_help(task.control):
        from ..solvers.exact.refinement import improve

        brief = replace(task.control, effort=task.control.effort * _EXACT_EFFORT)
        solution = improve(problem, replace(task, control=brief), solution)
    if solver == "budget" and task.budget_bytes is not None and len(problem.ops) <= TINY_OPS:
        return _or_lowest(problem, task, solution)
    return solution


def _odd_schedule(problem: Problem, control: Control, unmet: AlwaysUnmet) -> Solution:
    """An odd schedule may still honour an "always", such as one that moves a backward op to forward."""
    if len(problem.ops) > exact.MOST_OPS:
        raise unmet
    if hint := or_tools.hint(control, "may find another order that allows it"):
        raise AlwaysUnmet(f"{str(unmet).rstrip('.')}. {hint}") from None
    if or_tools.may_help(control):
        from ..solvers.exact.refinement import any_valid_schedule

        if (schedule := any_valid_schedule(problem, control)) is not None:
            return Solution(schedule)
    raise unmet


def _or_lowest(problem: Problem, task: Task, solution: Solution) -> Solution:
    """An unmet budget falls back on the plan of "min", which on a tiny graph the exact solver has a part in."""
    if simulate(problem, solution.schedule).figures.peak_bytes <= (task.budget_bytes or 0):
        return solution
    lowest = _solve(problem, Task(lowest_peak=True, control=task.control), "budget")
    if simulate(problem, lowest.schedule).figures.peak_bytes <= (task.budget_bytes or 0):
        return replace(lowest, least_added_us=0.0)  # its bound is for a lower peak than the budget
    proof = max(solution, lowest, key=lambda found: found.least_peak_bytes)
    return replace(lowest, least_peak_bytes=proof.least_peak_bytes, least_peak_reason=proof.least_peak_reason)


def _may_go_lower(problem: Problem, task: Task, solution: Solution) -> bool:
    """Whether a tiny graph wants a lower peak that is not ruled out, which the exact solver can soon settle."""
    if len(problem.ops) > TINY_OPS or task.max_added_us is not None:
        return False
    wanted_bytes = solution.least_peak_bytes if task.budget_bytes is None else task.budget_bytes
    return solution.least_peak_bytes <= wanted_bytes < simulate(problem, solution.schedule).figures.peak_bytes


def graded(start: Simulation, task: Task, solver: str, solution: Solution) -> Plan:
    """A solver's answer, verified and measured. `start` is the baseline of the problem that it solved."""
    problem = start.problem
    before = simulate(problem.whole, problem.whole.baseline)
    try:
        after = verify(problem, solution.schedule)
    except InvalidSchedule as error:
        raise PlannerError(f"the {solver} solver chose an invalid schedule, which is a bug in it: {error}") from error
    found, notes = after.figures, notes_on(problem)
    if task.control.should_stop:
        notes += (STOPPED_EARLY,)
    if task.max_added_us is not None and found.time_us > (before.figures.time_us + task.max_added_us) * (1 + _ROUNDING):
        notes += ('The ops marked "always" alone add more time than the slowdown allows.',)
    simulations = Simulations(before, after)
    if not task.has_goal:
        status = "optimal" if found.saved_bytes == solution.least_saved_bytes else "feasible"
        return Plan(simulations, solver, status, notes=notes)
    budget_bytes = found.peak_bytes if task.budget_bytes is None else task.budget_bytes
    bound_us = start.figures.time_us + solution.least_added_us
    if found.peak_bytes > budget_bytes:
        status = "infeasible" if solution.least_peak_bytes > budget_bytes else "not_found"
    else:
        is_quickest = found.time_us <= bound_us * (1 + _ROUNDING)
        is_low_enough = task.budget_bytes is not None or found.peak_bytes <= solution.least_peak_bytes
        status = "optimal" if is_quickest and is_low_enough else "feasible"
        if abs(found.time_us - bound_us) <= bound_us * _ROUNDING:
            bound_us = found.time_us
    least_peak_bytes, reason = solution.least_peak_bytes or None, solution.least_peak_reason or None
    return Plan(simulations, solver, status, budget_bytes, bound_us, least_peak_bytes, reason, notes)


def notes_on(problem: Problem) -> tuple[str, ...]:
    """What a reader of any figure for this problem should know."""
    notes = []
    if problem.original.backward is None:
        notes.append("The graph has no backward pass, so one was derived from its op types.")
    unknown = problem.graph.meta.get("unknown_gradients")
    if isinstance(unknown, list) and unknown:
        notes.append(f"These op types have no known gradient, and keep all they touch: {', '.join(map(str, unknown))}.")
    if problem.unbound:
        notes.append(_unbound_note(problem))
    return (*notes, *optimizer_notes(problem.graph))


def _unbound_note(problem: Problem) -> str:
    sizer, count = problem.sizer, len(problem.unbound)
    dims = [dim for name in problem.unbound for dim in problem.graph.values[name].shape or ()]
    expressions = dict.fromkeys(dim for dim in dims if isinstance(dim, str))
    names = dict.fromkeys(name for text in expressions for name in names_in(text) if name not in sizer.dims)
    remedies = [f"Bind with {' '.join(f'--dim {name}=N' for name in names)}."] if names else []
    if None in dims:
        remedies.append('Name each -1 or null dimension in the file, as "batch" say, to bind it with --dim.')
    rule = "each counted as 1 byte" if sizer.dynamic == "value" else "with each such dimension counted as 1"
    return (
        f"{count:,} {'value has' if count == 1 else 'values have'} an unbound dynamic dimension, {rule}: "
        f"a budget met under this rule says nothing about real memory. {' '.join(remedies)}"
    )
