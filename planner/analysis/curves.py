"""Memory over the course of a step, in the one form that the pages draw, whatever it was worked out from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..support.documents import Document
from .timeline import Timeline

WEIGHTS, UPDATE_TEMPORARIES = "weights", "optimizer temporaries"
UPDATE, OWN_CODE = "the optimizer's update", "the model's own code"


class Moment(NamedTuple):
    """One run of an op."""

    op: str
    module: str
    time_us: float
    source: str = ""  # as "train.py:12"
    is_rerun: bool = False


class Held(NamedTuple):
    """Some memory, from its first moment to its last. What is there from the start has -1 as its first."""

    name: str
    holder: str
    size: int
    first: int
    last: int
    source: str = ""


@dataclass(frozen=True)
class Curve:
    title: str
    moments: Sequence[Moment]
    backward_at: int
    live_bytes: Sequence[int]  # at each moment, and once more after the last
    held: Sequence[Held]
    rest: str  # the name for what is live beyond `held`
    update_at: int | None = None

    @property
    def peak_bytes(self) -> int:
        return max(self.live_bytes)

    @property
    def peak_at(self) -> int:
        return self.live_bytes.index(self.peak_bytes)

    @property
    def peaks_in_update(self) -> bool:
        return self.update_at is not None and self.peak_at >= self.update_at

    def at_peak(self) -> Counter[str]:
        """Bytes by holder."""
        sizes, moment = Counter[str](), self.peak_at
        for each in self.held:
            if each.first <= moment <= each.last:
                sizes[each.holder] += each.size
        sizes[self.rest] += self.peak_bytes - sizes.total()
        return +sizes


def curve_of(title: str, timeline: Timeline) -> Curve:
    """Of a graph's schedule."""
    ops, seen, moments = {op.name: op for op in timeline.graph.ops}, set[str](), []
    for name in timeline.schedule.steps:
        moments.append(
            Moment(name, timeline.scope(name), timeline.times_us[name], ops[name].source or "", name in seen)
        )
        seen.add(name)
    sources = {name: op.source or "" for op in ops.values() for name in op.outputs}
    held = [
        Held(name, timeline.holder(name), timeline.sizes[name], first, last, sources.get(name, ""))
        for name, first, last in timeline.lifetimes
        if timeline.sizes[name]
    ]
    return Curve(title, moments, len(timeline.schedule.forward), timeline.live_bytes, held, "workspace")


def packed(curves: Iterable[Curve]) -> Document:
    """For a page's script. Each distinct op and storage is written once, and the curves give its number."""
    ops: dict[tuple[str, str, float, str], int] = {}
    storages: dict[tuple[str, int, int, str], int] = {}
    holders: dict[str, int] = {}

    def op_number(moment: Moment) -> int:
        return ops.setdefault((moment.op, moment.module, float(f"{moment.time_us:.6g}"), moment.source), len(ops))

    def storage_number(each: Held) -> int:
        holder = holders.setdefault(each.holder, len(holders))
        return storages.setdefault((each.name, each.size, holder, each.source), len(storages))

    runs = [
        {
            "title": curve.title,
            "steps": list(map(op_number, curve.moments)),
            "reruns": [number for number, moment in enumerate(curve.moments) if moment.is_rerun],
            "turn": curve.backward_at,
            "update": curve.update_at,
            "live": curve.live_bytes,
            "copies": [(storage_number(each), each.first, each.last) for each in curve.held],
            "rest": curve.rest,
        }
        for curve in curves
    ]
    return {"storages": list(storages), "holders": list(holders), "ops": list(ops), "runs": runs}
