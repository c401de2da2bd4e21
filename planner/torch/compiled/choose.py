"""Choose the plan for one call: take the user's, reuse an earlier one, or solve."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace

from ...ir.schedule import Schedule
from ...memory.problem import Problem
from ...memory.simulate import Simulation, simulate
from ...memory.split_problem import with_splits
from ...pipeline import applying
from ...pipeline.planning import make_plan
from ...pipeline.replay import replay_schedule
from ...pipeline.request import budget_in_bytes
from ...pipeline.result import Plan
from ...support.budget_warning import warn
from ...support.errors import BudgetError, InvalidSchedule
from ...support.units import format_bytes
from ..rates import rates
from .given_plan import given_plan
from .pieces import LOSS_COPIES
from .problem import HELD, ProblemBuilder, Situation, with_turn, without_turn
from .shared import USE_APPLY

# An earlier plan serves again while the step needs at least this share of the memory that it was made for.
SIMILAR = 0.85
SAME = 1.005
MOST_SOLVED = 16
UNSURE = 0.85  # of the budget, for a piece that does not yet know the weights of those that follow


@dataclass
class Chooser:
    builder: ProblemBuilder
    # Each plan with the baseline peak and the budget that it was made for.
    solved: list[tuple[int, int | str, Plan]] = field(default_factory=list)

    def choose(self, situation: Situation) -> Plan:
        """The plan is verified, and its figures leave out the room kept for the user's own code."""
        plan = self._choose(situation)
        if rates(self.builder.device) is None:
            note = (
                f"The card's rates are not known, so times are modelled for {plan.device}. profile=True measures them."
            )
            return replace(plan, notes=(*plan.notes, note))
        return plan

    def _choose(self, situation: Situation) -> Plan:
        request, problem = self.builder.request, self.builder.problem(situation)
        before = simulate(problem, problem.baseline)
        if problem.unbound:
            count = len(problem.unbound)
            warn(f"the sizes of {count} values depend on the data, and the budget does not cover them. {USE_APPLY}")
        if request.file is not None:
            return given_plan(request.file, request.budget, before)
        if request.budget is None:
            return make_plan(problem)
        budget: int | str = "min"
        if not request.wants_lowest:
            budget = situation.budget_bytes or budget_in_bytes(request.budget, before.figures.peak_bytes)
        room_bytes = room_at_turn(before, situation, budget, self.builder.is_fused)
        if situation.later_share == 1:  # this plan serves only until the step has been seen
            plan = self.solve(before, room_bytes, "min", effort=0)
            if isinstance(budget, int) and plan.peak_bytes > UNSURE * budget:
                room_bytes = int(UNSURE**2 * max(0, budget - before.resident_bytes))
                plan = self.solve(before, room_bytes, "min")
            return _with_budget(plan, budget)
        plan = self.solve(before, room_bytes, budget)
        if plan.status in ("optimal", "feasible") or not room_bytes:
            return plan
        if situation.later_share or situation.later_bytes:  # save the least, for the sake of the pieces that follow
            return _with_budget(self.solve(before, room_bytes, "min"), budget)
        plan = self.solve(before, 0, budget)
        if plan.fits:
            warn_of_outside_loss(int(budget), room_bytes)
        return plan

    def solve(self, before: Simulation, room_bytes: int, budget: int | str, effort: float | None = None) -> Plan:
        """The plan's status tells whether the room at the turn can be had too."""
        request, problem = self.builder.request, with_turn(before.problem, room_bytes)
        need_bytes = simulate(problem, problem.baseline).figures.peak_bytes
        least = SIMILAR if isinstance(budget, int) else 1 / SAME
        for made_for, asked, earlier in reversed(self.solved):
            if asked == budget and least * made_for <= need_bytes <= SAME * made_for:
                with contextlib.suppress(InvalidSchedule):
                    plan = _replayed(problem, earlier, earlier.schedule, budget)
                    if plan.fits:
                        return _replayed(before.problem, plan, without_turn(plan.schedule), plan.budget_bytes)
        control = request.control if effort is None else replace(request.control, effort=effort)
        plan = make_plan(problem, budget, control=control, split=request.split)
        if plan.fits and effort is None:
            self.solved = [*self.solved[-MOST_SOLVED:], (need_bytes, budget, plan)]
        schedule = without_turn(plan.schedule)
        if schedule == plan.schedule:
            return plan
        replayed = _replayed(before.problem, plan, schedule, plan.budget_bytes)
        return replayed if plan.fits else replace(replayed, status=plan.status, reason=plan.reason)


def _replayed(problem: Problem, plan: Plan, schedule: Schedule, budget: int | str | None) -> Plan:
    found = replay_schedule(with_splits(problem, plan.splits), schedule, plan.solver, None)
    return _with_budget(found, budget if isinstance(budget, int) else found.peak_bytes)


def _with_budget(plan: Plan, budget: int | str) -> Plan:
    if isinstance(budget, str):
        return plan
    return replace(plan, budget_bytes=budget, status="feasible" if plan.peak_bytes <= budget else "not_found")


def warn_of_outside_loss(budget_bytes: int, room_bytes: int) -> None:
    warn(
        f"the model fits in {format_bytes(budget_bytes)}, but its loss is computed outside it and may take "
        f"up to {format_bytes(room_bytes)} more. Compile the loss with the model, to have it planned too. {USE_APPLY}"
    )


def room_at_turn(before: Simulation, situation: Situation, budget: int | str, is_fused: bool) -> int:
    problem = before.problem
    if situation.later_share:
        is_relative = isinstance(budget, str) or situation.later_share == 1
        room_bytes = before.figures.peak_bytes if is_relative else int(budget)
        return max(situation.later_bytes, int(situation.later_share * (room_bytes - before.resident_bytes)))
    tensors = [name for name in problem.graph.grad_outputs if problem.graph.values[name].shape]
    if is_fused and len(tensors) < len(problem.graph.grad_outputs):  # a loss is inside, and the rest may be unused
        return 0
    return max(situation.later_bytes, LOSS_COPIES * sum(problem.sizes[name] for name in tensors))


def budget_error(plan: Plan) -> BudgetError:
    held_bytes = plan.simulations.problem.sizes.get(HELD, 0)
    held = f" Both include {format_bytes(held_bytes)} held outside the graph, such as accumulated gradients"
    held += " or what an earlier forward pass saved (if you skip a backward pass, delete its loss)."
    return applying.budget_error(plan, detail=held if 100 * held_bytes > plan.peak_bytes else "")
