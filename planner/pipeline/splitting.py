"""Chooses which sites to split and how finely, by planning each choice quickly and the best one with care."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir.split import Split
from ..memory.problem import Problem
from ..memory.simulate import simulate
from ..memory.split_problem import sites_of, with_splits
from ..passes.split.sites import Site
from ..solvers.task import Control, Task
from ..support import limits
from ..support.errors import InputError
from ..support.units import format_bytes
from .result import Plan
from .solving import solved

Splits = tuple[Split, ...]

SPLIT_HINT = "With --split (split=True in Python) it fits"
_FIRST_CHUNKS, _MOST_CHUNKS, _FEWEST_ROWS = 8, 128, 8
_MOST_ADDED_OPS = 40_000
# Shares of the peak. A chunk that holds less is not halved, and a choice that gains less is not worth more ops.
_SMALL_CHUNK, _SMALL_GAIN = 0.01, 0.004
_SMALL_TIME = 5e-4  # a share of the step's


def plan_with_splits(whole: Problem, task: Task, solver: str) -> Plan:
    """Never worse than the plan that splits nothing, which wins a tie."""
    if not sites_of(whole):
        return solved(whole, task, solver)
    search = SplitSearch(whole, task, solver)
    search.run()
    quick, plain = search.best, search.plain
    plans: list[Plan | None] = [quick] if quick.splits else []
    if plans and (task.control.effort or solver != search.solver):
        plans.insert(0, search.plan(quick.splits, task, solver))
    if not (plans and _rules_out(plain, min(filter(None, plans), key=search.rank), task)):
        plans.insert(0, solved(whole, task, solver))
    return among_splits(min(filter(None, plans), key=search.rank))


def among_splits(plan: Plan) -> Plan:
    """Its proofs hold for its own splits, so they settle the status only where no split could change it."""
    if not sites_of(plan.simulations.whole):
        return plan
    status = plan.status
    if status == "infeasible" and plan.simulations.before.resident_bytes <= (plan.budget_bytes or 0):
        status = "not_found"
    elif status == "optimal" and (plan.added_time > 0 or plan.lower_bound_bytes):
        status = "feasible"
    return replace(plan, status=status, could_split=True)


def with_split_hint(plan: Plan, budget_bytes: int, control: Control) -> Plan:
    """A plan that misses its budget, with a note if a plan with splits was found that meets it."""
    whole = plan.simulations.whole
    if plan.simulations.before.resident_bytes >= budget_bytes:
        return plan
    search = SplitSearch(whole, Task(budget_bytes, control=replace(control, progress=None)), "budget")
    if not (found := search.first_fit()):
        return plan
    note = f"{SPLIT_HINT}: {format_bytes(found.peak_bytes)}, at {found.added_time:+.0%} time or less."
    return replace(plan, notes=(*plan.notes, note))


def _rules_out(plain: Plan, best: Plan, task: Task) -> bool:
    """Whether what was proved for unsplit plans already puts them behind."""
    if (plain.lower_bound_bytes or 0) > max(best.peak_bytes, task.budget_bytes or 0):
        return True
    return task.budget_bytes is not None and plain.fits and best.fits and (plain.lower_bound_us or 0) > best.time_us


class SplitSearch:
    """Sites of one shape, such as every layer's MLP, form a group and share a count. Groups take turns to change it."""

    def __init__(self, whole: Problem, task: Task, solver: str = "budget") -> None:
        self.whole, self.task = whole, replace(task, control=replace(task.control, effort=0))
        self.solver = "mincut" if solver == "mincut" else "budget"
        self.baseline = simulate(whole, whole.baseline).figures
        groups: dict[tuple[int, ...], list[Site]] = {}
        for site in sites_of(whole):
            if site.rows >= 2 * _FEWEST_ROWS:
                groups.setdefault((site.rows, site.batch, *site.widths), []).append(site)
        self.sites = {site.at: site for site in sites_of(whole)}
        self.groups = sorted(groups.values(), key=lambda group: -group[0].largest_bytes)
        self.chunks: dict[str, int] = {}
        self.tried: set[Splits] = {()}
        self.path: list[Splits] = []  # each choice that was the best for a while

    def run(self) -> None:
        self.best = self.plain = solved(self.whole, self.task, self.solver)
        for _ in range(2):
            for group in self.groups:
                self.tune(group)
        for group in self.groups:
            self.thin(group)

    def first_fit(self) -> Plan | None:
        """Split ever more groups, each finely enough to leave most of the room free."""
        room_bytes = (self.task.budget_bytes or 0) - simulate(self.whole, self.whole.baseline).resident_bytes
        for group in self.groups[:2]:
            counts = self.counts(group)
            count = next((count for count in counts if 16 * group[0].largest_bytes <= count * room_bytes), counts[-1])
            self.chunks |= {site.at: count for site in group}
            if self.task.control.should_stop:
                break
            if (plan := self.plan(_splits(self.chunks), self.task, self.solver)) and plan.fits:
                return plan
        return None

    def counts(self, group: Sequence[Site]) -> list[int]:
        """From 1 up: powers of two, or the divisors of the batch where chunks are whole sequences."""
        site, ops = group[0], sum(len(site.layouts) for site in group)
        most = max(2, min(_MOST_CHUNKS, site.rows // _FEWEST_ROWS, _MOST_ADDED_OPS // ops))
        return [
            1,
            *(count for count in range(2, most + 1) if site.allows(count) and (site.batch or count.bit_count() == 1)),
        ]

    def tune(self, group: Sequence[Site]) -> None:
        def improves(count: int) -> bool:
            return self.offer(self.chunks | {site.at: count for site in group})

        def is_large(count: int) -> bool:
            return group[0].largest_bytes > _SMALL_CHUNK * self.best.peak_bytes * count

        at, counts = group[0].at, self.counts(group)
        if at not in self.chunks:
            first = max(count for count in counts if count <= _FIRST_CHUNKS)
            if not (is_large(2) and any(map(improves, (first, *counts[1:2])))):
                return
        start = self.chunks[at]
        finer = (count for count in counts if count > start)
        all(is_large(count // 2) and improves(count) for count in finer)
        if self.chunks[at] == start:
            all(map(improves, (count for count in reversed(counts) if count < start)))

    def thin(self, group: Sequence[Site]) -> None:
        """The peak is at one end of the backward pass, so the sites at the other may not need their split."""
        while len(split := [site.at for site in group if site.at in self.chunks]) > 1 and self.has_room():
            halves = (split[: len(split) // 2], split[len(split) // 2 :])
            if not any(self.offer(self.chunks | dict.fromkeys(half, 1)) for half in halves):
                return

    def has_room(self) -> bool:
        return self.task.budget_bytes is not None and self.best.fits

    def offer(self, chunks: dict[str, int]) -> bool:
        splits = _splits(chunks)
        is_done = self.has_room() and self.best.added_time <= 0
        if splits in self.tried or is_done or self.task.control.should_stop:
            return False
        self.tried.add(splits)
        plan = self.plan(splits, self.task, self.solver, self.best.time_us if self.has_room() else None)
        if plan is None or not self.is_better(plan):
            return False
        self.best, self.chunks = plan, {split.at: split.chunks for split in splits}
        self.path.append(splits)
        return True

    def is_better(self, plan: Plan) -> bool:
        """Finer splits must gain something clear, and coarser ones need only lose nothing."""
        best = self.best
        is_finer = len(plan.simulations.problem.ops) > len(best.simulations.problem.ops)
        if self.task.budget_bytes is not None and plan.fits != best.fits:
            return plan.fits
        if self.has_room():
            return plan.time_us <= best.time_us - is_finer * _SMALL_TIME * self.baseline.time_us
        return plan.peak_bytes <= best.peak_bytes * (1 - is_finer * _SMALL_GAIN)

    def rank(self, plan: Plan) -> tuple[int, float]:
        return max(plan.peak_bytes, self.task.budget_bytes or 0), plan.time_us

    def plan(self, splits: Splits, task: Task, solver: str, to_beat_us: float | None = None) -> Plan | None:
        """None if the splits alone take too long, or clash with an op marked "always"."""
        splits = tuple(
            split for split in splits if split.at in self.sites and self.sites[split.at].allows(split.chunks)
        )
        if sum(len(self.sites[split.at].layouts) * split.chunks for split in splits) > limits.OPS:
            return None
        problem = with_splits(self.whole, splits)
        time_us = simulate(problem, problem.baseline).figures.time_us
        is_too_slow = task.max_added_us is not None and time_us > self.baseline.time_us + task.max_added_us
        if is_too_slow or (to_beat_us is not None and time_us >= to_beat_us):
            return None
        try:
            return solved(problem, task, solver)
        except InputError:
            return None


def _splits(chunks: dict[str, int]) -> Splits:
    return tuple(Split(at, count) for at, count in sorted(chunks.items()) if count > 1)
