"""The best schedule of a small graph, with a proof, on CP-SAT.

It starts from the budget solver's plan and asks for a better one until there is none. `runs` says why the answers
hold for schedules with any number of reruns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from math import floor, gcd

from ...ir.schedule import Schedule
from ...memory.problem import Problem
from ...memory.simulate import simulate
from ...support.errors import InputError, quote
from ...support.units import format_bytes
from ..search import budget
from ..task import AlwaysUnmet, Control, Progress, Solution, Task
from . import MOST_OPS
from .constraints import ScheduleModel
from .runs import Runs, needs_wariness

_MOST_RUNS = 600
_WORK = 6.0  # at effort 1, in CP-SAT's deterministic seconds; each takes about five real ones
_WORK_PER_CLAUSE = 4e-6  # for building the model
_TICKS = 2**40  # in the baseline's time, where op times share no coarser unit
_MOST_NAMES_SHOWN = 4


def solve(problem: Problem, task: Task) -> Solution:
    if reason := _why_refused(problem):
        raise InputError(f"the exact solver {reason}. Use the auto solver, which also says how near the best it is.")
    return improve(problem, task, _start(problem, task))


def improve(problem: Problem, task: Task, start: Solution) -> Solution:
    """`start` is a valid schedule, with whatever is already proved."""
    solution = _Search(problem, task.control, is_wary=True).improve(start, task)
    if not needs_wariness(problem):
        return solution
    # Bounds must cover every valid schedule, even one that we would not choose.
    search = _Search(problem, task.control, is_wary=False)
    budget_bytes = _or(task.budget_bytes, search.peak_bytes(solution.schedule))
    proof = search.improve(replace(start, schedule=solution.schedule), Task(budget_bytes))
    return replace(search.lower(proof, None) if task.lowest_peak else proof, schedule=solution.schedule)


def any_valid_schedule(problem: Problem, control: Control) -> Schedule | None:
    """For an "always" that only an odd schedule can honour. None if there is none, or the graph is too large."""
    if _why_refused(problem):
        return None
    return _Search(problem, control, is_wary=True).find(None, None, quickest=True)[0]


def _why_refused(problem: Problem) -> str | None:
    graph = problem.graph
    if len(problem.ops) > MOST_OPS:
        return f"takes at most {MOST_OPS} ops, and this graph has {len(problem.ops):,}"
    if twice_given := [name for name in graph.grad_outputs if name in graph.inputs + graph.parameters]:
        return f"cannot take {quote(twice_given[0])} as both an input and a grad_output"
    return None


def _start(problem: Problem, task: Task) -> Solution:
    try:
        return budget.solve(problem, task)
    except AlwaysUnmet as error:
        if (schedule := any_valid_schedule(problem, task.control)) is None:
            raise InputError(str(error)) from None  # settled, so that nobody searches again
        return Solution(schedule)


def _or(first: int | None, second: int) -> int:
    return second if first is None else first


class _Search:
    def __init__(self, problem: Problem, control: Control, is_wary: bool) -> None:
        self.problem, self.control, self.is_wary = problem, control, is_wary
        self.work_left = _WORK * control.effort
        self.tick_us = _tick_us(list(problem.times_us.values()))
        self.ticks = {name: self.in_ticks(time_us) for name, time_us in problem.times_us.items()}
        self.best = problem.baseline

    def in_ticks(self, time_us: float) -> int:
        """Rounded down, so that bounds stay true, but not over a float's last digits."""
        return floor(Fraction(time_us) / self.tick_us * (1 + Fraction(1, 2**48)))

    def added_ticks(self, schedule: Schedule) -> int:
        return sum(self.ticks[name] * count for name, count in schedule.reruns.items())

    def peak_bytes(self, schedule: Schedule) -> int:
        return simulate(self.problem, schedule).figures.peak_bytes

    def improve(self, solution: Solution, task: Task) -> Solution:
        self.best = solution.schedule
        if task.budget_bytes is not None and self.peak_bytes(self.best) > task.budget_bytes:
            solution = self.fit(solution, task.budget_bytes)
        if task.budget_bytes is not None and self.peak_bytes(solution.schedule) <= task.budget_bytes:
            return self.quicken(solution, task.budget_bytes)
        most_ticks = None if task.max_added_us is None else self.in_ticks(task.max_added_us)
        if most_ticks is not None and self.added_ticks(self.best) > most_ticks:
            # The plain way to honour an "always" is too slow, but another may not be.
            quickest = self.quicken(replace(solution, least_added_us=0.0), None)
            solution = replace(quickest, least_added_us=0.0)
        solution = self.lower(solution, most_ticks)
        if task.budget_bytes is not None:
            # What was proved for a budget that is not met says nothing about this higher peak.
            solution = replace(solution, least_added_us=0.0)
        return self.quicken(solution, max(self.peak_bytes(solution.schedule), task.budget_bytes or 0))

    def fit(self, solution: Solution, budget_bytes: int) -> Solution:
        if solution.least_peak_bytes > budget_bytes:
            return solution
        schedule, least_ticks = self.find(budget_bytes, None, quickest=False)
        if least_ticks is None:
            return self.with_least_peak(solution, budget_bytes + 1)
        return replace(solution, schedule=schedule or solution.schedule)

    def lower(self, solution: Solution, most_ticks: int | None) -> Solution:
        while (peak_bytes := self.peak_bytes(solution.schedule)) > solution.least_peak_bytes:
            schedule, least_ticks = self.find(peak_bytes - 1, most_ticks, quickest=False)
            if schedule is None:
                is_lowest = least_ticks is None and most_ticks is None
                return self.with_least_peak(solution, peak_bytes) if is_lowest else solution
            solution = replace(solution, schedule=schedule)
        return solution

    def quicken(self, solution: Solution, budget_bytes: int | None) -> Solution:
        ticks = self.added_ticks(solution.schedule)
        if ticks <= self.in_ticks(solution.least_added_us):
            return solution
        schedule, least_ticks = self.find(budget_bytes, ticks - 1, quickest=True)
        least_added_us = max(solution.least_added_us, float(_or(least_ticks, ticks) * self.tick_us))
        return replace(solution, schedule=schedule or solution.schedule, least_added_us=least_added_us)

    def find(
        self, budget_bytes: int | None, most_ticks: int | None, quickest: bool
    ) -> tuple[Schedule | None, int | None]:
        """A schedule within both limits, if one is found, and the fewest ticks that any adds: None if there is none."""
        runs, least_ticks = Runs(self.problem, self.is_wary), 0
        should_stop = self.heartbeat("seeking a quicker plan" if quickest else "seeking a lower peak")
        while self.work_left > 0 and len(runs.all) <= _MOST_RUNS and not should_stop():
            model = ScheduleModel(runs, budget_bytes)
            added_time = model.added_time(self.ticks)
            if most_ticks is not None:
                model.formula.at_most(added_time, most_ticks)
            weight = (len(model.left_out) + 1) * quickest
            cost = [(ticks * weight, literal) for ticks, literal in added_time]
            cost += [(1, literal) for literal in model.left_out.values()]
            answer = model.formula.solve(cost, self.work_left, should_stop)
            self.work_left -= answer.work + model.formula.clauses * _WORK_PER_CLAUSE
            if answer.value is None:
                return None, None if answer.is_final else least_ticks
            least_ticks = max(least_ticks, answer.least_cost // weight if quickest else 0)
            wanting = [read for read, literal in model.left_out.items() if answer.value(literal)]
            if not wanting:
                self.best = model.schedule(answer.value)
                return self.best, least_ticks
            for run, source in wanting:
                runs.refine(run, source)
        return None, least_ticks

    def heartbeat(self, activity: str) -> Callable[[], bool]:
        """A function that reports the best plan so far, and says whether to stop."""
        best = Progress(activity, self.peak_bytes(self.best), float(self.added_ticks(self.best) * self.tick_us))

        def should_stop() -> bool:
            if self.control.progress:
                self.control.progress(best)
            return self.control.should_stop

        return should_stop

    def with_least_peak(self, solution: Solution, least_peak_bytes: int) -> Solution:
        simulation = simulate(self.problem, solution.schedule)
        steps, step = solution.schedule.steps, simulation.peak_step
        held = [copy.name for copy in simulation.live_at(step) if copy.bytes][:_MOST_NAMES_SHOWN]
        place = quote(steps[step]) if step < len(steps) else "the end"
        reason = (
            f"no order and no choice of reruns needs less than {format_bytes(least_peak_bytes)}; "
            f"the lowest found peaks at {place}, holding {', '.join(map(quote, held)) or 'its workspace'}"
        )
        return replace(solution, least_peak_bytes=least_peak_bytes, least_peak_reason=reason)


def _tick_us(times_us: list[float]) -> Fraction:
    """The coarsest unit that all the times are whole multiples of, as typed; small weights solve quicker."""
    if not any(times_us):
        return Fraction(1)
    typed = [Fraction(repr(time_us)) * 10**6 for time_us in times_us]
    finest = Fraction(sum(times_us)) / _TICKS
    if any(time.denominator != 1 for time in typed):
        return finest
    return max(finest, Fraction(gcd(*map(int, typed)), 10**6))
