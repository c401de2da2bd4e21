"""What `planner.torch.report` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from statistics import median
from typing import Any

from torch.nn.parameter import is_lazy

from ...formats.output import write_text
from ...formats.text import StrPath
from ...pipeline.result import Plan
from ...support.documents import Document
from ...support.errors import PlannerError
from ...support.units import bytes_apart, format_bytes, format_time
from .. import compat
from ..rates import rates
from . import resident
from .costs import Costs
from .journal import Finished
from .modes import Mode
from .record import folded
from .report_curves import StateSizes, curves_of
from .runtime import Runtime
from .step_plan import plan_of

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
    host_bytes: int  # the most pinned host memory that has been in use
    name: str  # of the model's class
    setup: str  # its weights in a few words
    device: str
    optimizer: str | None  # that has stepped, or that `apply` was told of
    _largest: Finished | None = field(default=None, compare=False)
    _costs: Costs | None = field(default=None, compare=False)
    _state: StateSizes | None = field(default=None, compare=False)

    @cached_property
    def plan(self) -> Plan | None:
        """What the largest planned step did. None until there is one, and if the step fits as it is."""
        return (
            self._drawn
            if self._largest and self._largest.mode is Mode.PLANNED and (self.recomputed or self.host_bytes)
            else None
        )

    @cached_property
    def _drawn(self) -> Plan:
        assert self._largest is not None and self._costs is not None
        return plan_of(self._largest.passes, self._costs, self._largest.shift_bytes, self.budget_bytes)

    @property
    def fits(self) -> bool:
        """Whether every step so far has stayed within the budget."""
        return self.budget_bytes is None or (self.highest_peak_bytes or 0) <= self.budget_bytes

    def to_json(self) -> Document:
        public = {each.name: getattr(self, each.name) for each in fields(self) if not each.name.startswith("_")}
        return {"fits": self.fits, **public}

    def save_html(self, path: StrPath) -> None:
        from ...analysis.estimate_text import choices_table
        from ...analysis.page.step import step_page

        if self._largest is None or self._state is None:
            raise PlannerError(f"{path}: there is no plan to draw. {self._outcome()}")
        reported = self.eager_peak_bytes or 0, self.peak_bytes or 0, self.highest_peak_bytes or 0
        curves = curves_of(self._drawn, self._largest, self._state, *reported)
        size = self._spelled(*(curve.peak_bytes for curve in curves))
        data = {
            **self.to_json(),
            "time_us": self.step_time_us,
            "baseline": {"peak_bytes": self.eager_peak_bytes},
            "about": [("Model", self.setup), ("Device", self.device), ("Optimizer", self.optimizer or "none seen")],
            "headline": self._verdict(),
            "figures": [(label, figure, "") for label, figure in self._figures().items()],
            "verdicts": [(self._outcome(), ""), (self._steps(), "")],
            "assumptions": list(self._assumptions()),
            "axis": "share",
            "axis_note": "Both charts show the largest step so far. Time is a share of what it takes without a plan.",
        }
        tables = {"choices": choices_table(self.recomputed, self.split)}
        write_text(path, step_page(self.name, data, curves, [size[curve.peak_bytes] for curve in curves], tables))

    def _spelled(self, *more: int) -> dict[int, str]:
        own = self.budget_bytes, self.peak_bytes, self.highest_peak_bytes, self.eager_peak_bytes
        sizes = [*(size for size in own if size is not None), *more]
        return dict(zip(sizes, bytes_apart(*sizes), strict=True))

    def _figures(self) -> dict[str, str]:
        sizes = {
            "Budget": self.budget_bytes,
            f"Peak, latest step ({self._how})": self.peak_bytes,
            "Peak, any step": self.highest_peak_bytes,
            "Peak without a plan (modelled)": self.eager_peak_bytes,
        }
        figures = {label: self._spelled()[size] for label, size in sizes.items() if size is not None}
        if self.host_bytes:
            figures["Offloaded to the host"] = format_bytes(self.host_bytes)
        if self.step_time_us is not None:
            figures["Step time (measured)"] = format_time(self.step_time_us)
            figures["Time spent on planning"] = format_time(self.planning_time_us)
        return figures

    def _verdict(self) -> tuple[str, str] | None:
        """A sentence, and its colour."""
        if self.budget_bytes is None or self.peak_bytes is None:
            return None
        if self.fits:
            return "Every step has stayed within the budget.", "green"
        if self.peak_bytes <= self.budget_bytes:
            return "The latest step stayed within the budget, but an earlier one went over it.", "yellow"
        return "The latest step went over the budget.", "red"

    def _steps(self) -> str:
        return "Steps: " + ", ".join(f"{count:,} {mode}" for mode, count in self.steps.items() if count)

    def _assumptions(self) -> Iterator[str]:
        yield "The budget covers all that a step holds on this device, up to the end of the optimizer's update."
        if not self.is_peak_measured:
            yield "The latest peak is modelled, from the bytes that the step held and the temporaries of its record."
        yield "The peak without a plan, the charts and the added time are modelled from a recorded step."
        if self._state and self._state.set_aside:
            set_aside = format_bytes(self._state.set_aside)
            yield f"{set_aside} is set aside, for the reserve and for any optimizer that has yet to step."

    @property
    def _how(self) -> str:
        return "measured" if self.is_peak_measured else "modelled"

    def _outcome(self) -> str:
        if self._largest is None:
            return "No training step has finished yet."
        if not self.recomputed:
            return (
                "Nothing is recomputed."
                if self.split or self.host_bytes
                else "The step fits as it is, so nothing is recomputed."
            )
        if self.plan is None:
            return "The largest step was not planned yet, so it recomputed all that it could."
        gap = "" if self.plan.gap is None else f", at most {self.plan.gap:.1%} slower than the best plan for this step"
        return f"Recomputing adds {self.plan.added_time:.1%} time to the largest step (modelled){gap}."

    def __repr__(self) -> str:
        lines = [f"{self.name} on {self.device}{f', with {self.optimizer}' * bool(self.optimizer)}"]
        lines += [f"{label:32}{figure:>12}" for label, figure in self._figures().items()]
        lines += [self._steps()] * (self.step_time_us is not None)
        lines += [verdict[0]] if (verdict := self._verdict()) else []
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
    largest, room = runtime.journal.largest, runtime.shared and runtime.shared.room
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
    times_s = runtime.journal.step_times_s or ([runtime.journal.latest_step_s] if largest else [])
    return Report(
        runtime.budget.nbytes,
        runtime.journal.peak_bytes or None,
        runtime.journal.is_peak_measured,
        runtime.journal.highest_peak_bytes or None,
        runtime.budget.eager_peak_bytes or None,
        {module: size for module, size in recomputed.most_common() if size},
        split,
        1e6 * median(times_s) if times_s else None,
        1e6 * (runtime.journal.planning_s + (room.planning_s if room else 0.0)),
        {mode.value: runtime.journal.steps_by_mode[mode] for mode in Mode},
        room.host.memory.most_used_bytes if room and room.host else 0,
        " and ".join(type(model).__name__ for reference in runtime.models if (model := reference()) is not None),
        _setup_of(runtime),
        _device_of(runtime),
        _optimizer_of(runtime),
        largest,
        room.costs if room else None,
        _state_of(runtime),
    )


def _setup_of(runtime: Runtime) -> str:
    with compat.overrides_off():
        weights = [weight for weight in runtime.state.weights if not is_lazy(weight)]
        types = " and ".join(sorted({str(weight.dtype).removeprefix("torch.") for weight in weights}))
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    return f"{trained:,} trained weights{f', {types}' * bool(types)}{', no splitting' * (not runtime.options.split)}"


def _device_of(runtime: Runtime) -> str:
    where = runtime.shared.device.torch_device if runtime.shared else resident.device_of(runtime.state.weights)
    card = None if where.type in ("cpu", "meta") else rates(where)
    return f"{where} ({card.name})" if card else str(where)


def _optimizer_of(runtime: Runtime) -> str | None:
    """Those that have stepped, or else the one that `apply` was told of."""
    known = list(runtime.state.optimizers) or filter(None, [runtime.state.announced])
    return " and ".join(dict.fromkeys(each if isinstance(each, str) else type(each).__name__ for each in known)) or None


def _state_of(runtime: Runtime) -> StateSizes | None:
    if runtime.shared is None:
        return None
    state, where = runtime.state, runtime.shared.device.torch_device

    def size(tensors: Iterable[Any]) -> int:
        storages = (tensor.untyped_storage() for tensor in resident.local_tensors(tensors, where))
        return sum({compat.storage_key(storage): storage.nbytes() for storage in storages}.values())

    with compat.overrides_off():
        return StateSizes(
            size([*state.weights, *state.buffers]),
            size(tensor for optimizer in state.optimizers for tensor in resident.optimizer_state(optimizer)),
            state.gradient_bytes(where),
            max(state.optimizers.values(), default=0),
            runtime.budget.set_aside_bytes,
        )
