"""Verifies and measures a schedule that was made elsewhere."""

from __future__ import annotations

from dataclasses import replace

from ..cost.devices import parse_device
from ..cost.sizing import dimension_names
from ..formats.graph_writer import content_hash
from ..formats.plan_file import PlanFile
from ..ir.graph import Graph
from ..ir.schedule import Schedule
from ..memory.problem import Problem, prepare
from ..memory.simulate import simulate
from ..memory.verify import verify
from ..passes.settings import Settings
from ..support.errors import InputError, InvalidSchedule, quote
from .result import Plan, Simulations
from .solving import notes_on


def replay_schedule(problem: Problem, schedule: Schedule, solver: str, budget_bytes: int | None) -> Plan:
    before = simulate(problem.whole, problem.whole.baseline)
    plan = Plan(Simulations(before, verify(problem, schedule)), solver, "feasible", budget_bytes)
    return plan if plan.fits else replace(plan, status="not_found")


def replay_file(graph: Graph, file: PlanFile, given: Settings, any_graph: bool = False) -> Plan:
    """Under the plan's own settings, wherever the caller gives none."""
    is_foreign = file.sha256 is not None and file.sha256 != content_hash(graph)
    if is_foreign and not any_graph:
        raise InvalidSchedule(f"{file.source}: this plan was made for another graph than {quote(graph.name)}")
    problem = prepare(graph, _stated_settings(graph, file, given))
    try:
        if file.splits:
            from ..memory.split_problem import with_splits

            problem = with_splits(problem, file.splits)
        plan = replay_schedule(problem, file.schedule, "check", file.budget_bytes)
    except InvalidSchedule as error:
        raise InvalidSchedule(f"{file.source}: invalid plan: {error}") from None
    notes = list(notes_on(problem))
    if is_foreign:
        notes.append("The plan's sha256 is not this graph's: it was made for another graph, or by another tool.")
    for key, claimed in file.claims.items():
        if claimed != (found := getattr(plan, key)):
            notes.append(f'The plan states "{key}": {claimed}, but replaying it gives {found}.')
    return replace(plan, notes=tuple(notes))


def _stated_settings(graph: Graph, file: PlanFile, given: Settings) -> Settings:
    stated = Settings(**file.settings)
    known = {*dimension_names(graph), *graph.dims} if stated.dims else set()
    dims = {name: size for name, size in stated.dims.items() if name in known} | dict(given.dims)
    if stated.device is not None and given.device is None:
        try:
            parse_device(stated.device)
        except InputError:
            # Another tool's name for a device changes no size, so it is no reason to refuse the plan.
            stated = replace(stated, device=None)
    return replace(stated, **{**{key: item for key, item in vars(given).items() if item}, "dims": dims})
