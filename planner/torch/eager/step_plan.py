"""A finished step as a graph and a schedule, for the verifier to check and the report to show.

Each taped call is an op. All that no tape can make again, such as weights and gradients, is *background*: one value
that is handed from pass to pass. A pass's other work is one op, a *stage*, which in backward reads all that its tape
saved. A value that came back from the host is made by a `fetch`, an op with no inputs that runs again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ...ir.graph import Graph, Op, Value
from ...ir.schedule import Schedule
from ...memory.problem import prepare
from ...passes.settings import Settings
from ...pipeline.planning import make_plan
from ...pipeline.replay import replay_schedule
from ...pipeline.result import Plan
from ...solvers.task import Control
from .costs import Costs
from .meter import Pass
from .record import BACKWARD
from .structure import Segment

RESIDENT = "weights and state"
SEARCH = Control(effort=0.02)  # on a step's graph, a longer search proves little more


def plan_of(passes: Sequence[Pass], costs: Costs, shift_bytes: int, budget_bytes: int | None) -> Plan:
    """`shift_bytes` is what the step held throughout, beyond what its record's step held."""
    builder = _Builder(
        [each for each in passes if each.note is not None or each.segment is not None], costs, shift_bytes
    )
    problem = prepare(builder.graph(), Settings(device=costs.rates))
    plan = replay_schedule(problem, builder.schedule, "budget", budget_bytes)
    proved = make_plan(problem, max(plan.peak_bytes, budget_bytes or 0), control=SEARCH)
    return replace(plan, lower_bound_us=proved.lower_bound_us)


@dataclass
class _Taped:
    segment: Segment
    values: dict[int, str] = field(default_factory=dict)
    ops: dict[int, str] = field(default_factory=dict)


class _Builder:
    def __init__(self, passes: list[Pass], costs: Costs, shift_bytes: int) -> None:
        self.costs, self.values = costs, dict[str, Value]()
        self.tapes: dict[int, _Taped] = {}
        self.phases: tuple[list[Op], list[Op]] = ([], [])
        self.steps: tuple[list[str], list[str]] = ([], [])
        self._count = 0
        segments = {each.segment.serial: each.segment for each in passes if each.segment is not None}
        self.makers = {
            (serial, value): segments[serial].origins.get(value, (serial, value))
            for each in passes
            for serial, value in each.fetches
            if serial in segments
        }
        self.fetches: dict[tuple[int, int], str | None] = dict.fromkeys(self.makers.values())
        bodies = [self._body(each) for each in passes]
        levels = [shift_bytes + (each.note.own_start.at(each.scale) if each.note else 0) for each in passes]
        live = self._live_bytes(bodies)
        backgrounds = [max(0, level - held) for level, held in zip(levels, live, strict=True)]
        resident_bytes = min((size for size, each in zip(backgrounds, passes, strict=True) if each.note), default=0)
        self.values[RESIDENT] = Value(bytes=resident_bytes)
        phase = 0
        for number, (each, (ops, reads)) in enumerate(zip(passes, bodies, strict=True)):
            phase = max(phase, each.key.phase == BACKWARD)
            self._add(phase, number, each, ops, reads, max(0, backgrounds[number] - resident_bytes))
        self.schedule = Schedule(*map(tuple, self.steps))

    def graph(self) -> Graph:
        forward, backward = map(tuple, self.phases)
        return Graph("the step", self.values, parameters=(RESIDENT,), forward=forward, backward=backward)

    def _body(self, current: Pass) -> tuple[list[Op], tuple[str, ...]]:
        """The ops of a forward pass, and the values that a backward pass reads."""
        if (segment := current.segment) is None:
            return [], ()
        if current.key.phase == BACKWARD:
            taped = self.tapes.get(segment.serial)
            return [], tuple(
                taped.values[value] for value in segment.structure.saved if value in taped.values
            ) if taped else ()
        self.tapes[segment.serial] = taped = _Taped(segment)
        for value, (key, made_as) in segment.origins.items():
            if key in self.tapes and made_as in self.tapes[key].values:
                taped.values[value] = self.tapes[key].values[made_as]
        ops = []
        for call, (flow, cost) in enumerate(zip(segment.structure.flows, self.costs.of_calls(segment), strict=True)):
            name = taped.ops[call] = f"{cost.type.rpartition('.')[2]}_{self._count}"
            self._count += 1
            inputs = tuple(taped.values[value] for value in flow.inputs if value in taped.values)
            for position, value in enumerate(flow.outputs):
                taped.values[value] = f"{name}.{position}" if position else name
                self.values[taped.values[value]] = Value(bytes=segment.sizes[value])
            fetched = [value for value in flow.outputs if (segment.serial, value) in self.fetches]
            # With `replayable`, a random op's first run keeps its place, and it may run again.
            ops.append(
                Op(
                    name,
                    cost.type,
                    inputs,
                    tuple(taped.values[value] for value in flow.outputs if value not in fetched),
                    time_us=cost.time_us,
                    workspace_bytes=max(0, cost.need_bytes - segment.bytes_of(flow.outputs)),
                    random=True,
                    replayable=True,
                    scope=segment.path_of(call),
                )
            )
            ops += [self._fetch(segment, call, value) for value in fetched]
        return ops, ()

    def _fetch(self, segment: Segment, call: int, value: int) -> Op:
        made = self.tapes[segment.serial].values[value]
        name = self.fetches[segment.serial, value] = f"fetch_{made}"
        return Op(name, "fetch", (), (made,), time_us=0.0, random=True, replayable=True, scope=segment.path_of(call))

    def _live_bytes(self, bodies: list[tuple[list[Op], tuple[str, ...]]]) -> list[int]:
        """Of the graph's own values at the start of each pass, with no plan."""
        born, last = dict[str, int](), dict[str, int]()
        for number, (ops, reads) in enumerate(bodies):
            last |= dict.fromkeys((*reads, *(name for op in ops for name in op.inputs)), number)
            born |= dict.fromkeys((name for op in ops for name in op.outputs), number)
        change = [0] * (len(bodies) + 1)
        for name, end in last.items():
            change[born[name] + 1] += self.values[name].bytes or 0
            change[end + 1] -= self.values[name].bytes or 0
        return list(accumulate(change))[:-1]

    def _add(self, phase: int, number: int, current: Pass, ops: list[Op], reads: tuple[str, ...], size: int) -> None:
        note, background = current.note, f"background_{number}"
        self.values[background] = Value(bytes=size)
        time_us, rise_bytes = 0.0, 0
        if note is not None:
            time_us = current.scale * self.costs.time_us(note.ops) - sum(op.time_us or 0 for op in ops)
            # A forward pass's own ops account for its rise, unless they are not on the tape.
            is_taped = sum(op.time_us or 0 for op in ops) > time_us
            rise_bytes = 0 if is_taped else note.rise.at(current.scale)
        scope = current.key.path
        start = Op(background, "background", outputs=(background,), time_us=0.0, effect=True)
        stage = Op(
            f"stage_{number}",
            "stage",
            (background, *reads),
            time_us=max(0, time_us),
            workspace_bytes=rise_bytes,
            effect=True,
            scope=scope,
        )
        self.phases[phase].extend([start, *ops, stage])
        reruns = [
            self.tapes[key].ops[rerun.call]
            for key, program in current.reruns
            if key in self.tapes
            for rerun in program.reruns
        ]
        fetches = (self.fetches[self.makers[key]] for key in current.fetches if key in self.makers)
        self.steps[phase].extend(
            [background, *dict.fromkeys(filter(None, fetches)), *reruns, *(op.name for op in ops), stage.name]
        )
