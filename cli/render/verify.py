"""The report of `verify`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from recompute_planner.text import bytes_apart, format_bytes, format_time

from .console import plain, print_notes, table

Report = dict[str, Any]


def draw(console: Console, report: Report) -> None:
    title = plain(report["source"], "bold")
    title.append(plain(f": one training step on {report['device']}", "not bold"))
    figures = table("", "Measured peak", "Modelled peak", "Step time", right=(1, 2, 3))
    for label, run in (("Eager", report["eager"]), ("Planned", report["planned"])):
        if run is not None:
            modelled = format_bytes(run["modelled_peak_bytes"]) if run.get("modelled_peak_bytes") else "-"
            figures.add_row(label, format_bytes(run["peak_bytes"]), modelled, format_time(run["time_us"]))
    console.print(title, figures, "", sep="\n")
    for sentence, style in (*_memory(report), *_results(report)):
        console.print(plain(sentence, style))
    print_notes(console, report["notes"])


def _memory(report: Report) -> Iterator[tuple[str, str]]:
    eager, planned = report["eager"], report["planned"]
    if eager is not None:
        memory, time = (planned[key] / max(1, eager[key]) - 1 for key in ("peak_bytes", "time_us"))
        yield f"Against eager: {memory:+.1%} peak memory, {time:+.1%} step time.", "bold"
    if modelled := planned["modelled_peak_bytes"]:
        yield f"The measured peak is {planned['peak_bytes'] / modelled - 1:+.2%} from the modelled one.", ""
    if first := planned.get("first_peak_bytes"):
        yield f"The first step, before there was a plan, took {format_bytes(first)}.", ""
    for module, count in report.get("split", {}).items():
        yield f"{module} runs in {count} chunks.", ""
    if report["budget_bytes"] is not None:
        place, style = ("within", "green") if report["fits"] else ("over", "red")
        peak, budget = bytes_apart(planned["peak_bytes"], report["budget_bytes"])
        is_close = peak != format_bytes(planned["peak_bytes"])
        yield f"{f'At {peak}, it' if is_close else 'It'} is {place} the budget of {budget}.", style


def _results(report: Report) -> Iterator[tuple[str, str]]:
    if report["difference"] is None:
        return
    if report["identical_to"] == "eager":
        yield "Gradient difference: 0. Loss, gradients and buffers equal eager's bit for bit.", "green"
        return
    parts = ", ".join(f"{part} {share:.1e}" for part, share in report["difference"].items())
    yield f"Difference from eager, as a share of the largest element: {parts}.", ""
    if report["identical_to"] == "unplanned":
        yield "It comes from compiling: the plan equals the unplanned graph bit for bit.", "green"
    elif report.get("runtime") == "eager":
        verdicts = (
            "That is more than rounding. Do not train with this plan.",
            "That is rounding: sums run in another order.",
        )
        yield verdicts[report["agrees"]], "green" if report["agrees"] else "red"
    elif report["agrees"]:
        yield "The plan equals the unplanned graph up to rounding, which fused and GPU kernels vary.", "green"
    else:
        yield "The results differ from the unplanned graph's too. Do not train with this plan.", "red"
