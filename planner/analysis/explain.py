"""Why a plan saves or recomputes something, and what the other choice would cost, found by planning again."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..ir.graph import Graph, Op, walk
from ..ir.modules import Modules
from ..memory.policy import is_cheap, why_not_rerun
from ..memory.problem import Problem, prepare
from ..memory.simulate import Simulation
from ..passes.overrides import OpFinder
from ..pipeline.card import with_card_notes
from ..pipeline.planning import plan_for, with_hints
from ..pipeline.replay import replay_file
from ..pipeline.request import Request
from ..pipeline.result import Plan, Simulations, split_keys
from ..support.documents import Document
from ..support.errors import InputError, quote, suggest
from ..support.names import listed
from ..support.units import format_bytes, format_time
from .holdings import Holders, holdings
from .inspection import op_at, shape_of
from .obstacles import obstacles
from .source_lines import lines_at_peak, with_main_lines

SAVED, RECOMPUTED = "saved", "recomputed"
_OTHER_CHOICE = {SAVED: "recompute", RECOMPUTED: "keep"}
_ALWAYS_LIVE = {
    "parameter": "It is a parameter, so it is live throughout, whatever the plan.",
    "input": "It is an input of the step, so it is live throughout, whatever the plan.",
    "output": "It is an output, so it lives from when it is made to the end, whatever the plan.",
    "gradient": "It is a gradient, so it lives from when it is made to the end, whatever the plan.",
    "grad_output": "It arrives when backward starts, and no op can make it again.",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    plan: Plan
    _document: Document

    def to_json(self) -> Document:
        """What `recompute explain --json` prints."""
        return dict(self._document)


def explain(graph: Graph, name: str | None, request: Request) -> Explanation:
    if request.file is not None:
        replayed = replay_file(graph, request.file, request.settings, any_graph=True)
        return explain_plan(with_card_notes(replayed), name, request)
    problem = prepare(graph, request.settings)
    if name is not None:
        subjects(problem, name)  # a typo should not have to wait for the search
    plan = with_card_notes(with_hints(plan_for(problem, request), request))
    return Explanation(plan, explain_peak(plan) if name is None else explain_name(plan, name, request))


def explain_plan(plan: Plan, name: str | None, request: Request) -> Explanation:
    if name is None:
        return Explanation(plan, explain_peak(plan))
    problem = plan.simulations.problem
    subjects(problem if name in problem.graph.values else plan.simulations.whole, name)
    return Explanation(plan, explain_name(plan, name, _request_behind(plan, request)))


def _request_behind(replayed: Plan, request: Request) -> Request:
    """A plan file with no budget is either the minimum cut, or best compared at its own peak."""
    request = replace(request, split=request.split or bool(replayed.splits))
    if replayed.budget_bytes is None and plan_for(replayed.simulations.whole, request).schedule == replayed.schedule:
        return request
    return replace(request, budget=replayed.peak_bytes if replayed.budget_bytes is None else replayed.budget_bytes)


def explain_peak(plan: Plan) -> dict[str, Any]:
    """The document that `recompute explain --json` prints when it is given no name."""
    before, after = plan.simulations.before, plan.simulations.after
    holders = Holders(after.problem)
    return {
        **_heading(plan),
        "baseline_peak_op": op_at(before, before.peak_step),
        "peak_op": op_at(after, after.peak_step),
        "baseline_peak_source": _source_at_peak(before),
        "peak_source": _source_at_peak(after),
        "live": with_main_lines(holdings(holders, before, after), holders, before, after),
        "lines": lines_at_peak(before, after),
        "obstacles": obstacles(holders, after),
    }


def _source_at_peak(simulation: Simulation) -> str | None:
    name = op_at(simulation, simulation.peak_step)
    return name and simulation.problem.ops[name].source


def subjects(problem: Problem, name: str) -> list[str]:
    """The values that a name stands for: itself, an op's outputs, or all that a pattern matches."""
    if name in problem.graph.values:
        return [name]
    op = next((op for op in walk(problem.original.ops) if op.name == name), None) or problem.ops.get(name)
    if op and not op.outputs:
        raise InputError(f"op {quote(name)} makes no value, so there is nothing to save or recompute")
    if op:
        return list(op.outputs)
    finder = OpFinder(problem.graph)
    if not (ops := finder.matching(name)):
        hint = suggest(name, problem.graph.values) or finder.hint(name)
        raise InputError(f"no value, op, op type or module is called {quote(name)}.{hint}")
    return [output for op in ops for output in op.outputs if problem.storage_of[output] == output]


def explain_name(plan: Plan, name: str, request: Request) -> dict[str, Any]:
    """The document for one name. `request` is what the plan was asked for, and what each alternative is asked for."""
    problem, fates = plan.simulations.whole, _Fates(plan, request)
    names = [name] if name in plan.simulations.problem.graph.values else subjects(problem, name)
    values = sorted(map(fates.describe, names), key=lambda value: -value["bytes"])
    options = {
        _OTHER_CHOICE[value["fate"]]: _pattern(problem, name, value["storage"])
        for value in reversed(values)
        if value["can_change"]
    }
    # A plan from a file may be another tool's, so alternatives are measured against one made as they are.
    reference = plan_for(problem, request) if options and plan.solver == "check" else plan
    alternatives = [_alternative(reference, request, option, pattern) for option, pattern in sorted(options.items())]
    return {**_heading(plan), "subject": name, "values": values, "alternatives": alternatives}


def _heading(plan: Plan) -> dict[str, Any]:
    return {
        "name": plan.simulations.problem.graph.name,
        "budget_bytes": plan.budget_bytes,
        "status": plan.status,
        "baseline": dict(vars(plan.baseline)),
        **vars(plan.simulations.after.figures),
        **split_keys(plan),
        "notes": list(plan.notes),
    }


def _pattern(problem: Problem, name: str, storage: str) -> str:
    if name not in problem.graph.values and name not in problem.ops:
        return name
    # "mm" may be one value's name and many ops' type.
    return "name:" + "".join(c if c not in "{,}" else "?" for c in glob.escape(storage))


def _alternative(reference: Plan, request: Request, option: str, pattern: str) -> dict[str, Any]:
    problem, entry = reference.simulations.whole, {"option": f"--{option}", "pattern": pattern}
    patterns: dict[str, Any] = {option: (*getattr(problem.settings, option), pattern)}
    try:
        other = plan_for(prepare(problem.original, replace(problem.settings, **patterns)), request)
    except InputError as error:
        return {**entry, "error": str(error).removeprefix(f"{problem.original.label}: ")}
    figures, then = vars(other.simulations.after.figures), vars(reference.simulations.after.figures)
    now, earlier = other.schedule.reruns, reference.schedule.reruns
    return {
        **entry,
        "fits": other.fits,
        **figures,
        "change": {key: figures[key] - then[key] for key in figures},
        "now_recomputed": _dearest_first(other.simulations.problem, (name for name in now if name not in earlier)),
        "no_longer_recomputed": _dearest_first(
            reference.simulations.problem, (name for name in earlier if name not in now)
        ),
    }


def _dearest_first(problem: Problem, ops: Iterable[str]) -> list[str]:
    """Without the views, which allocate nothing and only follow their bases."""
    allocating = (op for op in ops if any(problem.storage_of[name] == name for name in problem.ops[op].outputs))
    return sorted(allocating, key=lambda op: -problem.times_us[op])


class _Fates:
    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan, self.problem, self.request = plan, plan.simulations.problem, request
        self.is_cut = request.budget is None and request.max_slowdown is None
        graph, storage_of = self.problem.graph, self.problem.storage_of
        self.saved, self.reruns = set(plan.saved), plan.schedule.reruns
        after = plan.simulations.after
        self.at_peak = {copy.name for copy in after.live_at(after.peak_step)}
        self.in_forward, self.runs_in_forward = set(self.problem.baseline.forward), set(plan.schedule.forward)
        self.scope_of = Modules(graph).scope_of
        roles = ("grad_output", "gradient", "output", "input", "parameter")
        self.roles = {storage_of[name]: role for role in roles for name in getattr(graph, f"{role}s")}
        self.readers: dict[str, list[str]] = {}
        for op in map(self.problem.ops.__getitem__, dict.fromkeys(plan.schedule.backward)):
            if any(storage_of[name] == name for name in op.outputs) or not op.outputs:
                for name in dict.fromkeys(storage_of[name] for name in op.inputs):
                    self.readers.setdefault(name, []).append(op.name)
        self.original_marks = {op.name: op.recompute for op in self.problem.original.ops}

    def describe(self, name: str) -> dict[str, Any]:
        problem = self.problem
        if name not in problem.storage_of and (op := problem.whole.producers.get(name)) and problem.splits:
            return self.describe_chunks(name, op)
        value, storage, maker = problem.graph.values[name], problem.storage_of.get(name), problem.producers.get(name)
        fate, reasons = self.fate(storage)
        if storage not in (None, name):
            reasons = [f"It is a view of {storage}, and shares its memory and its fate.", *reasons]
        op = problem.producers.get(storage or "")
        return {
            "name": name,
            "storage": storage,
            "bytes": problem.sizes[storage or name],
            "dtype": value.dtype,
            "shape": shape_of(problem, name),
            "op": maker and maker.name,
            "op_type": maker and maker.op,
            "scope": maker and self.scope_of[maker.name],
            "source": maker and maker.source,
            "fate": fate,
            "live_at_peak": storage in self.at_peak,
            "why": reasons,
            "can_change": bool(op and fate in _OTHER_CHOICE and self.is_free(op)),
        }

    def describe_chunks(self, name: str, op: Op) -> dict[str, Any]:
        """A value that splitting has replaced, told by its first chunk."""
        chunks = (chunk for chunk in self.problem.graph.ops if chunk.attrs.get("split_of") == op.name)
        first = next((chunk for chunk in chunks if chunk.attrs.get("chunk") == 0), None)
        if first is None:
            before = self.plan.simulations.before
            unplanned = replace(self.plan, simulations=Simulations(before, before))
            return {
                **_Fates(unplanned, self.request).describe(name),
                "fate": "unused",
                "why": ["The plan's splits leave no use for it."],
                "can_change": False,
            }
        entry = self.describe(first.outputs[op.outputs.index(name)])
        split = f"It is split: {first.attrs['chunks']} chunks make it a part at a time. This is about the first."
        return {**entry, "why": [split, *entry["why"]]}

    def is_free(self, op: Op) -> bool:
        return (
            op.name in self.in_forward
            and op.name in self.problem.whole.ops
            and not op.recompute
            and not why_not_rerun(op)
        )

    def fate(self, storage: str | None) -> tuple[str, list[str]]:
        if storage is None:
            return "unused", ["The step does not hold it: it feeds no result, or exists only inside a block."]
        if role := self.roles.get(storage):
            return role, [_ALWAYS_LIVE[role]]
        op = self.problem.producers[storage]
        if storage in self.saved and not (op.name in self.reruns and op.recompute == "always"):
            return SAVED, list(self.why_saved(storage, op))
        if op.name in self.reruns:
            return RECOMPUTED, list(self.why_recomputed(storage, op))
        if op.name in self.runs_in_forward:
            return "temporary", ["Backward does not read it, so it is freed after its last use in forward."]
        if op.name in self.in_forward:
            return "temporary", ["Only backward needs it, so the plan makes it there, once, at no added time."]
        return "temporary", ["Backward makes it, and frees it after its last use."]

    def why_saved(self, storage: str, op: Op) -> Iterator[str]:
        yield self.need(storage)
        if reason := self.mark(op) or why_not_rerun(op):
            yield f"It cannot be made again: {op.name} {reason}."
        elif self.is_cut and not is_cheap(op, self.problem):
            yield f"Without a budget only cheap ops run again, and {op.name} is not one: it takes {self.cost(op)}."
        elif op.name in self.reruns:
            yield f"It is also made again, which takes {self.cost(op)}."
        else:
            yield f"Making it again would take {self.cost(op)}, {self.inputs(op)}."

    def why_recomputed(self, storage: str, op: Op) -> Iterator[str]:
        yield self.need(storage)
        if reason := self.mark(op):
            yield f"It may not be saved: {op.name} {reason}."
        extra = self.reruns[op.name]
        again = "again" if extra == 1 else f"{extra} more times"
        yield f"{op.name} runs {again}, which takes {self.cost(op, extra)}, {self.inputs(op)}."

    def mark(self, op: Op) -> str | None:
        if op.recompute is None or self.original_marks.get(op.name):
            return op.recompute and f'is marked "{op.recompute}"'
        return "matches --keep" if op.recompute == "never" else "matches --recompute"

    def need(self, storage: str) -> str:
        readers = self.readers.get(storage, [])
        if own := [name for name in readers if name not in self.in_forward]:
            return f"Backward reads it, in {listed(own)}."
        if readers:
            return f"No gradient op reads it, but {listed(readers)} must, to run in backward."
        return "No gradient op reads it."

    def cost(self, op: Op, runs: int = 1) -> str:
        time_us = runs * self.problem.times_us[op.name]
        return f"{format_time(time_us)} ({time_us / (self.plan.baseline.time_us or 1):.2%} of the step)"

    def inputs(self, op: Op) -> str:
        storages = dict.fromkeys(self.problem.storage_of[name] for name in op.inputs)
        gone = [name for name in storages if name not in self.saved and name not in self.roles]
        if not gone:
            return "from values that are kept anyway"
        size = format_bytes(sum(self.problem.sizes[name] for name in gone))
        return f"and needs {listed(gone)} ({size}), which {'is' if len(gone) == 1 else 'are'} not saved"
