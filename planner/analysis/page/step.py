"""The page of a PyTorch step: of an estimate, or of the report of a real run. It works out no figure of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...support.documents import Document
from ...support.units import bytes_apart
from ..curves import Curve, packed
from ..estimate import Estimate
from ..estimate_text import EstimateText, Row, Table
from .document import document

_HOLDERS_SHOWN = 14
_IN_UPDATE = "The peak is in the optimizer's update, which no recomputation can lower."


def estimate_page(found: Estimate, curves: Sequence[Curve]) -> str:
    """`curves` has one for each column."""
    text, eager, plan = EstimateText(found), found.eager, found.plan
    peaks = [text.size[run.allocated_bytes] for run in found.runs.values()]
    peak_change = f"{plan.allocated_bytes / (eager.allocated_bytes or 1) - 1:+.1%}"
    time_change = f"{text.added_time('plan'):+.1%}"
    data = {
        **found.to_json(),
        "peak_bytes": plan.allocated_bytes,
        "time_us": plan.time_us,
        "baseline": {"peak_bytes": eager.allocated_bytes, "time_us": eager.time_us},
        "about": [fact for fact in (*text.facts.items(), ("Figures", "modelled, with no GPU")) if fact[1]],
        "headline": text.verdict,
        "figures": [
            ("Peak memory" if found.fits else "Lowest peak found", peaks[-1], f"{peak_change} from eager's {peaks[0]}"),
            ("Step time", text.time["plan"], f"{time_change} from eager's {text.time['eager']}"),
        ],
        "verdicts": list(text.findings),
        "axis": "time",
        "axis_note": "Each chart shows what one column of the table allocates during a step. Mind their scales.",
    }
    tables = {"changes": text.changes, "comparison": text.comparison, "choices": text.choices}
    return step_page(found.name, data, curves, peaks, tables)


def step_page(
    name: str, data: Document, curves: Sequence[Curve], peaks: Sequence[str], tables: Mapping[str, Table]
) -> str:
    """The last curve is the plan's, and `peaks` has each curve's peak as the rest of the page spells it."""
    tables = {**tables, "modules": Table(("Held by", *(each.title for each in curves)), list(_at_peaks(curves, peaks)))}
    drawn = {
        **packed(curves),
        "peaks": peaks,
        "notes": [_IN_UPDATE] * curves[-1].peaks_in_update,
        "tables": {
            key: {"header": table.header, "rows": [row._asdict() for row in table.rows]}
            for key, table in tables.items()
        },
    }
    return document("step", name, {"code": [], **data, **drawn})


def _at_peaks(curves: Sequence[Curve], peaks: Sequence[str]) -> Iterator[Row]:
    columns = [curve.at_peak() for curve in curves]
    holders = dict.fromkeys(holder for column in columns for holder in column)
    ranked = sorted(holders, key=lambda holder: -max(column[holder] / (column.total() or 1) for column in columns))
    groups = {holder: [holder] for holder in ranked[:_HOLDERS_SHOWN]}
    if rest := ranked[_HOLDERS_SHOWN:]:
        groups[rest[0] if len(rest) == 1 else f"{len(rest)} others"] = rest
    for label, group in groups.items():
        sizes = [sum(column[holder] for holder in group) for column in columns]
        yield Row((label, *(text if size else "-" for size, text in zip(sizes, bytes_apart(*sizes), strict=True))))
    yield Row(("In all", *peaks), "own")
