"""The report of `plan` and `check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recompute_planner import Plan, Timeline, inspect
from recompute_planner.text import (
    counted,
    figure_rows,
    format_bytes,
    goal_text,
    miss_text,
    verdicts,
)

from ..output import print_json
from . import wording

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_LARGEST_SHOWN = 3
_NAME_WIDTH = 24
_FIGURES_WIDTH = 31


def present(plan: Plan, as_json: bool, asked: str | None = None, **extra_keys: Any) -> None:
    if as_json:
        print_json({**extra_keys, **plan.to_json()})
        warn(plan)
        return
    from .console import make_console

    draw(make_console(), plan, asked)


def warn(plan: Plan) -> None:
    """What the report would have said, for when standard output carries a file."""
    wording.warn((*plan.notes, *([] if plan.fits else [miss_text(plan)])))


def draw(console: Console, plan: Plan, asked: str | None = None) -> None:
    from .console import print_notes, print_sentences, title
    from .timeline import timeline_chart

    timeline = inspect(plan)
    ops = counted(len(timeline.baseline.graph.ops), "op")
    about = f"{ops}, {asked or goal_text(plan)}. Figures are modelled."
    console.print(title(plan.name, about), _figures(plan), sep="\n")
    print_sentences(console, verdicts(plan, has_budget=not asked))
    console.print()
    console.print(timeline_chart(console, [("Baseline", timeline.baseline, "yellow"), ("Plan", timeline, "green")]))
    if not plan.notes:  # else they need the line, to stay on one screen
        console.print()
    console.print(_largest(plan, timeline, console.width))
    print_notes(console, plan.notes)


def _figures(plan: Plan) -> Table:
    from .console import table

    figures = table("", "Baseline", "Plan", "Change", right=(1, 2, 3))
    for number, cells in enumerate(figure_rows(plan)):
        figures.add_row(*cells, style="" if number else "bold")
    return figures


def _largest(plan: Plan, timeline: Timeline, width: int) -> Table:
    from .console import made_by, plain, shortened, table

    ops = {op.name: op for op in timeline.graph.ops}
    remade = [name for op in plan.recomputed for name in ops[op].outputs if timeline.storage_of[name] == name]
    lists = {"saved": plan.saved, "recomputed": remade}
    shown = {adjective: _worth_showing(timeline.groups(names)) for adjective, names in lists.items()}
    headings = {adjective: f"Largest {adjective}" for adjective, names in lists.items()}
    labels = [*headings.values(), *(group.name for groups in shown.values() for group in groups)]
    room = width - min(_NAME_WIDTH, max(map(len, labels))) - _FIGURES_WIDTH
    rows = table("", "", "", "", right=(2, 3))
    for adjective, groups in shown.items():
        if not groups:
            rows.add_row(plain(f"Nothing is {adjective}.", "dim"))
            continue
        rows.add_row(headings[adjective], "Made by", "Each", "Together", style="bold")
        for group in groups:
            each = f"{group.count:,} x {format_bytes(group.bytes)}" if group.count > 1 else ""
            name = plain(shortened(group.name, _NAME_WIDTH))
            rows.add_row(name, made_by(group.module, group.op_type, room), each, format_bytes(group.total_bytes))
    return rows


def _worth_showing(groups: list[Any]) -> list[Any]:
    """Those that hold the most together, and always the largest single value."""
    shown = groups[:_LARGEST_SHOWN]
    largest = max(groups, key=lambda group: group.bytes, default=None)
    return shown if largest is None or largest in shown else [*shown[:-1], largest]
