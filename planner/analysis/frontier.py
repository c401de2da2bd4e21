"""What each lower peak costs in time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..memory.problem import Problem
from ..memory.simulate import Figures, simulate
from ..pipeline.card import card_notes
from ..pipeline.planning import make_plan
from ..pipeline.result import Plan, split_keys
from ..pipeline.solving import graded
from ..pipeline.splitting import SplitSearch, among_splits
from ..solvers.modules.checkpoints import Checkpoints
from ..solvers.task import Control, Task
from ..support.errors import at

POINTS = 12


@dataclass(frozen=True, repr=False)
class Frontier:
    points: list[Plan]  # the peak falls and the time rises; each one's bound is for its own peak
    every_layer: Figures | None
    layers: list[str]  # as patterns
    lower_bound_bytes: int | None
    notes: tuple[str, ...]

    def quickest_within(self, peak_bytes: int) -> Plan | None:
        return next((point for point in self.points if point.peak_bytes <= peak_bytes), None)

    def to_json(self) -> dict[str, Any]:
        first = self.points[0]
        return {
            "name": first.simulations.problem.graph.name,
            "device": first.device,
            "dims": first.dims,
            "baseline": dict(vars(first.baseline)),
            "points": [
                {**vars(point.simulations.after.figures), "lower_bound_us": point.lower_bound_us, **split_keys(point)}
                for point in self.points
            ],
            "lower_bound_bytes": self.lower_bound_bytes,
            "every_layer": self.every_layer and {**vars(self.every_layer), "modules": self.layers},
            "unbound_values": first.unbound_values,
            "notes": list(self.notes),
        }


def trace_frontier(
    problem: Problem,
    control: Control | None = None,
    points: int = POINTS,
    known: Sequence[Plan] = (),
    split: bool = False,
) -> Frontier:
    """About that many plans from the baseline's peak down. `known` are budget plans to count among them."""
    from ..solvers.search import budget

    before, task = simulate(problem, problem.baseline), Task(lowest_peak=True, control=control or Control())
    with at(problem.original.label):
        plans = [graded(before, task, "budget", found) for found in budget.frontier(problem, task.control, points)]
        checkpoints = Checkpoints(problem)
        layered = checkpoints.every_layer()
    if split:
        plans = _with_split_plans(problem, task, points, plans)
    if layered and not task.control.should_stop:
        # The point that users know gets a plan at the very same peak to compare with.
        share = replace(task.control, effort=task.control.effort / points)
        plans.append(make_plan(problem, layered.peak_bytes, control=share, split=split))
    notes = tuple(dict.fromkeys(note for plan in plans for note in plan.notes))
    # A search that missed its budget gave the lowest plan, with a bound for that plan's own peak.
    missed = [
        replace(plan, budget_bytes=plan.peak_bytes, status="feasible")
        for plan in known
        if not plan.fits and plan.solver == "budget"
    ]
    plans = [plan for plan in (*plans, *known, *missed) if plan.fits and plan.lower_bound_us is not None]
    # A floor holds only for its own splits.
    floor_bytes = (
        None if any(plan.could_split for plan in plans) else max(plan.lower_bound_bytes or 0 for plan in plans) or None
    )
    layers = checkpoints.modules.patterns(checkpoints.modules.layers)
    return Frontier(_unbeaten(plans), layered, layers, floor_bytes, notes)


def against_the_card(frontier: Frontier) -> Frontier:
    lowest = frontier.points[-1]
    notes = card_notes(lowest.simulations.problem, lowest.peak_bytes, "Even the lowest peak", is_lowest=True)
    notes = notes or card_notes(lowest.simulations.problem, lowest.baseline.peak_bytes, "The baseline's peak")
    return replace(frontier, notes=(*frontier.notes, *notes))


def _with_split_plans(problem: Problem, task: Task, points: int, plain: list[Plan]) -> list[Plan]:
    """The frontier of each choice of splits on the way to the lowest peak, thinned with the plain one to `points`."""
    from ..memory.split_problem import with_splits
    from ..solvers.search import budget

    search, plans = SplitSearch(problem, task), list(plain)
    search.run()
    # The search starts at a fine count, and a loose budget wants a coarse one.
    coarser = [
        tuple(replace(one, chunks=min(count, one.chunks)) for one in first)
        for first in search.path[:1]
        for count in (2, 4)
    ]
    choices = list(dict.fromkeys([*coarser, *search.path]))
    control = replace(task.control, effort=task.control.effort / max(1, len(choices)))
    for splits in choices:
        split = with_splits(problem, (one for one in splits if search.sites[one.at].allows(one.chunks)))
        start = simulate(split, split.baseline)
        plans += (
            graded(start, task, "budget", found) for found in budget.frontier(split, control, max(4, points // 2))
        )
    front = _unbeaten([*plans, search.best])
    shown = {round(index * (len(front) - 1) / (points - 1)) for index in range(points)}
    return [among_splits(front[index]) for index in sorted(shown)]


def _unbeaten(plans: list[Plan]) -> list[Plan]:
    front: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.peak_bytes, plan.time_us, -(plan.lower_bound_us or 0))):
        if not front or plan.time_us < front[-1].time_us:
            front.append(plan)
    return front[::-1]
