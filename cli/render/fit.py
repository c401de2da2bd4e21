"""The report of `fit`."""

from __future__ import annotations

from collections.abc import Iterator

from recompute_planner import Fit
from recompute_planner.text import format_bytes, format_change, split_sentences

from ..output import print_json
from . import wording
from .console import make_console, plain, print_notes, print_sentences, shortened, table, title

_DEAR = 0.5  # well above what checkpointing every layer usually adds


def present(found: Fit, as_json: bool) -> None:
    if as_json:
        print_json(found.to_json())
        wording.warn((*found.notes, *([] if found.plan else _limit(found))))
        return
    console, plan = make_console(), found.plan
    either = plan or found.beyond
    assert either is not None
    others = "".join(f", {name}={size}" for name, size in either.dims.items() if name != found.over)
    goal = f"budget {format_bytes(found.budget_bytes)}{others}. Figures are modelled."
    console.print(title(either.name, goal))
    rows = table("", f"Largest {shortened(found.over, 20)}", "Peak", "Added time", right=(1, 2, 3))
    if found.peak_without_plan_bytes is None:
        rows.add_row("Without a plan", "none")
    else:
        rows.add_row("Without a plan", f"{found.largest_without_plan:,}", format_bytes(found.peak_without_plan_bytes))
    label = "With a plan" if found.max_slowdown is None else f"At most {100 * found.max_slowdown:g}% slower"
    cells = ["none"]
    if plan:
        cells = [
            f"{found.largest:,}",
            format_bytes(plan.peak_bytes),
            format_change(plan.baseline.time_us, plan.time_us),
        ]
    rows.add_row(plain(label), *cells, style="bold")
    console.print(rows)
    print_sentences(console, _verdicts(found))
    print_notes(console, found.notes)


def _verdicts(found: Fit) -> Iterator[tuple[str, str]]:
    if (plan := found.plan) and found.largest > found.largest_without_plan:
        gain = f"{found.largest / found.largest_without_plan:.3g} times as large" if found.largest_without_plan else ""
        needed = f"Without one, {found.over}={found.largest} needs {format_bytes(plan.baseline.peak_bytes)}."
        yield (f"A plan makes it {gain}. {needed}" if gain else f"Only a plan makes it fit. {needed}"), "green"
    yield from ((sentence, "") for sentence in (split_sentences(plan) if plan else ()))
    yield from ((sentence, "" if plan else "red") for sentence in _limit(found))
    if plan and found.max_slowdown is None and plan.added_time > _DEAR:
        yield "The last sizes cost the most. Try --max-slowdown 30%.", "yellow"


def _limit(found: Fit) -> Iterator[str]:
    """Why the next size does not fit. Where the model itself cannot take it, a note says so."""
    if (beyond := found.beyond) is None:
        return
    size, budget = f"{found.over}={beyond.dims[found.over]}", format_bytes(found.budget_bytes)
    if found.is_proved:
        floor = format_bytes(beyond.lower_bound_bytes or 0)
        sentence = f"No plan fits {size}: it needs {'more' if floor == budget else f'at least {floor}'}."
    else:
        peak = format_bytes(beyond.peak_bytes)
        within = "" if found.max_slowdown is None else " within that time"
        sentence = f"At {size}, the lowest peak found{within} is {'just over the budget' if peak == budget else peak}."
    yield sentence if found.plan else f"{sentence} `recompute explain --budget min` shows what holds it."
