"""What a recorded step has shown of each of its passes, in a form that holds for other sizes too.

A *pass* is the forward or the backward of one segment, or the user's own code after a call of the model. Its figures
are relative to its own start, so they hold whatever else the step does. Each figure has a part that is fixed, such as
the gradient of a weight, and a part that scales with the pass's own tensors.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .inputs import Inputs
from .op_calls import OpCall
from .stock_blocks import Snapshot, Twins
from .structure import Segment

FORWARD, AFTER, BACKWARD = "forward", "after", "backward"


class Manner(NamedTuple):
    """Of a call of the autograd engine."""

    keeps_graph: bool
    creates_graph: bool
    wanted: int  # the number of tensors whose gradients it asks for, or 0 for all


class PassKey(NamedTuple):
    """Names the same pass in every step."""

    phase: str
    path: str
    call: int  # of that module, within the step
    piece: Any  # of the code from that module's start to the next block's
    turn: tuple[Any, ...] = ()  # the number of the backward pass within the step, and then its Manner

    @property
    def likeness(self) -> tuple[Any, ...]:
        """The same for like layers, for every call of one, and for every chunk of a split."""
        piece = self.piece[:2] if isinstance(self.piece, tuple) else self.piece
        return self.phase, without_numbers(self.path), piece, self.turn[1:]


@lru_cache(maxsize=4096)
def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def folded(path: str) -> str:
    """With a star for the number of the layer."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path, count=1) or "(top level)"


class Level(NamedTuple):
    fixed: int = 0
    scaled: int = 0

    def at(self, scale: float) -> int:
        return self.fixed + int(scale * self.scaled)

    def plus(self, other: tuple[int, int]) -> Level:
        return Level(self.fixed + other[0], self.scaled + other[1])


class Peak(tuple[Level, ...]):
    """The highest of several levels. Which one that is depends on the scale."""

    @staticmethod
    def of(levels: Iterable[tuple[int, int]]) -> Peak:
        points = list(levels) or [(0, 0)]
        return Peak({Level(*max(points, key=lambda p: p[0] + scale * p[1])) for scale in (0.1, 0.5, 1, 2, 10)})

    def at(self, scale: float) -> int:
        return max([fixed + int(scale * scaled) for fixed, scaled in self])

    def above(self, start: Level) -> Peak:
        return Peak(start.plus(level) for level in self)


def scale_between(live: Sequence[int], recorded: Sequence[int]) -> float:
    return max([now / then for now, then in zip(live, recorded, strict=True) if then], default=1.0)


@dataclass
class PassNote:
    key: PassKey
    given: tuple[int, ...]  # measures that are known when it begins
    segment: Segment | None = None
    unseen: Level = field(default_factory=Level)  # at its start: what a planned step on a CPU cannot count
    eager_start: Level = field(default_factory=Level)
    own_start: Level = field(default_factory=Level)  # likewise, but with its splits
    eager_peak: Peak = field(default_factory=lambda: Peak.of([]))
    floor_start: Level = field(default_factory=Level)  # had other tapes dropped all that they can
    bare_start: Level = field(default_factory=Level)  # had they kept nothing on the device at all
    rise: Peak = field(default_factory=lambda: Peak.of([]))  # from when all that it saved is at hand
    need: Peak = field(default_factory=lambda: Peak.of([]))  # from its start, as it ran
    passing_bytes: int = 0  # that it held at its peak, beyond what it held at its start or its end
    restored_bytes: int = 0  # that it made again
    is_from_result: bool = False  # it began when a later tape asked for a result of its own
    share_bytes: int | None = None  # at a time, if it had no room for them all
    spare_bytes: int = 0  # that it held for a plan's sake
    cut_at: int | None = None  # the number of calls at which its tape grew too large
    packed: Level = field(default_factory=Level)  # the sizes of all that autograd had saved before it
    snapshot: Snapshot | None = None  # of a stock block
    twins: Twins | None = None
    renewals: int = 0  # of those two, after the block's settings had changed
    nodes_before: int = 0  # that autograd had made in the step
    outer_nodes: int = 0  # of the user's own code, that a backward pass begins with
    op_bytes: int = 0  # the most that one op needed
    peak_at: str = ""
    ops: list[OpCall] = field(default_factory=list)

    @property
    def lowest(self) -> Peak:
        return self.need.above(self.floor_start)


@dataclass(eq=False)
class Record:
    inputs: Inputs
    notes: list[PassNote]
    state_bytes: int  # weights and optimizer state, at its start
    start_bytes: int
    limit_bytes: int | None  # that it ran under
    # For each wide product: the rows in a chunk, 0 if it was deferred in vain, or else None.
    chunk_rows: dict[Any, int | None]
    deferred_widths: set[int]
    chunked_modules: set[str]
    has_choices: bool  # whether to split, or how finely, depended on its limit
    could_split_finer: bool
    underrated_bytes: int  # the most that an op needed beyond what room was made for. Next time that is known.
    has_seen_every_block: bool
    ranks: int  # blocks, and pieces of the code between them
    loss_types: set[str]  # of the autograd nodes that the user's own code has made
    loss_bytes: int  # that those nodes had saved
    calls: int  # with gradients, of the module that the user's code called most often
    _by_key: dict[PassKey, PassNote] = field(default_factory=dict)
    _by_likeness: dict[Any, PassNote] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for note in sorted(self.notes, key=lambda note: note.unseen.at(1) + note.need.at(1)):
            self._by_key[note.key] = self._by_likeness[note.key.likeness] = note

    def note_for(self, key: PassKey) -> PassNote | None:
        """Of that pass, or else of the largest one like it."""
        return self._by_key.get(key) or self._by_likeness.get(key.likeness)

    def exact_note_for(self, key: PassKey) -> PassNote | None:
        return self._by_key.get(key)

    def absorb(self, other: Record) -> None:
        """Take over what another step with the same inputs has shown of passes that this one did not run."""
        self._by_likeness = other._by_likeness | self._by_likeness
        self.deferred_widths |= other.deferred_widths
        self.chunked_modules |= other.chunked_modules
        self.loss_types |= other.loss_types
        self.chunk_rows.update(other.chunk_rows | self.chunk_rows)

    @cached_property
    def eager_peak(self) -> Peak:
        return Peak.of(level for note in self.notes for level in note.eager_peak)

    @cached_property
    def lowest(self) -> Peak:
        """The least that a plan can hold, with these splits and these cuts."""
        return Peak.of(level for note in self.notes for level in note.lowest)

    @cached_property
    def highest_note(self) -> PassNote:
        return max(self.notes, key=lambda note: note.lowest.at(1))

    @cached_property
    def bound_bytes(self) -> int:
        """What no finer split and no other cut could get below."""
        return max(note.floor_start.at(1) + note.op_bytes * (not self.chunk_rows) for note in self.notes)

    @cached_property
    def like_chunk_rows(self) -> dict[Any, int]:
        """For a layer that did not run."""
        return {(without_numbers(path), number): rows for (path, _, number), rows in self.chunk_rows.items() if rows}

    @property
    def has_deferrals(self) -> bool:
        return any(rows is not None for rows in self.chunk_rows.values())

    @property
    def has_splits(self) -> bool:
        return any(self.chunk_rows.values())
