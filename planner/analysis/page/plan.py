"""The page of a graph's plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...pipeline.result import Plan
from ...pipeline.solving import STOPPED_EARLY
from ...solvers.task import Control
from ...support.documents import Document
from ...support.names import counted
from ...support.units import bytes_apart, format_change
from ..choices import choices
from ..curves import curve_of, packed
from ..explain import explain_peak
from ..frontier import Frontier, trace_frontier
from ..timeline import Timeline
from ..wording import figure_rows, goal_text, spelled_peaks, verdicts
from .document import document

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
    curves = curve_of("Baseline", Timeline(plan.simulations.before)), curve_of("Plan", Timeline(plan.simulations.after))
    data = {
        **explain_peak(plan),
        **packed(curves),
        "peaks": [spelled_peaks(plan)[size] for size in (plan.baseline.peak_bytes, plan.peak_bytes)],
        "axis": "time" if plan.baseline.time_us else "steps",
        "about": list((dict(_facts(plan, asked)) | dict(about)).items()),
        "fits": plan.fits,
        "headline": None if plan.fits else _headline(plan),
        "figures": _figures(plan),
        "verdicts": list(verdicts(plan, has_budget=not asked)),
        "notes": list(dict.fromkeys([*plan.notes, *notes, *_frontier_notes(plan, frontier), *_warnings(plan)])),
        "budget_bytes": None if asked else plan.budget_bytes,
        "modules": modules,
        "choices": choices(plan),
        "frontier": _frontier(plan, frontier),
    }
    return document("plan", plan.name, data)


def _headline(plan: Plan) -> tuple[str, str]:
    spelled = spelled_peaks(plan)
    peak, budget = spelled[plan.peak_bytes], spelled[plan.budget_bytes or 0]
    return f"{_peak_label(plan)}: {peak}. That is over the budget of {budget}.", "red"


def _figures(plan: Plan) -> list[tuple[str, str, str]]:
    return [
        (label if number else _peak_label(plan), now, f"{change} from {was}")
        for number, (label, was, now, change) in enumerate(figure_rows(plan))
    ]


def _frontier(plan: Plan, frontier: Frontier) -> Document:
    """With each peak as text."""
    found = {**frontier.to_json(), "points": _points(plan, frontier)}
    marks = list(filter(None, (*found["points"], found["every_layer"])))
    texts = bytes_apart(*(mark["peak_bytes"] for mark in marks), *spelled_peaks(plan))
    for mark, text in zip(marks, texts, strict=False):
        mark["peak"] = text
    return found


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
        peak, _ = bytes_apart(lowest.peak_bytes, plan.peak_bytes)
        yield f"Another plan on the frontier goes lower: {peak} at {added}."


def _warnings(plan: Plan) -> list[str]:
    """What the graph's importer had to assume."""
    warnings = plan.simulations.problem.original.meta.get("warnings")
    return list(map(str, warnings)) if isinstance(warnings, list) else []
