"""Chooses a policy for the scans and a plan for the rest. Under `jit`, XLA's own figure decides whether they fit."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property

from ..formats.graph_writer import content_hash
from ..formats.plan_file import PlanFile
from ..importing.workspace import imported_graph
from ..memory.problem import Problem, prepare
from ..memory.simulate import simulate
from ..pipeline.applying import budget_error, plan_to_run
from ..pipeline.compiled_peak import NEAR_LOWEST, as_compiled, fit_by_compiler
from ..pipeline.planning import make_plan
from ..pipeline.request import Request, budget_in_bytes
from ..pipeline.result import Plan, Simulations
from ..support.budget_warning import warn
from ..support.errors import BudgetError, PlannerError
from ..support.units import exact_bytes, format_bytes
from .capture import TracedCall, capture
from .compiled_peak import compiled_peak_bytes
from .scans import AS_WRITTEN, ScanPolicy, Scans


class _CannotCompile(Exception):
    pass


@dataclass(frozen=True)
class Choice:
    policy: ScanPolicy
    plan: Plan

    @property
    def slowness(self) -> tuple[bool, float]:
        """Nested loops run every turn again and stack what it saves, which the modelled time leaves out."""
        return self.policy.levels > 1, self.plan.time_us


class Fitting:
    def __init__(self, scans: Scans, differentiated: list[int], has_aux: bool, request: Request) -> None:
        self.scans, self.differentiated, self.has_aux, self.request = scans, differentiated, has_aux, request
        self._captured: dict[ScanPolicy, TracedCall] = {}
        self._problems: dict[ScanPolicy, Problem] = {}
        self._peaks: dict[object, int] = {}

    def captured(self, policy: ScanPolicy) -> TracedCall:
        if policy not in self._captured:
            self._captured[policy] = capture(self.scans.under(policy), self.differentiated, self.has_aux)
        return self._captured[policy]

    def choose(self, is_compiled: bool, may_drop_value: bool) -> Choice:
        request = self.request
        if request.file is not None:
            return self._given(request.file, is_compiled)
        problem = self._problem(AS_WRITTEN)
        if request.budget is None or problem.unbound or request.max_slowdown is not None:
            return Choice(AS_WRITTEN, plan_to_run(problem.original, request))
        if is_compiled:
            try:
                return self._by_xla(may_drop_value)
            except _CannotCompile as cause:
                warn(
                    f"the budget of {self.scans.call.name} holds for its modelled peak only, which XLA can exceed, "
                    f"because it cannot be compiled on its own ({cause}). Check the step with "
                    "jax.jit(step).lower(*args).compile().memory_analysis()."
                )
        return self._by_model()

    def _given(self, file: PlanFile, is_compiled: bool) -> Choice:
        """A file does not name the scans' policy, but only one policy gives its graph."""
        hashes = ((each, content_hash(self._problem(each).original)) for each in self.scans.policies)
        policy = next((each for each, found in hashes if found == file.sha256), AS_WRITTEN)
        choice = Choice(policy, plan_to_run(self._problem(policy).original, self.request))
        with contextlib.suppress(_CannotCompile):
            if is_compiled and file.budget_bytes and (found := self._peak(choice)) > file.budget_bytes:
                warn(
                    f"{file.source}: compiled by XLA, the plan's peak is {exact_bytes(found)}, over the "
                    f"{format_bytes(file.budget_bytes)} that it was made for. Give a budget in place of the plan."
                )
        return choice

    def _by_model(self) -> Choice:
        assert self.request.budget is not None
        if self.request.wants_lowest:
            return self._lowest[0]
        budget_bytes = budget_in_bytes(self.request.budget, self._unplanned(AS_WRITTEN).plan.peak_bytes)
        choice = self._quickest(budget_bytes)
        if not choice.plan.fits:
            raise budget_error(choice.plan, self.scans.call.name)
        return choice

    def _by_xla(self, may_drop_value: bool) -> Choice:
        assert self.request.budget is not None
        unplanned = self._unplanned(AS_WRITTEN)
        plain_bytes = self._peak(unplanned)
        budget_bytes = 0 if self.request.wants_lowest else budget_in_bytes(self.request.budget, plain_bytes)

        def peak(choice: Choice) -> int:
            found = self._peak(choice)
            return max(found, self._peak(choice, False)) if may_drop_value and found <= budget_bytes else found

        def plan_within(modelled_bytes: int) -> tuple[Choice, int]:
            choice = self._quickest(modelled_bytes)
            return choice, choice.plan.peak_bytes

        may_skip = not self._problem(AS_WRITTEN).has_always
        fitting = [unplanned] if may_skip and peak(unplanned) <= budget_bytes else []
        if budget_bytes and not fitting:
            fitting = fit_by_compiler(budget_bytes, unplanned.plan.peak_bytes, plan_within, peak)
        if fitting and len(self.scans.policies) > 1:
            # The model may put checkpointing each turn just over the budget, where XLA does not.
            by_hand = self._unplanned(ScanPolicy(0))
            is_quicker = all(by_hand.slowness < choice.slowness for choice in fitting)
            fitting += [by_hand] if may_skip and is_quicker and peak(by_hand) <= budget_bytes else []
        if fitting:
            best = min(fitting, key=lambda choice: choice.slowness)
        else:
            low = sorted([unplanned] * may_skip + self._low_choices(), key=lambda choice: choice.slowness)
            best = next((choice for choice in low if peak(choice) <= budget_bytes), None) or min(low, key=peak)
        if peak(best) > budget_bytes and not self.request.wants_lowest:
            raise BudgetError(
                f"{self.scans.call.name} does not fit in {format_bytes(budget_bytes)}: the lowest peak found is "
                f"{exact_bytes(peak(best))}, and without recomputation it is {format_bytes(plain_bytes)}. "
                "Both are XLA's own figures."
            )
        found = max(peak(best), self._peak(best, not may_drop_value))
        return Choice(best.policy, as_compiled(best.plan, "XLA", found, budget_bytes or found))

    def _low_choices(self) -> list[Choice]:
        """The model does not see all that a loop holds, so XLA is asked about each kind of policy."""
        lowest = self._lowest[0]
        targets = (int(share * lowest.plan.peak_bytes) for share in NEAR_LOWEST)
        if len(self.scans.policies) == 1:
            return [lowest, *map(self._quickest, targets)]
        by_hand = (policy for policy in self.scans.policies if not (policy.saved_share or policy.peak))
        return [*self._lowest, *map(self._unplanned, by_hand)]

    @cached_property
    def _lowest(self) -> list[Choice]:
        policies = [policy for policy in self.scans.policies if policy.peak == "min"] or [AS_WRITTEN]
        return sorted((self._planned(policy, "min") for policy in policies), key=lambda each: each.plan.peak_bytes)

    def _quickest(self, budget_bytes: int) -> Choice:
        """The quickest choice whose modelled peak fits, or else the lowest."""
        if len(self.scans.policies) == 1:
            return self._planned(AS_WRITTEN, budget_bytes)
        drafts: list[Choice] = []
        for policy in self.scans.policies:
            drafts.append(self._planned(policy, budget_bytes, is_draft=True))
            if self._unplanned(policy).plan.peak_bytes <= budget_bytes:
                break
        # Stacking what is saved moves so much memory that saving nothing may be quicker.
        drafts.append(self._planned(ScanPolicy(0), budget_bytes, is_draft=True))
        best = min(drafts, key=lambda each: (max(each.plan.peak_bytes, budget_bytes), each.slowness))
        return self._planned(best.policy, budget_bytes)

    def _planned(self, policy: ScanPolicy, budget: int | str, is_draft: bool = False) -> Choice:
        control = replace(self.request.control, effort=0) if is_draft else self.request.control
        solver = "auto" if is_draft else self.request.solver
        return Choice(policy, make_plan(self._problem(policy), budget, solver, control=control))

    def _unplanned(self, policy: ScanPolicy) -> Choice:
        problem = self._problem(policy)
        before = simulate(problem, problem.baseline)
        return Choice(policy, Plan(Simulations(before, before), "budget", "feasible"))

    def _problem(self, policy: ScanPolicy) -> Problem:
        if policy not in self._problems:
            self._problems[policy] = prepare(imported_graph(self.captured(policy).document), self.request.settings)
        return self._problems[policy]

    def _peak(self, choice: Choice, with_value: bool = True) -> int:
        """XLA's figure, and what the options add to the function's own memory."""
        captured, schedule = self.captured(choice.policy), choice.plan.schedule
        problem = choice.plan.simulations.problem
        key = captured.digest, schedule, with_value
        if key not in self._peaks:
            try:
                self._peaks[key] = compiled_peak_bytes(captured, schedule, self.scans.call.arrays, with_value)
            except PlannerError:
                raise
            except Exception as error:  # such as a collective, whose axis only the caller's `shard_map` knows
                raise _CannotCompile(str(error).strip().partition("\n")[0]) from error
        added = set(problem.graph.inputs) - set(problem.original.inputs)
        return self._peaks[key] + sum(problem.sizes[name] for name in added) + self.request.reserve_bytes
