"""What a plan keeps, recomputes and splits, by module, with repeated layers folded into one row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from ..ir.modules import number_ranges
from ..ir.optypes import base_name
from ..pipeline.result import Plan
from ..support.documents import Document
from ..support.names import listed
from .holdings import Holder, Holders, splitting_us


def choices(plan: Plan) -> list[Document]:
    """In the model's order. Recomputed bytes count each storage once, however often it is made."""
    problem = plan.simulations.problem
    holders = Holders(problem)
    kept: dict[Holder, list[str]] = defaultdict(list)
    remade: dict[Holder, list[str]] = defaultdict(list)
    added_us = defaultdict(float, splitting_us(holders, problem) if plan.splits else {})
    for name in plan.saved:
        kept[holders.of_op(problem.producers[name].name)].append(name)
    for op, extra_runs in plan.schedule.reruns.items():
        added_us[holders.of_op(op)] += extra_runs * problem.times_us[op]
        remade[holders.of_op(op)] += (name for name in problem.ops[op].outputs if problem.storage_of[name] == name)
    chunked: dict[Holder, list[str]] = defaultdict(list)
    for entry in problem.graph.forward if plan.splits else ():
        if entry.attrs.get("chunk") == 0 and entry.name not in problem.whole.ops and "split_of" in entry.attrs:
            chunked[holders.of_op(entry.name)].append(entry.name)
    return [
        {
            "name": f"{holder[1]} ops" if holder[0] == "op type" else _joined(*holder[1:]),
            "kept": _storages(holders, kept[holder]),
            "recomputed": _storages(holders, remade[holder]),
            "split": _split(holders, chunked[holder]),
            "added_us": added_us[holder],
        }
        for holder in dict.fromkeys([*map(holders.of_op, problem.ops), *added_us])
        if kept[holder] or remade[holder] or chunked[holder] or added_us[holder]
    ]


def _joined(module: str, part: str) -> str:
    return f"{module}{' ' if part.startswith('(') else '.'}{part}" if part else module


def _storages(holders: Holders, names: list[str]) -> Document | None:
    problem = holders.problem
    by_type: Counter[str] = Counter()
    for name in names:
        by_type[base_name(problem.producers[name].op)] += problem.sizes[name]
    if not by_type.total():
        return None
    layers = _layers(holders, (problem.producers[name].name for name in names))
    return {"bytes": by_type.total(), "layers": layers, "types": listed([name for name, _ in by_type.most_common()])}


def _split(holders: Holders, ops: list[str]) -> Document | None:
    counts = sorted({holders.problem.ops[name].attrs["chunks"] for name in ops})
    return {"chunks": " or ".join(map(str, counts)), "layers": _layers(holders, ops)} if ops else None


def _layers(holders: Holders, ops: Iterable[str]) -> str:
    modules = holders.modules
    numbers = {parts[1] for scope in {modules.scope_of[op] for op in ops} if (parts := modules.split(scope))}
    ranges = number_ranges(list(numbers)).strip("{}").replace("..", "-").replace(",", ", ")
    return ranges and f"layer{'s' * (len(numbers) > 1)} {ranges}"
