"""Sizes, cards, sentences and files as the command reads and writes them.

docs/python.md lists the names that users need. The rest are for `cli/`, and stay if a release has documented them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Unpack

from .analysis.estimate_text import EstimateText
from .analysis.wording import figure_rows, goal_text, miss_text, split_sentences, verdicts
from .cost.devices import DEVICES, parse_device
from .cost.optimizers import OPTIMIZERS, optimizer_named
from .formats.output import check_writable, write_text
from .importing.samples import sample_path, sample_paths
from .ir.optypes import base_name
from .sources.outputs import check_not_input
from .support.names import counted, listed, printable
from .support.units import (
    bytes_apart,
    format_bytes,
    format_change,
    format_time,
    means_device,
    means_lowest,
    parse_share,
    parse_size,
    times_apart,
)

if TYPE_CHECKING:
    from .ir.graph import Graph
    from .pipeline.request import Options
    from .pipeline.result import Plan

__all__ = [
    "DEVICES",
    "OPTIMIZERS",
    "EstimateText",
    "base_name",
    "bytes_apart",
    "check_not_input",
    "check_writable",
    "counted",
    "figure_rows",
    "format_bytes",
    "format_change",
    "format_time",
    "goal_text",
    "graph_text",
    "listed",
    "means_device",
    "means_lowest",
    "miss_text",
    "optimizer_named",
    "page_text",
    "parse_device",
    "parse_share",
    "parse_size",
    "printable",
    "sample_path",
    "sample_paths",
    "schema_text",
    "split_sentences",
    "times_apart",
    "verdicts",
    "write_text",
]


def graph_text(graph: Graph) -> str:
    """The graph's file."""
    from .formats import graph_writer

    return graph_writer.graph_text(graph)


def page_text(
    plan: Plan,
    *,
    asked: str | None = None,
    modules: Sequence[str] | None = None,
    about: Iterable[tuple[str, str]] = (),
    notes: Iterable[str] = (),
    **options: Unpack[Options],
) -> str:
    """The HTML page of `recompute plan --html`. `effort` and `time_limit` are for the frontier that it traces."""
    from .analysis.page import plan as page
    from .pipeline.request import make_request

    control = make_request(**options).control
    return page.page_text(plan, asked=asked, modules=modules, control=control, about=about, notes=notes)


def schema_text(kind: str) -> str:
    """The JSON Schema of the "graph" file or the "plan" file."""
    from pathlib import Path

    return Path(__file__).with_name("formats").joinpath(f"{kind}.schema.json").read_text(encoding="utf-8")
