"""From a record to a verified plan, and from that to what a later step does at each op and each unpacking."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.schedule import Schedule
from ...memory.problem import prepare
from ...passes.settings import Settings
from ...pipeline.planning import make_plan
from ...pipeline.replay import replay_schedule
from ...pipeline.result import Plan
from ...solvers.task import Control
from .holding import Rerun
from .kernels import Call
from .recipes import Key
from .record import Record, StepGraph

# Training waits for the solver, and on a step's record a longer search gains little.
SEARCH = Control(effort=0.02)
_MOST_TRIES = 3


class PlannedOp(NamedTuple):
    type: str
    most_bytes: int
    workspace_bytes: int
    keeps: tuple[bool, ...]  # for each result
    runs_again: bool


class PlannedRead(NamedTuple):
    reruns: tuple[Rerun, ...]
    is_last: bool


@dataclass(frozen=True, repr=False)
class Policy:
    plan: Plan
    graph: StepGraph
    ops: dict[Key, PlannedOp]
    reads: dict[Key, PlannedRead]
    sources: frozenset[Key]  # the values that reruns read


class Planner:
    """Plans one record. `is_sharded` keeps each rerun next to its use, which is when its unit has its weights."""

    def __init__(
        self, record: Record, times_us: dict[Call, float], extra_bytes: int, settings: Settings, is_sharded: bool
    ) -> None:
        self.exact, self.loose = (record.graph(times_us, extra_bytes, is_exact) for is_exact in (True, False))
        self.problem, self.loose_problem = (prepare(each.graph, settings) for each in (self.exact, self.loose))
        self.record, self.is_sharded = record, is_sharded

    def within(self, budget_bytes: int | None) -> Plan:
        """The quickest plan found that fits, or else the lowest. None asks for the lowest."""
        if budget_bytes is None:
            plan = self._verified(make_plan(self.loose_problem, "min", control=SEARCH).schedule, None)
            return replace(plan, budget_bytes=plan.peak_bytes)
        if not self.problem.has_always:
            plain = replay_schedule(self.problem, self.problem.baseline, "budget", budget_bytes)
            if plain.fits:
                return plain
        plans, aim_bytes = [], budget_bytes
        for _ in range(_MOST_TRIES):
            found = make_plan(self.loose_problem, max(0, aim_bytes), control=SEARCH)
            plans.append(self._verified(found.schedule, budget_bytes))
            if plans[-1].fits or not found.fits:
                break
            aim_bytes = min(aim_bytes, found.peak_bytes) - (plans[-1].peak_bytes - budget_bytes)
        return min(plans, key=lambda plan: plan.peak_bytes)

    def _verified(self, schedule: Schedule, budget_bytes: int | None) -> Plan:
        """A rerun can happen only when backward unpacks a tensor, so each moves to the next."""
        stage_of = {reads[0][0]: name for name, reads in self.exact.reads.items()}
        due: dict[str, list[str]] = defaultdict(list)
        waiting, ran = [], set()
        for name in schedule.steps:
            if name in ran:
                waiting.append(name)
            elif name in self.loose.reads and (stage := stage_of.get(self.loose.reads[name][0][0])):
                due[stage], waiting = waiting, []
            ran.add(name)
        baseline = self.problem.baseline
        backward = self._useful([(name, stage) for stage in baseline.backward for name in (*due.get(stage, ()), None)])
        return replay_schedule(self.problem, Schedule(baseline.forward, backward), "budget", budget_bytes)

    def _useful(self, steps: list[tuple[str | None, str]]) -> tuple[str, ...]:
        """Without the reruns that no unpacking needs. An entry is a rerun or None, and the op that it precedes."""
        ops, needed = self.problem.ops, dict[str, str]()  # by value: the stage that needs it next
        placed: dict[str, list[str]] = defaultdict(list)
        order = {name: index for index, name in enumerate(self.problem.baseline.backward)}
        for name, stage in reversed(steps):
            if name is None:
                needed |= {value: stage for _, value in self.exact.reads.get(stage, ()) if value}
            elif wanted := [needed.pop(value) for value in ops[name].outputs if value in needed]:
                stage = min(wanted, key=order.__getitem__) if self.is_sharded else stage
                placed[stage].append(name)
                for value in ops[name].inputs:
                    needed[value] = min(stage, needed.get(value, stage), key=order.__getitem__)
        return tuple(name for stage in order for name in (*reversed(placed.get(stage, ())), stage))

    def policy(self, plan: Plan) -> Policy:
        """Walks the schedule backwards, knowing which values are still to be read from their present copy."""
        graph, ops, notes = self.exact, self.problem.ops, self.record.notes
        first_runs = {name: step for step, name in reversed(list(enumerate(plan.schedule.steps)))}
        wanted: set[str] = set()
        kept: set[Key] = set()
        sources: set[Key] = set()
        reads: dict[Key, PlannedRead] = {}
        first_read: Key = ()
        for step, name in reversed(list(enumerate(plan.schedule.steps))):
            for key, value in reversed(graph.reads.get(name, ())):
                reads[first_read := key] = PlannedRead((), value not in wanted)
                wanted.update([value] if value else [])
            if name not in graph.ops:
                continue
            held = frozenset(graph.values[value].key for value in ops[name].outputs if value in wanted)
            wanted.difference_update(ops[name].outputs)
            if step == first_runs[name]:
                kept |= held
                continue
            dropped = tuple(graph.values[value].key for value in ops[name].inputs if value not in wanted)
            wanted.update(ops[name].inputs)
            sources.update(graph.values[value].key for value in ops[name].inputs)
            reruns = (Rerun(graph.ops[name].key, held, dropped), *reads[first_read].reruns)
            reads[first_read] = reads[first_read]._replace(reruns=reruns)
        again = plan.schedule.reruns
        planned = {
            op.key: PlannedOp(
                op.call.type,
                op.new_bytes,
                op.call.workspace_bytes,
                tuple(notes.values[number].key in kept for number in op.outputs),
                name in again,
            )
            for name, op in graph.ops.items()
        }
        return Policy(plan, graph, planned, reads, frozenset(sources))


def with_bound(plan: Plan) -> Plan:
    """With what the solver proves for the exact graph, where even a rerun inside forward is allowed."""
    proved = make_plan(plan.simulations.problem, max(plan.peak_bytes, plan.budget_bytes or 0), control=SEARCH)
    return replace(plan, lower_bound_us=proved.lower_bound_us)
