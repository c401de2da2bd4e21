"""The training graph, as the graph file describes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .shapes import Dim

_FILE_AND_LINE = re.compile(r"[^/\\]+:[0-9]+")


@dataclass(frozen=True, slots=True)
class Value:
    shape: tuple[Dim, ...] | None = None
    dtype: str | None = None
    view_of: str | None = None
    initialized: bool = True
    bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Block:
    ops: tuple[Op, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    op: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    shape_inputs: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    time_us: float | None = None
    flops: float | str | None = None
    workspace_bytes: int | str = 0
    random: bool = False
    replayable: bool = False
    effect: bool = False
    recompute: str | None = None
    blocks: tuple[Block, ...] = ()
    scope: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> str | None:
        """The line of code that it came from, as "train.py:12". Any other "source" is an attribute like the rest."""
        stated = self.attrs.get("source")
        return stated if isinstance(stated, str) and _FILE_AND_LINE.fullmatch(stated) else None

    @property
    def is_effect(self) -> bool:
        if self.effect or self.writes:
            return True
        return bool(self.blocks) and any(op.is_ordered for block in self.blocks for op in block.ops)

    @property
    def is_ordered(self) -> bool:
        """Whether its first run must keep its phase and its place among the other such ops."""
        return self.random or self.is_effect

    @property
    def why_once(self) -> str | None:
        """What forbids a second run, worded to follow the op's name; None if nothing does."""
        if self.is_effect:
            return "writes in place" if self.writes else "has an effect"
        if self.random and not self.replayable:
            return "is random and not replayable"
        return 'is marked "never"' if self.recompute == "never" else None


@dataclass(frozen=True, repr=False)
class Graph:
    """A forward pass and its backward pass. `backward` is None when it is still to be derived."""

    name: str = "graph"
    values: Mapping[str, Value] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    grad_outputs: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()
    forward: tuple[Op, ...] = ()
    backward: tuple[Op, ...] | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    source: str = field(default="", compare=False)  # where it was read from, for messages

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.source or self.name

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.forward + (self.backward or ())

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.ops)} ops, {len(self.values)} values>"


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops and, after each, the ops of its blocks."""
    for op in ops:
        yield op
        for block in op.blocks:
            yield from walk(block.ops)


def with_block_uses(op: Op) -> Op:
    """The op, with the outer values that its blocks read or write listed as its own."""
    if not op.blocks:
        return op
    inputs, shape_inputs, writes = list(op.inputs), list(op.shape_inputs), list(op.writes)
    for block in op.blocks:
        body = [with_block_uses(inner) for inner in block.ops]
        local = {name for inner in body for name in inner.outputs}
        _extend(inputs, (*(name for inner in body for name in inner.inputs), *block.outputs), local)
        _extend(shape_inputs, (name for inner in body for name in inner.shape_inputs), local)
        _extend(writes, (name for inner in body for name in inner.writes), local)
    return replace(op, inputs=tuple(inputs), shape_inputs=tuple(shape_inputs), writes=tuple(writes))


def _extend(uses: list[str], names: Iterable[str], local: set[str]) -> None:
    known = local.union(uses)
    uses.extend(name for name in dict.fromkeys(names) if name not in known)
