"""The report of `plan --modules` and `plan --checkpoint`."""

from __future__ import annotations

from rich.table import Table

from recompute_planner import ModulePlan
from recompute_planner.text import (
    bytes_apart,
    counted,
    format_bytes,
    format_change,
    format_time,
    goal_text,
    miss_text,
    times_apart,
)

from .console import make_console, plain, print_notes, table, title


def present(found: ModulePlan, asked: str | None) -> None:
    console, plan = make_console(), found.plan
    goal = "" if plan.budget_bytes is None else f", {asked or goal_text(plan)}"
    console.print(title(plan.name, f"whole-module checkpoints{goal}. Figures are modelled."))
    console.print(_figures(found))
    if not plan.fits:
        console.print(plain(miss_text(plan), "red"))
    console.print(loss(found), "", sep="\n")
    if found.modules:
        how = "in torch.utils.checkpoint(..., use_reentrant=False)"
        console.print(plain(f"Wrap {counted(len(found.modules), 'module')} {how}:", "bold"))
        for pattern in found.patterns:
            console.print(plain(f"  {pattern}"), soft_wrap=True)
    else:
        console.print("No checkpoint is needed." if plan.fits and not asked else "No checkpoint helps.")
    print_notes(console, plan.notes)


def _figures(found: ModulePlan) -> Table:
    figures, before = table("", "Peak", "Time", "Added time", right=(1, 2, 3)), found.plan.baseline
    named = (
        ("No checkpoints", before),
        ("Every layer", found.every_layer),
        ("These modules", found.plan),
        ("Full plan", found.full),
        ("Full plan, lowest", found.lowest),
    )
    rows = {label: row for label, row in named if row is not None}
    peaks = bytes_apart(*(row.peak_bytes for row in rows.values()))
    times = times_apart(*(row.time_us for row in rows.values()))
    for (label, row), peak, time in zip(rows.items(), peaks, times, strict=True):
        added, style = format_change(before.time_us, row.time_us), "bold" if label == "These modules" else ""
        figures.add_row(label, peak, time, added, style=style)
    return figures


def loss(found: ModulePlan) -> str:
    plan, full = found.plan, found.full
    share = format_change(full.time_us, plan.time_us)
    lost = "no time" if share == "0%" else f"{format_time(plan.time_us - full.time_us)} a step ({share})"
    lower = (
        f" A full plan also goes {format_bytes(plan.peak_bytes - found.lowest.peak_bytes)} lower."
        if found.lowest
        else ""
    )
    return f"Against the full plan, whole modules lose {lost}.{lower}"
