"""Steps of the weightless model under `planner.torch.apply` itself, so that the plan is the one that training gets."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...cost.devices import Device
from ...pipeline.request import make_request
from ...support.budget_warning import BudgetWarning
from ...support.errors import BudgetError
from ...support.units import host_bytes
from ..eager import host_time
from ..eager.attaching import attach, detach
from ..eager.device import RuntimeDevice
from ..eager.modes import Mode
from ..eager.offloading.link import Link
from ..eager.op_calls import OpCall
from ..eager.op_info import OpInfo
from ..eager.report import Report, report_of
from ..eager.runtime import Options, Runtime
from .link import ModelledLink
from .step import TracedStep, WeightlessStep

_MOST_STEPS = 4
# The runtime may go finer, which saves little more and would take seconds to record.
MOST_CHUNKS, _MOST_CHUNKS_IN_BLOCKS = 32, 4


class ModelledCard(RuntimeDevice):
    """The recorder, as the runtime's device. It holds shards and packed weights where the model has whole ones."""

    has_allocator = True

    def __init__(self, step: WeightlessStep) -> None:
        super().__init__(torch.device("meta"))
        self.step, self.recorder = step, step.recorder

    def allocated_bytes(self) -> int:
        """With the optimizer's state from the start, as when `apply` is told of the optimizer."""
        return self.recorder.trace.live_bytes + self.step.coming_state_bytes

    def held_for_gradients(self, own_bytes: int) -> int:
        step = self.step
        return min(own_bytes, sum(map(step.stored_bytes, step.trained))) if step.sharding else own_bytes

    def rates(self) -> Device:
        return self.recorder.device

    def host_link(self) -> Link:
        return ModelledLink(self.recorder)

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        total.add_(left @ right)

    def run_first(self, call: OpCall, info: OpInfo, args: Any, kwargs: Any) -> Any:
        self.recorder.scratch_bytes = 0
        made = super().run_first(call, info, args, kwargs)
        call.workspace_bytes = self.recorder.scratch_bytes
        return made


def record_planned(step: WeightlessStep, budget_bytes: int, ceiling_bytes: float) -> tuple[TracedStep, Report | None]:
    """The steps up to the first that follows a plan, and their report.

    There is no report once the runtime refuses the budget, or a step has gone over the ceiling.
    """
    with _applied(step, budget_bytes) as runtime:
        traced = step.run()
        try:
            for _ in range(_MOST_STEPS - 1):
                if traced.trace.peak_bytes() > ceiling_bytes:
                    return traced, None
                traced = step.run()
                if runtime.open is not None and runtime.open.step.meter.mode in (Mode.PLANNED, Mode.EAGER):
                    break
        except BudgetError:
            return traced, None
        return traced, report_of(runtime)


def record_careful(step: WeightlessStep) -> TracedStep:
    """A first step, which keeps only what enters each block and splits finely."""
    with _applied(step, None) as runtime:
        runtime.most_chunks_in_blocks, runtime.keeps_block_inputs = _MOST_CHUNKS_IN_BLOCKS, True
        return step.run()


@contextmanager
def _applied(step: WeightlessStep, budget_bytes: int | None) -> Iterator[Runtime]:
    request = make_request("min" if budget_bytes is None else max(1, budget_bytes))
    # A careful step runs on a short stack, which would never fill the host's memory.
    options = Options(
        request, None, step.question.split, host_bytes(step.question.offload) * (budget_bytes is not None)
    )
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=BudgetWarning))
        stack.enter_context(step.started(lambda: _host_cost(runtime)))
        units = dict.fromkeys(step.layers, True) | {step.model: False} if step.sharding else {}
        runtime = attach([step.model], options, ModelledCard(step), units)
        stack.callback(detach, step.model)
        yield runtime


def _host_cost(runtime: Runtime) -> host_time.HostCost:
    """Of the op that is running."""
    if runtime.open is None or runtime.open.step.meter.mode is Mode.EAGER:
        return host_time.EAGER
    tape = runtime.open.step.taper.tape
    return host_time.BORROWED if tape is not None and tape.template is not None else host_time.TAPED
