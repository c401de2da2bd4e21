"""Plans that need no compiler: a list of modules to checkpoint, and what it loses against the full plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..formats.output import write_text
from ..formats.plan_file import plan_text
from ..formats.text import StrPath
from ..memory.policy import why_not_rerun
from ..memory.problem import Problem
from ..memory.simulate import Figures, simulate
from ..pipeline.planning import make_plan, task_for
from ..pipeline.result import Plan
from ..pipeline.solving import graded
from ..solvers import solver_named
from ..solvers.modules.checkpoints import Checkpoints
from ..solvers.task import Control, Solution
from ..support.errors import InputError

SOLVER = "modules"


@dataclass(frozen=True, repr=False)
class ModulePlan:
    """The two full plans are free to recompute single ops."""

    plan: Plan
    modules: list[str]
    patterns: list[str]  # the same modules, in few words
    full: Figures  # within the same budget or, if the modules meet none, within their peak
    lowest: Figures | None  # where the goal was a lower peak than the modules reach
    every_layer: Figures | None

    def to_json(self) -> dict[str, Any]:
        """The plan file's document, with the modules and the rivals' figures."""
        rivals = {"full_plan": self.full, "lowest_full_plan": self.lowest, "every_layer": self.every_layer}
        figures = {key: found and dict(vars(found)) for key, found in rivals.items()}
        return {"modules": self.modules, **figures, **self.plan.to_json()}

    def save(self, path: StrPath) -> None:
        write_text(path, plan_text(self.to_json()))


def plan_modules(
    problem: Problem,
    budget: int | str | None = None,
    max_slowdown: float | str | None = None,
    control: Control | None = None,
    given: Sequence[str] = (),
) -> ModulePlan:
    """The best list found for the goal, or else the modules that the `given` patterns match."""
    before, checkpoints = simulate(problem, problem.baseline), Checkpoints(problem)
    task = task_for(before, budget, max_slowdown, control or Control())
    if not checkpoints.modules.calls:
        source = problem.original.label
        raise InputError(f'{source}: no op has a "scope", so there are no modules to checkpoint')
    modules = checkpoints.named(given) if given else list(solver_named(SOLVER)(problem, task).modules)
    plan = graded(before, task, SOLVER, Solution(checkpoints.schedule(modules)))
    room_bytes = max(plan.peak_bytes, plan.budget_bytes or 0)
    rivals = [make_plan(problem, room_bytes, control=task.control)]
    if task.has_goal and task.budget_bytes != room_bytes:
        rivals.append(make_plan(problem, budget, "auto", max_slowdown, task.control))
    for rival in rivals:
        plan = _with_proofs(plan, rival)
    # A list of modules is a full plan too, so the full plan is never the slower.
    full = min((found for found in (*rivals, plan) if found.peak_bytes <= room_bytes), key=lambda found: found.time_us)
    lowest = next((rival.simulations.after.figures for rival in rivals[1:] if rival.peak_bytes < plan.peak_bytes), None)
    plan = replace(plan, notes=(*plan.notes, *_notes(checkpoints, modules)))
    patterns = checkpoints.modules.patterns(modules)
    return ModulePlan(plan, modules, patterns, full.simulations.after.figures, lowest, checkpoints.every_layer())


def _with_proofs(plan: Plan, full: Plan) -> Plan:
    """What was proved for all schedules holds for this one."""
    if plan.budget_bytes != full.budget_bytes:
        return plan
    status = full.status if full.status == "infeasible" else plan.status
    proofs = {key: getattr(full, key) for key in ("lower_bound_us", "lower_bound_bytes", "reason")}
    return replace(plan, status=status, **proofs)


def _notes(checkpoints: Checkpoints, modules: list[str]) -> Iterator[str]:
    ops = [checkpoints.ops[step] for module in modules for call in checkpoints.modules.calls[module] for step in call]
    if once := sum(why_not_rerun(op) is not None for op in ops):
        yield (
            f"{once:,} of these modules' ops may run only once here, so their results count as saved. "
            "torch.utils.checkpoint runs them again."
        )
