"""What a graph holds before any plan: each value's size, and what is live at the peak."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..ir.modules import Modules
from ..ir.optypes import base_name
from ..ir.shapes import Dim
from ..memory.problem import Problem
from ..memory.simulate import Copy, Simulation
from ..pipeline.card import card_notes
from ..pipeline.solving import notes_on


def inspection(baseline: Simulation) -> dict[str, Any]:
    """The document that `recompute inspect --json` prints."""
    problem, step = baseline.problem, baseline.peak_step
    graph = problem.graph
    values: dict[str, dict[str, Any]] = {name: {"bytes": size} for name, size in problem.sizes.items()}
    for name, value in graph.values.items():
        if value.view_of is not None:
            values[name]["view_of"] = value.view_of
    role_of = _Roles(baseline, step)
    return {
        "name": graph.name,
        "device": problem.device.name,
        "dims": problem.sizer.dims,
        "ops": {"forward": len(graph.forward), "backward": len(graph.backward or ())},
        "removed": [op.name for op in problem.original.ops if op.name not in problem.ops],
        "baseline": dict(vars(baseline.figures)),
        "resident_bytes": baseline.resident_bytes,
        "unbound_values": len(problem.unbound),
        "notes": [*notes_on(problem), *card_notes(problem, baseline.figures.peak_bytes)],
        "peak": {
            "step": step,
            "op": op_at(baseline, step),
            "bytes_by_role": bytes_by_role(baseline, step),
            "live": [{"name": c.name, "bytes": c.bytes, "role": role_of(c)} for c in baseline.live_at(step)],
        },
        "values": values,
    }


@dataclass(frozen=True)
class Alike:
    """Values of one size that ops of one type make in the same place of each repeated layer."""

    name: str  # the first one's
    module: str
    op_type: str
    bytes: int
    count: int

    @property
    def total_bytes(self) -> int:
        return self.count * self.bytes


def group_alike(problem: Problem, modules: Modules, names: Iterable[str]) -> list[Alike]:
    """Most bytes first. Ungrouped, a deep model's largest values would be one value over and over."""
    groups: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    parameters = set(problem.graph.parameters)
    for name in names:
        if op := problem.producers.get(name):
            groups[modules.folded(modules.scope_of[op.name]), base_name(op.op), problem.sizes[name]].append(name)
        else:
            groups["", "parameter" if name in parameters else "input", problem.sizes[name]].append(name)
    found = [Alike(members[0], *key, len(members)) for key, members in groups.items()]
    return sorted(found, key=lambda group: -group.total_bytes)


def shape_of(problem: Problem, name: str) -> list[Dim] | None:
    """With each bound dimension as its size."""
    shape = problem.graph.values[name].shape
    return None if shape is None else [dim if (size := problem.sizer.bound(dim)) is None else size for dim in shape]


def op_at(simulation: Simulation, step: int) -> str | None:
    steps = simulation.schedule.steps
    return steps[step] if step < len(steps) else None


def bytes_by_role(simulation: Simulation, step: int) -> dict[str, int]:
    """The live bytes at a step, by why they are live, largest first."""
    role_of, totals = _Roles(simulation, step), Counter[str]()
    for copy in simulation.live_at(step):
        totals[role_of(copy)] += copy.bytes
    if (op := op_at(simulation, step)) is not None:
        totals["workspace"] = simulation.problem.workspace_bytes[op]
    return dict((+totals).most_common())


class _Roles:
    def __init__(self, simulation: Simulation, step: int) -> None:
        problem, op = simulation.problem, op_at(simulation, step)
        self.turn = len(simulation.schedule.forward)
        self.parameters = set(problem.graph.parameters)
        self.gradients = {problem.storage_of[name] for name in problem.graph.gradients}
        operands = () if op is None else problem.ops[op].inputs + problem.ops[op].outputs
        self.operands = {problem.storage_of[name] for name in operands}

    def __call__(self, copy: Copy) -> str:
        if copy.born < 0:
            return "parameters" if copy.name in self.parameters else "inputs and state"
        if copy.kept:
            return "gradients" if copy.name in self.gradients else "outputs"
        if copy.name in self.operands:
            return "operands"
        return "saved activations" if copy.born < self.turn <= copy.last_read else "temporaries"
