"""Checks a plan file against the graph that is about to run."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace

from ...formats.graph_writer import content_hash
from ...formats.plan_file import PlanFile
from ...ir.schedule import Schedule
from ...memory.problem import Problem
from ...memory.simulate import Simulation
from ...memory.split_problem import with_splits
from ...passes.optimizer_memory import OPTIMIZER_STEP
from ...pipeline.replay import replay_schedule
from ...pipeline.request import Budget, budget_in_bytes
from ...pipeline.result import Plan
from ...support.budget_warning import warn
from ...support.errors import InvalidSchedule
from ...support.units import exact_bytes, format_bytes
from .problem import RETURN

# A graph with another hash is the planned one if the schedule is valid for it and saves as much, within this share.
SAME_SAVED = 0.02
_ATTENTION = re.compile(r"_scaled_dot_product_[a-z]+_attention(?:_for_cpu|_overrideable)?")


def given_plan(file: PlanFile, stated: Budget, before: Simulation) -> Plan:
    problem = before.problem
    budget_bytes = file.budget_bytes if stated is None else budget_in_bytes(stated, before.figures.peak_bytes)
    if file.sha256 in (None, content_hash(problem.original)):
        try:
            plan = _replayed(file, problem, budget_bytes)
        except InvalidSchedule as error:
            raise InvalidSchedule(f"{file.source}: invalid plan: {error}") from None
    else:
        plan = _matched(file, problem, budget_bytes)
    if not plan.fits and stated is None and file.claims.get("peak_bytes", 0) <= (budget_bytes or 0):
        warn(
            f"{file.source}: with this machine's workspaces and what else is held, the plan's peak is "
            f"{exact_bytes(plan.peak_bytes)}, over the {format_bytes(budget_bytes or 0)} that it was made for. "
            "Give the backend a budget in place of the plan, and it will plan with those."
        )
        return replace(plan, budget_bytes=None, status="feasible")
    return plan


def _matched(file: PlanFile, problem: Problem, budget_bytes: int | None) -> Plan:
    """Another version of PyTorch or of this package, or another device's attention kernel, changes the hash."""
    with contextlib.suppress(InvalidSchedule):
        plan = _replayed(file, problem, budget_bytes)
        claimed = file.claims.get("saved_bytes", -1)
        if abs(plan.saved_bytes - claimed) <= SAME_SAVED * claimed:
            return plan
    hint = "The model, its mode, autocast, and the inputs' shapes must be those that were planned."
    if any("attention" in name and name not in problem.ops for name in file.schedule.steps):
        hint += " This device also runs attention with other ops. For a run on the CPU, plan with --cpu-attention."
    raise InvalidSchedule(
        f"{file.source}: this plan was made for another graph. {hint} "
        "With a budget in place of a plan, every shape is planned."
    )


def _replayed(file: PlanFile, problem: Problem, budget_bytes: int | None) -> Plan:
    kernels = {_ATTENTION.sub("attention", name): name for name in problem.ops if _ATTENTION.match(name)}

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        kept = (name for name in names if name not in (OPTIMIZER_STEP, RETURN))
        return tuple(
            name if name in problem.ops else kernels.get(_ATTENTION.sub("attention", name), name) for name in kept
        )

    ending = (OPTIMIZER_STEP,) if OPTIMIZER_STEP in problem.ops else ()
    schedule = Schedule(renamed(file.schedule.forward), renamed(file.schedule.backward) + ending)
    return replay_schedule(with_splits(problem, file.splits), schedule, "check", budget_bytes)
