"""One self-contained HTML page. Users' text travels only as JSON, and the script puts it in text nodes."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from string import Template
from typing import Any

from ...pipeline.result import Plan
from ...pipeline.solving import STOPPED_EARLY
from ...solvers.task import Control
from ...support.documents import Document
from ...support.names import counted, printable
from ...support.units import format_bytes, format_change
from ..choices import choices
from ..explain import explain_peak
from ..frontier import Frontier, trace_frontier
from ..timeline import Timeline
from ..wording import goal_text, verdicts

_UNSAFE_IN_A_SCRIPT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})
# The frontier is only the plan's background, so it gets a lighter search.
_FRONTIER_EFFORT = 0.25
_FRONTIER_STOPPED = "The search for the frontier was stopped early, so it may lack better plans."


def page_text(
    plan: Plan,
    *,
    asked: str | None = None,
    modules: Sequence[str] | None = None,
    control: Control | None = None,
    about: Iterable[tuple[str, str]] = (),
    notes: Iterable[str] = (),
) -> str:
    """The page for a plan, with a frontier that is traced here under `control`.

    `asked` is the goal where that was no budget, and `modules` are those to checkpoint if the plan is such a list.
    `about` adds to the header's labelled facts, or replaces those of the same label.
    """
    control = control or Control()
    lighter = replace(control, effort=control.effort * _FRONTIER_EFFORT)
    may_split = plan.could_split or bool(plan.splits)
    frontier = trace_frontier(plan.simulations.whole, lighter, known=[plan], split=may_split)
    data = {
        **explain_peak(plan),
        **_timelines(plan),
        "about": list((dict(_facts(plan, asked)) | dict(about)).items()),
        "fits": plan.fits,
        "peak_label": _peak_label(plan),
        "verdicts": list(verdicts(plan, has_budget=not asked)),
        "notes": list(dict.fromkeys([*plan.notes, *notes, *_frontier_notes(plan, frontier), *_warnings(plan)])),
        "budget_bytes": None if asked else plan.budget_bytes,
        "modules": modules,
        "choices": choices(plan),
        "frontier": {**frontier.to_json(), "points": _points(plan, frontier)},
    }
    page, style, script = (
        (resources.files(__name__) / f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    return Template(page).substitute(
        title=html.escape(printable(plan.name)),
        style=style,
        data=json.dumps(_visible(data), separators=(",", ":")).translate(_UNSAFE_IN_A_SCRIPT),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _facts(plan: Plan, asked: str | None) -> Iterator[tuple[str, str]]:
    problem = plan.simulations.whole
    yield "Goal", asked or goal_text(plan)
    yield "Device", plan.device
    inputs = (name for name in problem.original.inputs if problem.graph.values[name].shape)
    shapes = [f"{name} {list(problem.sizer.shape(problem.graph.values[name]) or ())}" for name in inputs][:2]
    yield "Sizes", ", ".join([f"{name}={size}" for name, size in plan.dims.items()] or shapes) or "fixed"
    accumulated = ", with accumulated gradients" if problem.settings.accumulate else ""
    yield "Optimizer", f"{problem.settings.optimizer or 'not counted'}{accumulated}"
    yield "Graph", f"{counted(len(problem.ops), 'op')}. Figures are modelled."


def _peak_label(plan: Plan) -> str:
    if plan.solver == "modules":
        return "Peak with whole modules"
    return "Peak memory" if plan.fits or plan.solver == "check" else "Lowest peak found"


def _points(plan: Plan, frontier: Frontier) -> list[Document]:
    """The plan is among them even where another beats it."""
    own = (plan.peak_bytes, plan.time_us)
    others = [point for point in frontier.points if (point.peak_bytes, point.time_us) != own]
    same = next((point for point in frontier.points if (point.peak_bytes, point.time_us) == own), None)
    points = [
        {
            **vars(point.simulations.after.figures),
            # A bound is for the plan's budget, so it holds at its peak only if that fits.
            "lower_bound_us": point.lower_bound_us if point.fits else same and same.lower_bound_us,
            "is_own": point is plan,
            "is_beaten": point is plan and same is None,
            "splits": len(point.splits),
        }
        for point in (*others, plan)
    ]
    return sorted(points, key=lambda point: (-point["peak_bytes"], point["time_us"]))


def _frontier_notes(plan: Plan, frontier: Frontier) -> Iterator[str]:
    for note in frontier.notes:
        yield _FRONTIER_STOPPED if note == STOPPED_EARLY else note
    lowest = frontier.points[-1]
    if not plan.fits and lowest.peak_bytes < plan.peak_bytes:
        added = format_change(plan.baseline.time_us, lowest.time_us)
        yield f"Another plan on the frontier goes lower: {format_bytes(lowest.peak_bytes)} at {added}."


def _warnings(plan: Plan) -> list[str]:
    """What the graph's importer had to assume."""
    warnings = plan.simulations.problem.original.meta.get("warnings")
    return list(map(str, warnings)) if isinstance(warnings, list) else []


def _timelines(plan: Plan) -> Document:
    """A split plan has ops and storages that its baseline has not, so they are numbered over both."""
    storages: dict[str, tuple[int, int, int]] = {}
    ops: dict[str, tuple[int, str, float, int]] = {}
    holders: dict[str, int] = {}
    runs = []
    for timeline in (Timeline(plan.simulations.before), Timeline(plan.simulations.after)):
        steps, lifetimes = timeline.schedule.steps, [life for life in timeline.lifetimes if timeline.sizes[life[0]]]
        for name in (name for name in steps if name not in ops):
            ops[name] = (len(ops), timeline.scope(name), timeline.times_us[name], timeline.workspace_bytes[name])
        for name in (name for name, _, _ in lifetimes if name not in storages):
            holder = holders.setdefault(timeline.holder(name), len(holders))
            storages[name] = (len(storages), timeline.sizes[name], holder)
        runs.append(
            {
                "steps": [ops[name][0] for name in steps],
                "turn": len(timeline.schedule.forward),
                "live": timeline.live_bytes,
                "copies": [(storages[name][0], first, last) for name, first, last in lifetimes],
            }
        )
    return {
        "storages": [(name, *entry[1:]) for name, entry in storages.items()],
        "holders": list(holders),
        "ops": [(name, *entry[1:]) for name, entry in ops.items()],
        "runs": runs,
    }


def _visible(item: Any) -> Any:
    """With control and direction characters spelled out in every string."""
    if isinstance(item, str):
        return printable(item)
    if isinstance(item, dict):
        return {key: _visible(child) for key, child in item.items()}
    return [_visible(child) for child in item] if isinstance(item, list | tuple) else item
