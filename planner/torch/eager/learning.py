"""What is known of one kind of step at one size, and the plan that follows from it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch

from ...cost.devices import Device
from ...passes.settings import Settings
from ...pipeline.result import Plan
from .live_step import Course
from .policy import SEARCH, Planner, Policy, with_bound
from .record import Record
from .splitting.choice import Counts, Splits
from .times import times_of

# A plan leaves this share of its budget for what a CPU hides from us, such as labels that only the loss sees.
_SPARE = 0.002
_SPARE_FOR_DYNAMIC_SHAPES = 0.04  # an expert's share of the tokens varies, and dropping values unplanned is dear
# A collective's buffers are freed when another thread or stream is done with them, which varies from step to step.
_COLLECTIVES_IN_FLIGHT, _MOST_SPARE = 4, 0.05


class Inputs(NamedTuple):
    """What a call of the model is given."""

    kind: tuple[Any, ...]
    sizes: tuple[int, ...]  # of every axis
    elements: int

    @staticmethod
    def of(context: tuple[Any, ...], args: Any, kwargs: Any) -> Inputs:
        kind, shapes = list(context), list[torch.Size]()
        pending = [*args, kwargs]
        while pending:
            item = pending.pop()
            if isinstance(item, torch.Tensor) and not item.is_nested:
                kind.append((item.dtype, item.dim(), item.requires_grad))
                shapes.append(item.shape)
            elif isinstance(item, list | tuple):
                pending += item
            elif hasattr(item, "keys") and hasattr(item, "values") and callable(item.values):
                kind += item.keys()
                pending += item.values()
            elif item is None or isinstance(item, bool):
                kind.append(item)
        return Inputs(tuple(kind), tuple(size for shape in shapes for size in shape), sum(map(prod, shapes)))

    def covers(self, other: Inputs) -> bool:
        return self.kind == other.kind and all(own >= size for own, size in zip(self.sizes, other.sizes, strict=True))


@dataclass(eq=False)
class Known:
    inputs: Inputs
    record: Record
    splits: Splits
    course: Course
    state_bytes: int  # weights and optimizer state, as the record ends
    has_seen_every_block: bool
    has_exposed: bool
    later_inputs: list[Inputs]
    eager_peak_bytes: int
    recorded_peak_bytes: int
    margin_bytes: int = 0  # after a miss
    attempts: int = 0
    is_provisional: bool = False  # it deferred products in vain, so later steps run their ops in another order
    may_be_passive: bool = True
    has_settled_counts: bool = False
    fallback: Known | None = None  # if this record's chunk counts turn out not to fit

    # What follows depends on the budget, and on what else is held.
    planned_for: tuple[int | None, int] | None = None
    plan: Plan | None = None
    policy: Policy | None = None  # with none, the step is careful, or passive
    counts: Counts = field(default_factory=dict)
    is_passive: bool = False
    verified_for: Inputs | None = None  # a guarded step of this size has followed it and fitted, as `course` has it
    fits: bool = True

    @property
    def is_verified(self) -> bool:
        return self.verified_for is not None

    @property
    def wants_new_record(self) -> bool:
        return not self.is_passive and self.fits and (self.is_provisional or self.counts != self.splits.counts)

    def page_text(self, budget_bytes: int, extra_bytes: int, rates: Device, about: list[tuple[str, str]]) -> str:
        """Of the plan for this record, also where that is to recompute nothing, or does not fit."""
        from ...analysis.page import page_text

        is_present = self.plan is not None and self.planned_for == (budget_bytes, extra_bytes)
        plan = self.plan if is_present else None
        if plan is None:
            plan = Planner(self.record, times_of(self.record.calls, rates), extra_bytes, Settings(), False).within(
                budget_bytes
            )
        notes = [f"{module} runs in {count} chunks." for module, count in self.counts_by_module.items()]
        return page_text(with_bound(plan), control=SEARCH, about=about, notes=notes)

    @property
    def counts_by_module(self) -> dict[str, int]:
        return {
            folded(each.path): self.counts[each.group] for each in self.splits.stretches if each.group in self.counts
        }

    def place_of_peak(self) -> str:
        assert self.plan is not None
        steps, ops = self.plan.schedule.steps, self.plan.simulations.problem.ops
        at = min(self.plan.simulations.after.peak_step, len(steps) - 1)
        phase = "forward" if at < len(self.plan.schedule.forward) else "backward"
        if (op := ops[steps[at]]).random:
            return f"{op.op} in {op.scope or 'the model'}"
        read = [self.plan.simulations.problem.producers[name] for name in op.inputs]
        scope = next((maker.scope for maker in read if maker.random), "")
        return f"the {phase} pass" + f" of {scope}" * bool(scope)

    def make_plan(
        self, budget_bytes: int | None, extra_bytes: int, settings: Settings, rates: Device, is_sharded: bool
    ) -> None:
        self.planned_for, self.plan, self.policy = (budget_bytes, extra_bytes), None, None
        self.counts, self.is_passive, self.verified_for, self.fits = self.splits.counts, False, None, True
        record, eager_bytes = self.record, self.eager_peak_bytes + extra_bytes + self.margin_bytes
        # A block that has never run may yet do so, and a passive step cannot take back what it has saved.
        fits_as_it_is = eager_bytes * (1 if self.has_seen_every_block else 2) <= (budget_bytes or 0)
        # No footprint says what a split stretch would hold for a gradient of a gradient.
        fits_as_it_is &= not (self.splits.stretches and any(turn.creates_graph for turn in self.course.turns))
        if fits_as_it_is and self.may_be_passive and not settings.recompute:
            self.is_passive, self.counts = True, {}
            return
        planner = Planner(record, times_of(record.calls, rates), extra_bytes, settings, is_sharded)
        spare = _SPARE_FOR_DYNAMIC_SHAPES if record.notes.has_dynamic_shapes else _SPARE
        aim_bytes = budget_bytes and int(budget_bytes * (1 - spare)) - self.margin_bytes
        if aim_bytes and is_sharded:
            aim_bytes -= min(_COLLECTIVES_IN_FLIGHT * record.notes.collective_bytes, int(_MOST_SPARE * aim_bytes))
        if aim_bytes is not None and self.splits.counts and not self.has_settled_counts:
            self.counts = self.splits.best_counts(planner, aim_bytes, rates)
            if self.counts != self.splits.counts:
                return
        self.plan = plan = planner.within(aim_bytes)
        careful_bytes = self.recorded_peak_bytes + extra_bytes
        is_better = plan.peak_bytes <= (careful_bytes if budget_bytes is None else budget_bytes)
        if (is_better or settings.recompute) and not self.is_provisional:
            self.policy = planner.policy(plan)
        self.fits = budget_bytes is None or plan.peak_bytes <= budget_bytes
        self.fits |= not settings.recompute and careful_bytes <= (budget_bytes or 0)


def folded(path: str) -> str:
    """With a star for the number of the layer."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path, count=1) or "(top level)"
