"""The reports of `explain`."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from recompute_planner import Plan, inspect
from recompute_planner.text import (
    format_bytes,
    format_change,
    format_time,
    goal_text,
    listed,
    miss_text,
    split_sentences,
)

from ..output import print_json
from .console import made_by, make_console, plain, print_notes, shortened, table, tail, title, type_of
from .plan import warn

Document = dict[str, Any]

_ROWS_SHOWN = 9
_PARTS_SHOWN = _LINES_SHOWN = 5
_VALUES_TOLD = 3
_SMALL = 0.002  # a row below this share of both the peak and the time joins "the rest"
_COLUMNS = ("baseline_bytes", "bytes", "added_us")
_FIGURES_WIDTH = 42


def present(plan: Plan, found: Document, as_json: bool, asked: str | None) -> None:
    if as_json:
        print_json(found)
        warn(plan)
        return
    console, before = make_console(), plan.baseline
    peaks = f"peak {format_bytes(before.peak_bytes)} to {format_bytes(plan.peak_bytes)}"
    how = "the given plan" if plan.solver == "check" else asked or goal_text(plan)
    console.print(title(found["name"], f"{how}, {peaks}, time {format_change(before.time_us, plan.time_us)}"))
    if not plan.fits:
        console.print(plain(miss_text(plan), "red"))
    for sentence in split_sentences(plan):
        console.print(plain(sentence))
    console.print()
    (_draw_name if "subject" in found else _draw_peak)(console, plan, found)
    print_notes(console, plan.notes)


def _indented(console: Console, text: str) -> None:
    console.print(Padding(plain(text), (0, 0, 0, 2), expand=False))


def _draw_peak(console: Console, plan: Plan, found: Document) -> None:
    console.print(_live(plan, found["live"], console.width))
    where = [_step(found[f"{whose}peak_op"], found[f"{whose}peak_source"]) for whose in ("baseline_", "")]
    console.print(
        plain(f"The baseline peaks {where[0]}, the plan {'there too' if where[0] == where[1] else where[1]}.", "dim")
    )
    if found["lines"]:
        console.print(plain(""), _lines(plan, found["lines"], console.width), sep="\n")
    if found["obstacles"]:
        console.print(plain(""), plain("Recomputation cannot help with:", "bold"), sep="\n")
        rows = table("", "", right=(0,))
        for obstacle in found["obstacles"]:
            rows.add_row(
                format_bytes(obstacle["bytes"]),
                plain(obstacle["what"], "bold") + plain(f". {obstacle['remedy']}", "not bold"),
            )
        console.print(rows)


def _step(op: str | None, source: str | None) -> str:
    return f"at {shortened(op, 40)}{f' ({shortened(source, 40)})' if source else ''}" if op else "at the end"


def _lines(plan: Plan, lines: list[Document], width: int) -> Table:
    rows = table("Activations, by line of code", "Largest", "Baseline", "Plan", "Share", right=(2, 3, 4))
    for line in lines[:_LINES_SHOWN]:
        largest = plain(shortened(line["largest"], 16), "dim")
        rows.add_row(plain(shortened(line["source"], max(20, width - 50))), largest, *_sizes(plan, line))
    return rows


def _sizes(plan: Plan, row: Document) -> list[str]:
    sizes = [format_bytes(row[key]) if row[key] else "-" for key in ("baseline_bytes", "bytes")]
    return [*sizes, f"{row['bytes'] / plan.peak_bytes:.0%}" if row["bytes"] else "-"]


def _live(plan: Plan, live: list[Document], width: int) -> Table:
    rows = table("Live at the peak (modelled)", "Baseline", "Plan", "Share", "Adds", right=(1, 2, 3, 4))

    def add(label: str, row: Document, style: str = "") -> None:
        added = f"{row['added_us'] / plan.baseline.time_us:+.2%}" if row["added_us"] else "-"
        rows.add_row(plain(label), *_sizes(plan, row), added, style=style)

    room = max(20, width - _FIGURES_WIDTH)
    for row in _trimmed(plan, live, _ROWS_SHOWN):
        layers = f" ({row['layers']:,})" if row.get("layers") else ""
        name = f"{row['name']} ops" if row.get("kind") == "op type" else row["name"]
        if name.startswith("(") and row.get("source"):  # ops outside every module have no better name
            name = shortened(f"{name} {row['source']}", room)
        add(tail(name, room - len(layers)) + layers, row)
        for part in _trimmed(plan, row.get("parts", []), _PARTS_SHOWN):
            add("  " + shortened(part["name"], room - 2), part, "dim")
    add("Total", _summed("", live), "bold")
    return rows


def _trimmed(plan: Plan, rows: list[Document], most: int) -> list[Document]:
    wholes = dict(zip(_COLUMNS, (plan.baseline.peak_bytes, plan.peak_bytes, plan.baseline.time_us), strict=True))
    shown = [row for row in rows if any(row[key] > _SMALL * whole for key, whole in wholes.items())][:most]
    names = {id(row) for row in shown}
    rest = [row for row in rows if id(row) not in names]
    return shown + (rest if len(rest) < 2 else [_summed(f"{len(rest):,} more", rest)])


def _summed(name: str, rows: list[Document]) -> Document:
    return {"name": name, **{key: sum(row[key] for row in rows) for key in _COLUMNS}}


def _draw_name(console: Console, plan: Plan, found: Document) -> None:
    values = found["values"]
    if len(values) > _VALUES_TOLD:
        console.print(_summary(found["subject"], values), _groups(plan, values, console.width), "", sep="\n")
    for value in values if len(values) <= _VALUES_TOLD else ():
        _draw_value(console, value)
    for alternative in found["alternatives"]:
        console.print(
            plain(f"With {alternative['option']} {shlex.quote(alternative['pattern'])}, planned again:", "bold")
        )
        _indented(console, " ".join(_consequences(plan, alternative)))
        for key, label in (("now_recomputed", "Now recomputed"), ("no_longer_recomputed", "No longer recomputed")):
            if alternative.get(key):
                _indented(console, f"{label}: {listed(alternative[key])}.")
    if not found["alternatives"]:
        console.print("The planner has no other choice here.")


def _draw_value(console: Console, value: Document) -> None:
    fate = value["fate"] if value["fate"] in ("saved", "recomputed", "unused") else "neither saved nor recomputed"
    at_peak = ", and is live at the peak" if value["live_at_peak"] else ""
    console.print(plain(f"{value['name']} is {fate}{at_peak}.", "bold"))
    facts = [format_bytes(value["bytes"]), type_of(value["dtype"], value["shape"])]
    if value["op"]:
        places = (f" {word} {value[key]}" for word, key in (("in", "scope"), ("at", "source")) if value[key])
        facts.append(f"made by {value['op_type']}{''.join(places)}")
    for line in (", ".join(filter(None, facts)), *value["why"]):
        _indented(console, line)
    console.print()


def _summary(subject: str, values: list[Document]) -> Any:
    sizes: Counter[str] = Counter()
    for value in values:
        sizes[value["fate"]] += value["bytes"]
    fates = ", ".join(f"{format_bytes(size)} {fate}" for fate, size in sizes.most_common())
    return title(subject, f"{len(values):,} values; {fates}")


def _groups(plan: Plan, values: list[Document], width: int) -> Table:
    timeline, sources = inspect(plan), {value["name"]: value["source"] for value in values}
    groups = [
        (group, fate)
        for fate in dict.fromkeys(value["fate"] for value in values)
        for group in timeline.groups(value["name"] for value in values if value["fate"] == fate)
    ]
    rows = table("Largest", "Made by", "Size", "Fate", right=(2,))
    for group, fate in sorted(groups, key=lambda entry: -entry[0].total_bytes)[:_ROWS_SHOWN]:
        size = (f"{group.count:,} x " if group.count > 1 else "") + format_bytes(group.bytes)
        maker = made_by(group.module, group.op_type, width - 53)
        if source := sources[group.name]:
            maker += Text("\n") + plain(shortened(source, max(20, width - 53)), "dim")
        rows.add_row(plain(shortened(group.name, 20)), maker, size, fate)
    return rows


def _consequences(plan: Plan, alternative: Document) -> Iterator[str]:
    if "error" in alternative:
        yield f"That cannot be done: {alternative['error']}"
        return
    changes = alternative["change"]
    for key, label, spell in (("peak_bytes", "Peak", format_bytes), ("time_us", "Time", format_time)):
        is_same = format_change(alternative[key] - changes[key], alternative[key]) == "0%"
        moved = "the same" if is_same else f"{'+' if changes[key] > 0 else '-'}{spell(abs(changes[key]))}"
        share = f", {changes[key] / plan.baseline.time_us:+.2%}" if key == "time_us" and not is_same else ""
        yield f"{label} {spell(alternative[key])} ({moved}{share})."
    if not alternative["fits"]:
        yield "That is over the budget."
