"""A verified plan and its figures."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..formats.graph_writer import content_hash
from ..formats.output import write_text
from ..formats.plan_file import VERSION, plan_text
from ..formats.text import StrPath
from ..ir.schedule import Schedule
from ..ir.split import Split
from ..memory.problem import Problem
from ..memory.simulate import Figures, Simulation
from ..support.units import bytes_apart


@dataclass(frozen=True, repr=False)
class Simulations:
    """The step without a plan and with it, which every figure of the plan is read from.

    This is how the rest of the package looks inside a plan. It is no part of the public API.
    """

    before: Simulation  # the baseline schedule, with nothing split
    after: Simulation

    @property
    def problem(self) -> Problem:
        """The one whose ops the plan's schedule names, so with the plan's splits written out."""
        return self.after.problem

    @property
    def whole(self) -> Problem:
        """The one with nothing split, from which another search starts."""
        return self.before.problem


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` and `check` return. Its attributes, but for `simulations`, are the plan file's keys."""

    simulations: Simulations
    solver: str
    status: str
    budget_bytes: int | None = None
    lower_bound_us: float | None = None
    lower_bound_bytes: int | None = None  # no valid schedule has a lower peak
    reason: str | None = None  # why not
    notes: tuple[str, ...] = field(default=())
    could_split: bool = False  # then its bounds hold only among the plans that split as it does

    @property
    def schedule(self) -> Schedule:
        return self.simulations.after.schedule

    @property
    def splits(self) -> tuple[Split, ...]:
        """With any, the schedule names the ops of the split graph, which `planner.inspect(plan).graph` is."""
        return self._problem.splits

    @property
    def bounds_for(self) -> str:
        """Which plans its bounds hold for."""
        if self.splits:
            return "plans with these splits"
        return "plans that split nothing"

    @property
    def baseline(self) -> Figures:
        return self.simulations.before.figures

    @property
    def peak_bytes(self) -> int:
        return self.simulations.after.figures.peak_bytes

    @property
    def saved_bytes(self) -> int:
        return self.simulations.after.figures.saved_bytes

    @property
    def time_us(self) -> float:
        return self.simulations.after.figures.time_us

    @property
    def added_time(self) -> float:
        """The plan's time over the baseline's, less one."""
        return self.time_us / self.baseline.time_us - 1 if self.baseline.time_us else 0.0

    @property
    def gap(self) -> float | None:
        """At most this share slower than the best plan within the budget."""
        if self.lower_bound_us is None or not self.fits:
            return None
        return max(0.0, self.time_us / self.lower_bound_us - 1) if self.lower_bound_us else 0.0

    @property
    def fits(self) -> bool:
        return self.budget_bytes is None or self.peak_bytes <= self.budget_bytes

    @property
    def device(self) -> str:
        return self._problem.device.name

    @property
    def dims(self) -> dict[str, int]:
        return dict(self._problem.sizer.dims)

    @property
    def unbound_values(self) -> int:
        return len(self._problem.unbound)

    @property
    def saved(self) -> list[str]:
        return [copy.name for copy in self.simulations.after.saved]

    @property
    def recomputed(self) -> list[str]:
        return list(self.schedule.reruns)

    @property
    def name(self) -> str:
        """The graph's."""
        return self._problem.original.name

    @cached_property
    def graph(self) -> dict[str, str]:
        return {"name": self._problem.original.name, "sha256": content_hash(self._problem.original)}

    @property
    def _problem(self) -> Problem:
        return self.simulations.problem

    def to_json(self) -> dict[str, Any]:
        """The plan file's document."""
        settings = self._problem.settings
        return {
            "version": VERSION,
            "graph": dict(self.graph),
            "solver": self.solver,
            "device": self.device,
            "dims": self.dims,
            "dynamic": self._problem.sizer.dynamic,
            "optimizer": settings.optimizer,
            "accumulate": settings.accumulate,
            "budget_bytes": self.budget_bytes,
            "status": self.status,
            "reason": self.reason,
            "baseline": dict(vars(self.baseline)),
            **vars(self.simulations.after.figures),
            "lower_bound_us": self.lower_bound_us,
            "lower_bound_bytes": self.lower_bound_bytes,
            "unbound_values": self.unbound_values,
            "notes": list(self.notes),
            **split_keys(self),
            "saved": self.saved,
            "recomputed": self.recomputed,
            "schedule": {"forward": list(self.schedule.forward), "backward": list(self.schedule.backward)},
        }

    def save(self, path: StrPath) -> None:
        write_text(path, plan_text(self.to_json()))

    def __repr__(self) -> str:
        before, after = bytes_apart(self.baseline.peak_bytes, self.peak_bytes)
        splits = f", {len(self.splits)} split" if self.splits else ""
        return f"<Plan ({self.status}): peak {before} -> {after}, time {self.added_time:+.2%} (modelled){splits}>"


def split_keys(plan: Plan) -> dict[str, Any]:
    """What any JSON document about the plan says of its splits."""
    if not (plan.splits or plan.could_split):
        return {}
    return {"splits": [dict(vars(split)) for split in plan.splits], "bounds_for": plan.bounds_for}
