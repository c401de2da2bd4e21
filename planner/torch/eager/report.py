"""What `planner.torch.report` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from ...formats.output import write_text
from ...formats.text import StrPath
from ...pipeline.result import Plan
from ...support.errors import PlannerError
from ...support.units import format_bytes, format_time
from .. import compat
from .costs import Costs
from .modes import Mode
from .record import folded
from .runtime import Finished, Runtime
from .step_plan import SEARCH, plan_of

_ROWS_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Report:
    budget_bytes: int | None  # None until the first step has fixed it
    peak_bytes: int | None  # of the latest training step
    is_peak_measured: bool  # or else it is modelled, from the bytes that the step saved and its record's temporaries
    highest_peak_bytes: int | None  # of any step
    eager_peak_bytes: int | None  # modelled, of the largest step
    recomputed: dict[str, int]  # the bytes that the largest step made again, by module
    split: dict[str, int]  # the number of its chunks, by module
    step_time_us: float | None  # measured: the median from the start of one training step to that of the next
    planning_time_us: float  # measured, in all
    steps: dict[str, int]  # how many training steps have run in each mode
    _largest: Finished | None = field(default=None, compare=False)
    _costs: Costs | None = field(default=None, compare=False)

    @cached_property
    def plan(self) -> Plan | None:
        """What the largest planned step did. None until there is one, and if the step fits as it is."""
        return self._drawn if self._largest and self._largest.mode is Mode.PLANNED and self.recomputed else None

    @cached_property
    def _drawn(self) -> Plan:
        assert self._largest is not None and self._costs is not None
        return plan_of(self._largest.passes, self._costs, self._largest.shift_bytes, self.budget_bytes)

    def page_text(self, about: list[tuple[str, str]]) -> str:
        from ...analysis.page import page_text

        notes = [f"{module} runs in {count} chunks." for module, count in self.split.items()]
        return page_text(self._drawn, control=SEARCH, about=about, notes=notes)

    def save_html(self, path: StrPath) -> None:
        if self._largest is None:
            raise PlannerError(f"{path}: there is no plan to draw. {self._outcome()}")
        write_text(path, self.page_text([(f"{self._how.capitalize()} peak", format_bytes(self.peak_bytes or 0))]))

    @property
    def _how(self) -> str:
        return "measured" if self.is_peak_measured else "modelled"

    def _outcome(self) -> str:
        if self._largest is None:
            return "No training step has finished yet."
        if not self.recomputed:
            return "Nothing is recomputed." if self.split else "The step fits as it is, so nothing is recomputed."
        if self.plan is None:
            return "The largest step was not planned yet, so it recomputed all that it could."
        gap = "" if self.plan.gap is None else f", at most {self.plan.gap:.1%} slower than the best plan for this step"
        return f"Recomputing adds {self.plan.added_time:.1%} time to the largest step (modelled){gap}."

    def __repr__(self) -> str:
        sizes = {
            "Budget": self.budget_bytes,
            f"Peak, latest step ({self._how})": self.peak_bytes,
            "Peak, any step": self.highest_peak_bytes,
            "Peak without a plan (modelled)": self.eager_peak_bytes,
        }
        lines = [f"{label:32}{format_bytes(size):>12}" for label, size in sizes.items() if size is not None]
        if self.step_time_us is not None:
            lines.append(f"{'Step time (measured)':32}{format_time(self.step_time_us):>12}")
            lines.append(f"{'Time spent on planning':32}{format_time(self.planning_time_us):>12}")
            lines.append("Steps: " + ", ".join(f"{count:,} {mode}" for mode, count in self.steps.items() if count))
        lines.append(self._outcome())
        rows = [f"  {format_bytes(size):>12}  {module}" for module, size in self.recomputed.items()]
        if rows:
            lines += [
                "Recomputed:",
                *rows[:_ROWS_SHOWN],
                *[f"  and {len(rows) - _ROWS_SHOWN} more"] * (len(rows) > _ROWS_SHOWN),
            ]
        if self.split:
            lines += ["Split:", *(f"  {count:>5} chunks  {module}" for module, count in self.split.items())]
        return "\n".join(lines)


def report_of(runtime: Runtime) -> Report:
    if runtime.open is not None and runtime.open.step.has_finished_backward and runtime.thread is None:
        with compat.overrides_off():
            runtime.close()
    largest, room = runtime.largest, runtime.shared and runtime.shared.room
    recomputed, split = Counter[str](), dict[str, int]()
    if largest is not None:
        segments = {each.segment.serial: each.segment for each in largest.passes if each.segment is not None}
        for key, program in (rerun for each in largest.passes for rerun in each.reruns):
            if (segment := segments.get(key)) is None:
                continue
            for rerun in program.reruns:
                made = segment.structure.flows[rerun.call].outputs
                recomputed[folded(segment.path_of(rerun.call))] += segment.bytes_of(made)
        split = {folded(path): count for path, count in sorted(largest.chunks.items(), key=lambda row: row[1])}
    times_s = runtime.step_times_s or ([runtime.latest_step_s] if largest else [])
    return Report(
        runtime.budget_bytes,
        runtime.peak_bytes or None,
        runtime.is_peak_measured,
        runtime.highest_peak_bytes or None,
        runtime.eager_peak_bytes or None,
        {module: size for module, size in recomputed.most_common() if size},
        split,
        1e6 * median(times_s) if times_s else None,
        1e6 * (runtime.planning_s + (room.planning_s if room else 0.0)),
        {mode.value: runtime.steps_by_mode[mode] for mode in Mode},
        largest,
        room.costs if room else None,
    )
