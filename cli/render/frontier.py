"""The report of `frontier`: a chart of peak against added time, and its points."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from recompute_planner import Frontier
from recompute_planner.text import bytes_apart, format_bytes, format_change, split_sentences

from ..output import print_json
from . import wording
from .console import make_console, print_notes, print_sentences, table, title
from .scale import slowest_charted

_ROWS = 12
_LABEL_WIDTH = 8
_TABLE_WIDTH = 37
_NARROWEST_PLOT = 24
# Each kind of point: its mark, its mark in ASCII, and its colour. Later ones are drawn over earlier ones.
_MARKS = {
    "bound": ("·", ".", "cyan"),
    "plan": ("●", "o", "green"),
    "off the chart": ("▲", "^", "green"),
    "every layer": ("L", "L", "bold yellow"),
}
_KEYED = ("plan", "bound", "every layer")  # an arrow at the top explains itself


def present(frontier: Frontier, as_json: bool) -> None:
    if as_json:
        print_json(frontier.to_json())
        wording.warn(frontier.notes)
        return
    console = make_console()
    console.print(title(frontier.points[0].name, "added time against peak. Figures are modelled."))
    console.print()
    plot_width = console.width - _LABEL_WIDTH - _TABLE_WIDTH - 3
    if len(frontier.points) == 1 and not frontier.every_layer:
        console.print(_points(frontier))
    elif plot_width >= _NARROWEST_PLOT:
        grid = Table.grid(padding=(0, 3))
        grid.add_row(_chart(console, frontier, plot_width), _points(frontier))
        console.print(grid)
    else:
        console.print(_chart(console, frontier, max(_NARROWEST_PLOT, console.width - _LABEL_WIDTH)), _points(frontier))
    console.print()
    print_sentences(console, _verdicts(frontier))
    print_notes(console, frontier.notes)


def _points(frontier: Frontier) -> Table:
    rows, before = table("Peak", "", "Added", "At least", right=range(4)), frontier.points[0].baseline
    peaks = bytes_apart(*(point.peak_bytes for point in frontier.points))
    for point, peak in zip(frontier.points, peaks, strict=True):
        share = f"{point.peak_bytes / before.peak_bytes:.0%}" if before.peak_bytes else ""
        times = (format_change(before.time_us, time_us or 0) for time_us in (point.time_us, point.lower_bound_us))
        rows.add_row(peak, Text(share, "dim"), *times)
    return rows


def _chart(console: Console, frontier: Frontier, width: int) -> Text:
    before, layered, is_ascii = frontier.points[0].baseline, frontier.every_layer, console.options.ascii_only
    series = {
        "bound": [(point.peak_bytes, point.lower_bound_us or 0.0) for point in frontier.points],
        "plan": [(point.peak_bytes, point.time_us) for point in frontier.points],
        **({"every layer": [(layered.peak_bytes, layered.time_us)]} if layered else {}),
    }
    peaks = [peak for points in series.values() for peak, _ in points]
    low, high, slowest = min(peaks), max(before.peak_bytes, *peaks), slowest_charted(frontier)
    series["off the chart"] = [(peak, slowest) for peak, time_us in series["plan"] if time_us > slowest]
    cells = [[Text(" ")] * width for _ in range(_ROWS)]
    for kind, points in series.items():
        for peak, time_us in points:
            row = _scaled(time_us, before.time_us, slowest, _ROWS)
            cells[row][_scaled(peak, low, high, width)] = Text(_MARKS[kind][is_ascii], _MARKS[kind][2])
    side, corner, rule = "|+-" if is_ascii else "│└─"
    labels = ["0%", *[""] * (_ROWS - 2), format_change(before.time_us, slowest) if slowest > before.time_us else ""]
    lines = [
        Text.assemble((f"{label:>{_LABEL_WIDTH - 1}}{side}", "dim"), *row)
        for label, row in zip(labels, cells, strict=True)
    ]
    indent, left, right = " " * (_LABEL_WIDTH - 1), format_bytes(low), format_bytes(high)
    axis = [
        Text(indent + corner + rule * width, "dim"),
        Text(f"{indent} {left}{right.rjust(width - len(left))}", "dim"),
    ]
    keys = (Text.assemble((_MARKS[kind][is_ascii], _MARKS[kind][2]), f" {kind}") for kind in _KEYED if kind in series)
    legend = Text(indent + " ") + Text("  ").join(keys)
    return Text("\n", no_wrap=True, overflow="crop").join([*reversed(lines), *axis, legend])


def _scaled(amount: float, low: float, high: float, cells: int) -> int:
    return round(min(1, max(0, amount - low) / (high - low)) * (cells - 1)) if high > low else 0


def _verdicts(frontier: Frontier) -> Iterator[tuple[str, str]]:
    lowest, layered, floor = frontier.points[-1], frontier.every_layer, frontier.lower_bound_bytes
    if layered:
        ours, base_us = frontier.quickest_within(layered.peak_bytes), lowest.baseline.time_us
        theirs = f"{format_bytes(layered.peak_bytes)} at {format_change(base_us, layered.time_us)}"
        rival = f"; a plan does it at {format_change(base_us, ours.time_us)}" if ours else ""
        yield f"Checkpointing every layer gives {theirs}{rival}.", ""
    for _, (point, *_) in groupby((point for point in frontier.points if point.splits), lambda point: point.splits):
        yield f"From {format_bytes(point.peak_bytes)} down. {' '.join(split_sentences(point))}", ""
    if any(point.splits for point in frontier.points):
        yield '"At least" holds among the plans that split as that row\'s does.', "dim"
    peak, least = bytes_apart(lowest.peak_bytes, floor or 0)
    proof = "" if not floor else ", and none is lower" if floor >= lowest.peak_bytes else f"; none is below {least}"
    yield f"The lowest peak found is {peak}{proof}.", ""
