"""The dataflow of a tape, without its tensors or their sizes. Like layers share one, at every length of batch.

A *value* is a storage's contents between two writes, and has a number within its tape. A *root* is a value that no
call of the tape can make again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

KEEP, RECOMPUTE = "keep", "recompute"


class Flow(NamedTuple):
    """One call. The tape writes these as plain tuples, which is quicker."""

    function: Any
    mark: str | None  # KEEP or RECOMPUTE, if the user has named its module
    inputs: tuple[int, ...]
    # Each with its place: the position among the results, or ~n for the nth tensor that the call saves for backward.
    made: tuple[tuple[int, int], ...]
    written: tuple[tuple[int, int | None], ...]  # the value before, and the one after unless that is a root

    @property
    def outputs(self) -> list[int]:
        return [value for value, _ in self.made] + [after for _, after in self.written if after is not None]


class Rerun(NamedTuple):
    call: int
    overwritten: tuple[int, ...]
    copied: tuple[int, ...]  # those of them that are wanted as they are
    made: tuple[tuple[int, int], ...]  # as in the flow, but only what is wanted
    written: tuple[tuple[int, int], ...]
    freed: tuple[int, ...]  # nothing reads them after this call


@dataclass(frozen=True, eq=False)
class Program:
    """The calls that make some values again from others."""

    reruns: tuple[Rerun, ...]
    sources: tuple[int, ...]


class Structure:
    def __init__(self, flows: Iterable[Any], saved: tuple[int, ...], free: Collection[int]) -> None:
        self.flows = [Flow(*flow) for flow in flows]
        self.saved = saved  # the values that autograd asked for
        self.free = frozenset(free)  # roots that are alive anyway, such as weights
        self.makers = {value: call for call, flow in enumerate(self.flows) for value in flow.outputs}
        self.functions = frozenset(flow.function for flow in self.flows)
        self.useful = self.behind(saved)
        self.paths: list[str] | None = None  # of each call's module, once a step has been recorded
        self.first_path = ""  # of the segment that they were noted in
        self.sightings = 0
        self.spares: frozenset[int] = frozenset()  # values that autograd does not save, and that a plan may keep
        self.spares_at_floor: frozenset[int] = frozenset()
        # What `Room` has worked out for it.
        self.marks: list[str | None] | None = None
        self.ladders: dict[Any, Any] = {}
        self.rungs: dict[Any, list[Any]] = {}
        self.prices: dict[int, float] = {}
        self._programs: dict[Any, Program | None] = {}

    def behind(self, values: Iterable[int]) -> frozenset[int]:
        found, pending = set(values), list(values)
        while pending:
            if (call := self.makers.get(pending.pop())) is not None:
                new = set(self.flows[call].inputs) - found
                found |= new
                pending += new
        return frozenset(found)

    def program(self, at_hand: Sequence[int], wanted: Sequence[int]) -> Program | None:
        """None if what is at hand is not enough."""
        if (key := (tuple(at_hand), tuple(wanted))) not in self._programs:
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.clear()
            self._programs[key] = self._program(frozenset(at_hand), frozenset(wanted))
        return self._programs[key]

    def _program(self, at_hand: frozenset[int], wanted: frozenset[int]) -> Program | None:
        """Walks the calls backwards, knowing which values are still to be read."""
        needed, reruns = set(wanted), []
        for call in reversed(range(len(self.flows))):
            flow = self.flows[call]
            made = tuple(pair for pair in flow.made if pair[0] in needed and pair[0] not in at_hand)
            written = tuple(
                (before, after)
                for before, after in flow.written
                if after is not None and after in needed and after not in at_hand
            )
            if made or written:
                overwritten = tuple(before for before, _ in flow.written)
                copied = tuple(before for before in overwritten if before in needed or before in at_hand)
                freed = tuple(value for value in dict.fromkeys(flow.inputs) if value not in needed)
                reruns.append(Rerun(call, overwritten, copied, made, written, freed))
                needed.update(flow.inputs)
        if any(value not in at_hand and value not in self.makers for value in needed):
            return None
        return Program(tuple(reversed(reruns)), tuple(sorted(needed & at_hand)))


_MOST_PROGRAMS = 256


@dataclass(frozen=True, eq=False)
class Segment:
    """What a finished tape was. It holds no tensor, so a report may keep it."""

    serial: int  # of its tape
    structure: Structure
    sizes: Sequence[int]  # by value
    path: str
    made_bytes: int
    largest_bytes: int
    measures: tuple[int, ...]  # the temporaries of its passes grow no faster than the fastest of these
    origins: Mapping[int, tuple[int, int]]  # of its roots: the serial of the tape that made each, and its value there
    untaped_bytes: int  # of the saved tensors that are no value of it, such as a DTensor

    def path_of(self, call: int) -> str:
        if (paths := self.structure.paths) is None:
            return self.path
        first = self.structure.first_path
        return self.path + paths[call][len(first) :] if f"{paths[call]}.".startswith(f"{first}.") else paths[call]

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, values))
