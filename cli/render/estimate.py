"""The report of `estimate`."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table

from recompute_planner import Estimate
from recompute_planner.text import EstimateText

from ..output import print_json
from .console import make_console, plain, print_sentences, table, title

_STYLES = {"fits": "bold", "part": "dim"}
_COLOURS = {"yes": "green", "no": "red"}


def present(found: Estimate, as_json: bool) -> None:
    if as_json:
        print_json(found.to_json())
        return
    console, text = make_console(), EstimateText(found)
    facts = text.facts
    console.print(title(found.name, ", ".join(filter(None, (facts["Card"], facts["Sizes"])))))
    console.print(plain(f"{facts['Model']}. Optimizer: {facts['Optimizer']}."))
    console.print(plain(f"Tensors may hold {facts['Budget']}. Figures are modelled."))
    console.print()
    console.print(_comparison(text))
    console.print()
    console.print(plain("Assumed", "bold"))
    assumed = table("", "")
    for assumption in found.assumptions:
        assumed.add_row("-", plain(assumption))
    console.print(assumed)
    console.print()
    print_sentences(console, [text.verdict, *text.findings])
    (_print_code if found.fits else _print_changes)(console, text)


def _comparison(text: EstimateText) -> Table:
    header, rows = text.comparison
    figures = table(*header, right=range(1, len(header)))
    for (label, *cells), style in rows:
        coloured = (plain(cell, _COLOURS.get(cell, "")) for cell in cells)
        figures.add_row("  " * (style == "part") + label, *coloured, style=_STYLES.get(style))
    return figures


def _print_code(console: Console, text: EstimateText) -> None:
    console.print(plain(text.code_heading))
    for line in text.found.code:
        console.print(plain(line, "bold"), soft_wrap=True)


def _print_changes(console: Console, text: EstimateText) -> None:
    header, rows = text.changes
    changes = table(*header, right=(2,))
    for row in rows:
        changes.add_row(*map(plain, row.cells))
    if rows:
        console.print()
        console.print(changes)
