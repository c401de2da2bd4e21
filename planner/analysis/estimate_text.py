"""An estimate in words and figures. The terminal and the page both print these, so they cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..support.units import bytes_apart, format_bytes, times_apart
from .estimate import TITLES, Estimate

_PARTS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "activations": "activations",
    "reserve": "allocator's reserve",
}
_RIVALS = {"checkpointing": "Checkpointing every layer", "fused_loss": "Checkpointing with a fused loss"}


class Row(NamedTuple):
    cells: tuple[str, ...]
    style: str = ""  # "fits" for the row of verdicts, and "part" for a part of the row above


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[Row]


class EstimateText:
    def __init__(self, found: Estimate) -> None:
        self.found, runs = found, found.runs.values()
        sizes = [found.budget_bytes, found.memory_bytes or 0, found.capacity_bytes or 0]
        sizes += [change.allocated_bytes for change in found.changes]
        sizes += [size for run in runs for size in (run.allocated_bytes, run.reserved_bytes)]
        self.size = dict(zip(sizes, bytes_apart(*sizes), strict=True))
        self.time = dict(zip(found.runs, times_apart(*(run.time_us for run in runs)), strict=True))

    @property
    def facts(self) -> dict[str, str]:
        found = self.found
        return {
            "Model": found.setup,
            "Card": f"{found.device} ({self.size[found.memory_bytes]})" if found.memory_bytes else found.device,
            "Sizes": ", ".join(f"{name} {size:,}" for name, size in found.sizes.items()),
            "Optimizer": found.optimizer or "not counted",
            "Budget": self.size[found.budget_bytes],
        }

    @property
    def comparison(self) -> Table:
        runs = self.found.runs.values()
        rows = [
            Row(("Fits", *("yes" if run.fits else "no" for run in runs)), "fits"),
            Row(("Step time", *self.time.values())),
        ]
        if any(run.largest_batch is not None for run in runs):
            batches = (run.largest_batch for run in runs)
            rows.append(Row(("Largest batch", *("?" if n is None else f"{n:,}" if n else "none" for n in batches))))
        rows.append(Row(("Allocated", *(self.size[run.allocated_bytes] for run in runs))))
        rows.append(Row(("Reserved", *(self.size[run.reserved_bytes] for run in runs))))
        for part, label in _PARTS.items():
            rows.append(Row((label, *bytes_apart(*(run.parts[part] for run in runs))), "part"))
        if self.found.plan.host_bytes:
            rows.append(
                Row(("On the host", *(format_bytes(run.host_bytes) if run.host_bytes else "-" for run in runs)))
            )
        return Table(("", *(TITLES[name] for name in self.found.runs)), rows)

    @property
    def verdict(self) -> tuple[str, str]:
        """A sentence, and its colour."""
        found, plan = self.found, self.found.plan
        if found.eager.fits:
            return "It fits with no plan.", "green"
        if found.fits:
            return f"It fits with a plan, which {self._adds('plan')}.", "green"
        lowest = f"No plan fits: the lowest found allocates {self.size[plan.allocated_bytes]}"
        if plan.allocated_bytes > found.budget_bytes:
            return f"{lowest}, over the budget of {self.size[found.budget_bytes]}.", "red"
        if found.capacity_bytes is not None and plan.reserved_bytes > found.capacity_bytes:
            reserved, left = self.size[plan.reserved_bytes], self.size[found.capacity_bytes]
            return f"{lowest}, but the allocator reserves {reserved} for that, and the card leaves {left}.", "red"
        return f"{lowest}, but that leaves too little to spare, and `apply` would refuse the budget.", "red"

    @property
    def findings(self) -> Iterator[tuple[str, str]]:
        """The sentences that follow the verdict, each with its colour."""
        found = self.found
        for name, run in found.runs.items():
            if name in _RIVALS and run.fits and not found.eager.fits:
                rival = _RIVALS[name] if found.checkpointing else "A fused loss"
                fits = "fits too" if found.fits else "does fit"
                yield f"{rival} {fits}, and {self._adds(name)}.", "" if found.fits else "green"
        yield from ((f"The plan runs {module} in {count} chunks.", "") for module, count in found.splits.items())
        if found.plan.host_bytes:
            yield f"The plan offloads {format_bytes(found.plan.host_bytes)} to the host.", ""
        if found.longest_seq:
            yield f"The longest sequence found to fit has {found.longest_seq:,} tokens.", ""
        if not (found.fits or found.changes):
            yield "None of the usual changes was found to fit. It needs a larger budget or a smaller model.", ""

    @property
    def changes(self) -> Table:
        rows = [Row((each.name, each.options, self.size[each.allocated_bytes])) for each in self.found.changes]
        return Table(("Change that fits", "Options", "Allocated"), rows)

    @property
    def choices(self) -> Table:
        return choices_table(self.found.recomputed, self.found.splits)

    @property
    def code_heading(self) -> str:
        return "To stay within the budget as sizes change:" if self.found.eager.fits else "To run the plan:"

    def added_time(self, name: str) -> float:
        """That column's time over eager's, less one."""
        eager_us = self.found.eager.time_us
        return self.found.runs[name].time_us / eager_us - 1 if eager_us else 0.0

    def _adds(self, name: str) -> str:
        share = self.added_time(name)
        return f"adds {share:.1%} to a step" if share >= 0 else f"takes {-share:.1%} off a step"


def choices_table(recomputed: Mapping[str, int], splits: Mapping[str, int]) -> Table:
    def cells(module: str) -> tuple[str, ...]:
        size, count = recomputed.get(module), splits.get(module)
        return module, format_bytes(size) if size else "-", f"{count} chunks" if count else "-"

    return Table(("Module", "Recomputed", "Split"), [Row(cells(module)) for module in {**splits, **recomputed}])
