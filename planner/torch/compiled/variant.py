"""One graph's plans, and what is done when none of them fits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...memory.simulate import simulate
from ...memory.split_problem import with_splits
from ...pipeline.result import Plan, Simulations
from ..compat import disable_current_modes
from ..global_settings import GlobalSettings
from ..joint.graph import JointGraph
from .choose import Chooser, budget_error
from .pieces import Share
from .problem import ProblemBuilder, Situation
from .program import Boxed, Program
from .shared import Shared
from .split_joint import split_joint

MOST_REMEMBERED = 64  # plans and programs of one graph; the least recently used goes first

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """A plan, ready to run. Both passes take a list and empty it."""

    variant: Variant
    situation: Situation
    plan: Plan
    program: Program
    unmeasured: dict[str, str]

    def forward(self, args: list[Any]) -> Any:
        return self.variant.watching(self, self.program.forward, args)

    def backward(self, args: list[Any], settings: GlobalSettings) -> Any:
        """`settings` are those of the forward call."""
        if settings == GlobalSettings.now():
            return self.variant.watching(self, self.program.backward, args)
        args.insert(0, settings)
        return self.variant.watching(self, self.program.backward_restoring, args, settings)


class Variant:
    """The graph without the backward work of some outputs."""

    def __init__(self, joint: JointGraph, shared: Shared) -> None:
        self.joint, self.shared = joint, shared
        self.builder = ProblemBuilder(joint, shared.request, shared.probe)
        self._chooser = Chooser(self.builder)
        self._plans: dict[Hashable, Plan] = {}
        self._programs: dict[Hashable, Program] = {}
        self._keys: dict[str, str] = {}

    def run(self, situation: Situation, share: Share, is_fixed: bool, must_fit: bool = False) -> Run:
        """With `is_fixed`, the same call always gets the same plan, so nothing is learned from it."""
        shared = self.shared
        if shared.request.is_share and not is_fixed:
            unplanned_bytes = (
                self.unplanned(replace(situation, later_share=0.0, later_bytes=0)).peak_bytes + share.unplanned_bytes
            )
            shared.largest_step_bytes = max(shared.largest_step_bytes, unplanned_bytes)
            situation = replace(situation, budget_bytes=shared.budget_bytes)
        if not self.plan(situation).fits:
            if must_fit and situation.is_whole_step:
                raise budget_error(self.plan(situation))
            situation = self._when_over(situation, share)
        return self.ready(situation, self.plan(situation), is_fixed)

    def ready(self, situation: Situation, plan: Plan, is_fixed: bool = False) -> Run:
        unmeasured = {} if is_fixed else self.builder.unmeasured.get(situation.sizes, {})
        unmeasured = {name: key for name, key in unmeasured.items() if key not in self.shared.probe.costs}

        def build() -> Program:
            joint = split_joint(self.joint, plan.simulations.problem) if plan.splits else self.joint
            return Program.of(joint, plan.schedule, unmeasured, self._watch)

        key = plan.schedule, frozenset(unmeasured), plan.splits and situation.sizes
        return Run(self, situation, plan, _remembered(self._programs, key, build), unmeasured)

    def plan(self, situation: Situation) -> Plan:
        return _remembered(self._plans, situation, functools.partial(self._chooser.choose, situation))

    def unplanned(self, situation: Situation) -> Plan:
        def baseline() -> Plan:
            problem = self.builder.problem(situation)
            before = simulate(problem, problem.baseline)
            return Plan(Simulations(before, before), "check", "feasible")

        return _remembered(self._plans, ("unplanned", situation), baseline)

    def _when_over(self, situation: Situation, share: Share) -> Situation:
        """The situation to run in, although its plan may not fit. Raises BudgetError unless eager might fit."""
        request, asked = self.shared.request, situation
        may_be_piece = self.shared.is_in_pieces or (share.may_continue and not self.shared.ledger.last_step)
        if request.is_share and situation.is_whole_step and may_be_piece:
            if not self.shared.is_in_pieces:
                self.shared.note_peak(self.plan(asked).peak_bytes, "no plan goes lower", "the step's first graph")
            return asked
        if not situation.is_whole_step:  # what the other pieces hold is in part an estimate
            if not request.is_in_bytes:
                return asked
            held_bytes = situation.held_bytes - share.held_bytes + share.certain_bytes
            situation = replace(situation, held_bytes=held_bytes, later_share=0.0, later_bytes=0)
        if self.builder.droppable and request.file is None and not self.plan(situation).fits:
            situation = replace(situation, drops_outputs=True)
        plan = self.plan(situation)
        if plan.fits:
            return situation if asked.is_whole_step else asked
        problem, budget_bytes = plan.simulations.whole, plan.budget_bytes or 0
        # Eager adds each gradient to the held one as soon as it is made, and replays no random op.
        gradient_bytes = [problem.sizes[name] for name in problem.original.gradients] if asked.has_gradients else [0]
        ours_bytes = sum(gradient_bytes) - max(gradient_bytes) + self.builder.overhead_bytes(problem)
        if request.file is not None or request.is_share or plan.baseline.peak_bytes - ours_bytes > budget_bytes:
            raise budget_error(plan)
        cause = "a compiled step makes all its gradients before it adds any to those that are held"
        cause = cause if asked.has_gradients else "it keeps the state of the random generator"
        self.shared.note_peak(plan.peak_bytes - self.builder.loose_bytes, cause)
        return situation if asked.is_whole_step else asked

    def watching(self, run: Run, half: Boxed, args: list[Any], settings: GlobalSettings | None = None) -> Any:
        costs = self.shared.probe.costs
        self._keys = run.unmeasured
        waiting = {name: key for name, key in run.unmeasured.items() if key not in costs}
        results = half(args)
        if found := [name for name, key in waiting.items() if key in costs]:
            with disable_current_modes(), (settings or GlobalSettings.now()).restored():
                self._learn(run, found)
        return results

    def _watch(self, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.shared.probe.observe(self._keys[name], self.builder.device, op, *args, **kwargs)

    def _learn(self, run: Run, measured: list[str]) -> None:
        """Some ops have been measured on real inputs. If that changes the problem, later steps are planned for it."""
        old, new = run.plan.simulations.whole, self.builder.problem(run.situation)
        if (new.workspace_bytes, new.sizes) == (old.workspace_bytes, old.sizes):
            return
        self._plans.clear()
        after = simulate(with_splits(new, run.plan.splits), run.plan.schedule)
        peak_bytes = after.figures.peak_bytes - self.builder.loose_bytes
        worst = max(measured, key=lambda name: new.workspace_bytes[name] - old.workspace_bytes[name])
        if run.plan.fits and old.graph.backward:
            cause = f"{new.ops[worst].op} needs scratch memory that only a real step could measure"
            self.shared.note_peak(peak_bytes, f"{cause}. Later steps are planned with it")


def backward_peak_bytes(plan: Plan, is_retained: bool) -> int:
    after, turn = plan.simulations.after, len(plan.schedule.forward)
    freed = [0] * len(after.timeline)
    for copy in after.saved if is_retained else ():
        freed[copy.last_read + 1] += copy.bytes
    return max(list(map(sum, zip(after.timeline, itertools.accumulate(freed), strict=True)))[turn:])


def _remembered(known: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if (found := known.pop(key, None)) is None:
        with disable_current_modes():
            found = make()
    known[key] = found
    if len(known) > MOST_REMEMBERED:
        del known[next(iter(known))]
    return found
