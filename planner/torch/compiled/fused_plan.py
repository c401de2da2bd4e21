"""Chooses the plan for Inductor, whose own peak decides what fits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ...ir.schedule import Schedule
from ...memory.simulate import simulate
from ...passes.optimizer_memory import OPTIMIZER_STEP
from ...pipeline.compiled_peak import NEAR_LOWEST, as_compiled, fit_by_compiler
from ...pipeline.planning import make_plan
from ...pipeline.replay import replay_schedule
from ...pipeline.result import Plan
from ...support.errors import InvalidSchedule
from .. import compat
from ..joint.graph import JointGraph
from .barrier import add_barriers
from .choose import Chooser, room_at_turn, warn_of_outside_loss
from .emit import OP_NAME, emit
from .fused_peak import FusedPeak, Workspace, fused_peak
from .problem import ProblemBuilder, Situation, with_turn
from .shared import Shared

# Inductor holds a dead buffer until a later one of its size is needed, which undoes a plan's freeing it.
TIGHT_SETTINGS = {"allow_buffer_reuse": False}
NEARLY = 0.85  # fusion seldom takes a figure further below its modelled one
ORIGIN = "recompute_origin"  # node.meta key: its name in the joint graph that Inductor gave


@dataclass(frozen=True)
class Fused:
    plan: Plan
    halves: list[fx.GraphModule]
    peak: FusedPeak
    resident_bytes: int
    device: torch.device
    settings: dict[str, Any] = field(default_factory=dict)  # Inductor's, for both halves

    @property
    def peak_bytes(self) -> int:
        updating = self.peak.end + self.plan.simulations.problem.workspace_bytes.get(OPTIMIZER_STEP, 0)
        return self.resident_bytes + max(self.peak.forward, self.peak.backward, updating)


class FusedChooser:
    def __init__(self, joint: JointGraph, shared: Shared, situation: Situation, may_configure: bool) -> None:
        self.joint, self.shared, self.situation, self.may_configure = joint, shared, situation, may_configure
        self.chooser = Chooser(ProblemBuilder(joint, shared.request, shared.probe, is_fused=True))
        problem = self.chooser.builder.problem(situation)
        self.before = simulate(problem, problem.baseline)
        self.tried: dict[tuple[Schedule, object], Fused] = {}

    def choose(self, partition_by_inductor: Callable[[], list[fx.GraphModule]]) -> Fused:
        """The quickest choice that fits, or else the lowest."""
        shared, request = self.shared, self.shared.request
        shared.largest_step_bytes = max(shared.largest_step_bytes, self.before.figures.peak_bytes)
        budget_bytes = shared.budget_bytes or 0
        room_bytes = room_at_turn(self.before, self.situation, budget_bytes or "min", is_fused=True)

        def with_room(fused: Fused) -> int:
            return max(fused.peak_bytes, fused.resident_bytes + fused.peak.turn + room_bytes)

        def plan_within(modelled: int | str) -> tuple[Plan, int]:
            plan = self.chooser.solve(self.before, room_bytes, modelled)
            turn_bytes = plan.simulations.after.resident_bytes + plan.saved_bytes + room_bytes
            return plan, max(plan.peak_bytes, turn_bytes)

        if request.budget is None:
            return self._reported(self._fused(make_plan(self.before.problem), has_barriers=False), None)
        is_possible = budget_bytes > self.before.resident_bytes
        cut = self._cut() if is_possible else None
        # No quick partition saves much less than the cut, so then none of them is worth a code generation.
        if cut is not None and self.before.resident_bytes + NEARLY * cut.saved_bytes <= budget_bytes:
            if not (request.settings.keep or request.settings.recompute):
                with contextlib.suppress(InvalidSchedule):  # it reruns an op that we would not
                    if with_room(own := self._inductors_own(partition_by_inductor())) <= budget_bytes:
                        return self._reported(own, budget_bytes)
            # Without barriers, a minimum cut's reruns fuse into the kernels that read them, and cost next to nothing.
            may_fit = self.before.resident_bytes + cut.saved_bytes <= budget_bytes
            if may_fit and with_room(fused := self._fused(cut, has_barriers=False)) <= budget_bytes:
                return self._reported(fused, budget_bytes)
        turned = with_turn(self.before.problem, room_bytes)
        highest = simulate(turned, turned.baseline).figures.peak_bytes
        if not (
            is_possible and fit_by_compiler(budget_bytes, highest, plan_within, lambda p: with_room(self._fused(p)))
        ):
            lowest, lowest_bytes = plan_within("min")
            for share in (1, *NEAR_LOWEST):
                least_bytes = min(map(with_room, self.tried.values()), default=math.inf)
                # A looser plan helps only where fusion has spoiled the tighter ones.
                is_useful = max(budget_bytes, share * lowest_bytes) < least_bytes
                if share == 1 or (
                    is_useful and (request.wants_lowest or NEARLY * share * lowest_bytes <= budget_bytes)
                ):
                    self._fused(lowest if share == 1 else plan_within(int(share * lowest_bytes))[0])
        best = min(self.tried.values(), key=lambda each: (max(with_room(each), budget_bytes), each.plan.time_us))
        if with_room(best) > budget_bytes > 0 and not self.situation.later_share:
            best = min(self.tried.values(), key=lambda each: (max(each.peak_bytes, budget_bytes), each.peak.turn))
            if best.peak_bytes <= budget_bytes:
                warn_of_outside_loss(budget_bytes, room_bytes)
        return self._reported(best, best.peak_bytes if request.wants_lowest else budget_bytes)

    def _reported(self, fused: Fused, budget_bytes: int | None) -> Fused:
        return replace(fused, plan=as_compiled(fused.plan, "Inductor", fused.peak_bytes, budget_bytes))

    def _cut(self) -> Plan:
        """A CPU is slow to draw random numbers, so there it keeps dropout's masks."""
        problem = self.before.problem
        if self.chooser.builder.device.type != "cpu":
            return make_plan(problem)
        forward = [replace(op, recompute="never") if "inductor_rand" in op.op else op for op in problem.graph.forward]
        return make_plan(replace(problem, graph=replace(problem.graph, forward=tuple(forward))))

    def _inductors_own(self, halves: list[fx.GraphModule]) -> Fused:
        """The halves that Inductor would compile without us, with the schedule that they amount to."""
        problem = self.before.problem
        names = {node.meta.get(ORIGIN): name for name, node in self.joint.nodes.items()}
        for node in (node for half in halves for node in half.graph.nodes):
            node.meta[OP_NAME] = names.get(node.meta.get(ORIGIN))
        late = {node.meta[OP_NAME] for node in halves[1].graph.nodes if node.op == "call_function"}
        waiting = {op.name: at for at, op in enumerate(problem.graph.forward) if op.name in late}
        backward: list[str] = []
        for op in problem.graph.backward or ():
            reruns, unread = {}, list(op.inputs)
            while unread:
                if (source := problem.producers.get(unread.pop())) and source.name in waiting:
                    reruns[waiting.pop(source.name)] = source.name
                    unread += source.inputs
            backward += [*(reruns[at] for at in sorted(reruns)), op.name]
        plan = replay_schedule(problem, Schedule(problem.baseline.forward, tuple(backward)), "mincut", None)
        return self._note(plan, halves, "Inductor", {})

    def _fused(self, plan: Plan, has_barriers: bool = True) -> Fused:
        if (plan.schedule, has_barriers) in self.tried:
            return self.tried[plan.schedule, has_barriers]
        graphs = emit(self.joint, plan.schedule, sizes_last=True)
        for graph in graphs if has_barriers else ():
            add_barriers(graph)
        halves = [fx.GraphModule(self.joint.graph.owning_module, graph) for graph in graphs]
        return self._note(plan, halves, has_barriers, TIGHT_SETTINGS if has_barriers and self.may_configure else {})

    def _note(self, plan: Plan, halves: list[fx.GraphModule], kind: object, settings: dict[str, Any]) -> Fused:
        problem, device = self.before.problem, self.chooser.builder.device
        with compat.inductor_configured(settings):
            peak = fused_peak(
                halves, self.joint.num_fwd_outputs, Workspace(self.chooser.builder, problem, self.situation.sizes)
            )
        resident_bytes = self.before.resident_bytes - self.chooser.builder.loose_bytes
        self.tried[plan.schedule, kind] = Fused(plan, halves, peak, resident_bytes, device, settings)
        return self.tried[plan.schedule, kind]
