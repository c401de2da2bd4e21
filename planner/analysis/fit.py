"""The largest batch or sequence length that fits a budget, with and without a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from ..cost.sizing import dimension_names
from ..ir.graph import Graph
from ..ir.split import Split
from ..memory.problem import Problem, prepare
from ..memory.simulate import simulate
from ..passes.settings import Settings
from ..pipeline.card import with_card_notes
from ..pipeline.planning import make_plan, task_for
from ..pipeline.request import budget_in_bytes, slowdown_share
from ..pipeline.result import Plan, split_keys
from ..pipeline.solving import notes_on, solved
from ..pipeline.splitting import SplitSearch, among_splits, with_split_hint
from ..solvers.task import Control
from ..support.errors import InputError, quote, suggest

_LARGEST_SIZE = 2**40
_MOST_GROWTH = 16  # from one try to the next
_START = 64  # where the graph has no default; large enough for an expression such as "(width - 7) // 2"


@dataclass(frozen=True, repr=False)
class Fit:
    over: str
    budget_bytes: int
    max_slowdown: float | None
    largest: int  # 0 if no size fits
    largest_without_plan: int
    peak_without_plan_bytes: int | None
    plan: Plan | None  # at `largest`
    beyond: Plan | None  # the lowest peak at the smallest size tried that does not fit; None at the model's own limit
    notes: tuple[str, ...]

    @property
    def is_proved(self) -> bool:
        """Whether no plan at all fits the next size."""
        if self.beyond is None:
            return True
        is_next = self.largest == 0 or self.beyond.dims[self.over] == self.largest + 1
        return is_next and not self.beyond.could_split and (self.beyond.lower_bound_bytes or 0) > self.budget_bytes

    def to_json(self) -> dict[str, Any]:
        plan, beyond = self.plan, self.beyond
        either = beyond or plan
        assert either is not None
        return {
            "name": either.simulations.problem.graph.name,
            "over": self.over,
            "budget_bytes": self.budget_bytes,
            "max_slowdown": self.max_slowdown,
            "largest": self.largest,
            "largest_without_plan": self.largest_without_plan,
            "proved": self.is_proved,
            "peak_bytes": plan and plan.peak_bytes,
            "time_us": plan and plan.time_us,
            "added_time": plan and plan.added_time,
            "baseline": plan and dict(vars(plan.baseline)),
            "peak_without_plan_bytes": self.peak_without_plan_bytes,
            "next": {
                "size": beyond.dims[self.over] if beyond else self.largest + 1,
                "peak_bytes": beyond and beyond.peak_bytes,
            },
            "unbound_values": either.unbound_values,
            **(split_keys(plan) if plan else {}),
            "notes": list(self.notes),
        }


def fit(
    graph: Graph,
    budget: int | str,
    over: str,
    settings: Settings | None = None,
    max_slowdown: float | str | None = None,
    control: Control | None = None,
    split: bool = False,
) -> Fit:
    """A budget such as "60%" is a share of the baseline's peak at the size that `over` is bound to."""
    settings, control = settings or Settings(), control or Control()
    sizes = _Sizes(graph, over, settings, max_slowdown)
    bound = {**graph.dims, **settings.dims}.get(over)
    if isinstance(budget, str) and "%" in budget and bound is None:
        raise InputError(f"a budget of {budget} needs a size to be a share of. Add --dim {over}=N, or give bytes.")
    start = bound or _START
    budget_bytes = budget_in_bytes(budget, sizes.baseline_peak(start))
    limit = min(_stated_size(graph, "largest_dims", over) or _LARGEST_SIZE, _LARGEST_SIZE)
    search = partial(_largest, budget=budget_bytes, limit=limit)
    plain = search(sizes.baseline_peak, known=0, first=start, stop=lambda: False)
    if plain == _LARGEST_SIZE:
        why = " ".join(notes_on(sizes.problem(start)))
        raise InputError(f"{graph.label}: the peak does not grow with {quote(over)}. {why}".rstrip())
    # The baseline is a plan too, unless something is marked "always".
    largest = 0 if sizes.problem(start).has_always else plain
    # A quick search finds the neighbourhood, and the full one then has only a step or two to take.
    for effort in dict.fromkeys((0, control.effort)):
        lowest_peak = sizes.planner(replace(control, effort=effort))
        largest = search(lowest_peak, known=largest, first=largest + 1, stop=lambda: control.should_stop)
        # Choosing splits takes many plans, so it is done only where the splits so far give out.
        while split and not effort and largest < limit and sizes.choose_splits(largest + 1, control) <= budget_bytes:
            largest = search(lowest_peak, known=largest + 1, first=largest + 2, stop=lambda: control.should_stop)
    plan = sizes.quickest(largest, budget_bytes, control, split) if largest else None
    beyond = sizes.plans[min(size for size in sizes.plans if size > largest)] if largest < limit else None
    if beyond and not (largest or split) and budget_bytes:
        beyond = with_split_hint(beyond, budget_bytes, control)
    plan = plan and with_card_notes(plan)
    shown = plan or beyond
    assert shown is not None
    notes = tuple(dict.fromkeys((*shown.notes, *_notes(shown.simulations.problem, over, largest))))
    share = None if max_slowdown is None else slowdown_share(max_slowdown)
    return Fit(
        over, budget_bytes, share, largest, plain, sizes.baseline_peak(plain) if plain else None, plan, beyond, notes
    )


class _TooSmall(Exception):
    """A size at which some dimension would be negative, or a divisor zero."""


class _Sizes:
    """One graph at each size of one dimension."""

    def __init__(self, graph: Graph, over: str, settings: Settings, max_slowdown: float | str | None) -> None:
        if over not in (names := dimension_names(graph)):
            listed = f" Its names are: {', '.join(names)}." if names else ' Name one in its shapes, as "batch" say.'
            hint = suggest(over, names) or listed
            raise InputError(f"{graph.label}: the graph has no dimension named {quote(over)}.{hint}")
        self.graph, self.over, self.settings, self.max_slowdown = graph, over, settings, max_slowdown
        self.goal = "min" if max_slowdown is None else None
        self.problem = lru_cache(maxsize=4)(self._problem)
        self.smallest_valid: int | None = None
        self.plans: dict[int, Plan] = {}
        self.splits: tuple[Split, ...] | None = None

    def _problem(self, size: int) -> Problem:
        try:
            problem = prepare(self.graph, replace(self.settings, dims={**self.settings.dims, self.over: size}))
        except InputError:
            if self.smallest_valid is not None and size < self.smallest_valid:
                raise _TooSmall from None
            raise
        self.smallest_valid = min(size, self.smallest_valid or size)
        return problem

    def baseline_peak(self, size: int) -> int:
        problem = self.problem(size)
        return simulate(problem, problem.baseline).figures.peak_bytes

    def planner(self, control: Control) -> Callable[[int], int]:
        def lowest_peak(size: int) -> int:
            problem = self.problem(size)
            if self.splits is None:
                return self.note(size, make_plan(problem, self.goal, "auto", self.max_slowdown, control))
            task = task_for(simulate(problem, problem.baseline), self.goal, self.max_slowdown, control)
            plan = SplitSearch(problem, task).plan(self.splits, task, "budget") or solved(problem, task, "budget")
            return self.note(size, among_splits(plan))

        return lowest_peak

    def choose_splits(self, size: int, control: Control) -> int:
        """The lowest peak at this size. Its splits then serve for the other sizes."""
        plan = make_plan(self.problem(size), self.goal, "auto", self.max_slowdown, replace(control, effort=0), True)
        self.splits = plan.splits
        return self.note(size, plan)

    def note(self, size: int, plan: Plan) -> int:
        self.plans[size] = min(plan, self.plans.get(size, plan), key=lambda plan: plan.peak_bytes)
        return self.plans[size].peak_bytes

    def quickest(self, size: int, budget_bytes: int, control: Control, split: bool) -> Plan:
        """The search wanted the lowest peak, which is lower than the budget asks for, and slower."""
        plan, known = make_plan(self.problem(size), budget_bytes, control=control, split=split), self.plans.get(size)
        if known and known.peak_bytes <= budget_bytes and (not plan.fits or known.time_us < plan.time_us):
            if known.splits != plan.splits:  # neither one's bound is for these splits and this budget
                return replace(
                    known, budget_bytes=budget_bytes, status="feasible", lower_bound_us=known.baseline.time_us
                )
            simulations = replace(plan.simulations, after=known.simulations.after)
            return replace(plan, simulations=simulations, status="feasible")
        return plan


def _largest(
    peak_at: Callable[[int], int],
    budget: int,
    known: int,
    first: int,
    stop: Callable[[], bool],
    limit: int = _LARGEST_SIZE,
) -> int:
    """The largest size up to `limit` that fits, given one that does (or 0) and a larger one to try first.

    The peak is close to a line in the size, so each guess comes from the last two tries.
    """
    low, high, found, size = known, limit + 1, known, min(first, limit)
    tries: list[tuple[int, int]] = []
    widths = [high - low]
    while high - low > 1 and not (stop() and high <= limit):
        try:
            tries.append((size, peak_at(size)))
        except _TooSmall:
            low = size
        else:
            low, high, found = (size, high, size) if tries[-1][1] <= budget else (low, size, found)
        widths.append(high - low)
        is_stuck = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        guess = _on_the_line(tries[-2:], budget)
        if high > limit:
            guess = min(max(guess or low * _MOST_GROWTH, 2 * low if len(widths) > 5 else 0), low * _MOST_GROWTH)
        elif is_stuck or guess is None:
            guess = (low + high) // 2
        size = min(max(guess, low + 1), high - 1)
    return found


def _on_the_line(tries: list[tuple[int, int]], budget: int) -> int | None:
    if not tries:
        return None
    (near, near_peak), (far, far_peak) = [(0, 0), *tries][-2:]
    if (far_peak - near_peak) * (far - near) <= 0:
        return None
    return far + (budget - far_peak) * (far - near) // (far_peak - near_peak)


def _stated_size(graph: Graph, key: str, over: str) -> int | None:
    """From the graph's `meta`, which may hold anything."""
    sizes = graph.meta.get(key)
    size = sizes.get(over) if isinstance(sizes, dict) else None
    return size if type(size) is int and size > 0 else None


def _notes(problem: Problem, over: str, largest: int) -> Iterator[str]:
    if largest == _stated_size(problem.original, "largest_dims", over):
        yield f"The model takes a {over} of at most {largest:,}, so that is the limit here, and not memory."
    if (trained := _stated_size(problem.original, "trained_dims", over)) and largest > trained:
        yield f"The model can run it, but is made for a {over} of at most {trained:,}."
    if stated := sum(bool(op.time_us) for op in problem.ops.values()):
        yield f'{stated:,} ops state their "time_us", which stays the same at every {over}.'
