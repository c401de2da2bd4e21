"""Reorders a PIR block to follow a schedule. An op's first run is the op itself, and each later run a clone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..support.errors import require
from .convert import Origin
from .live import value_key
from .opinfo import updates_statistics
from .program import MARKERS, PLUMBING

_RUNNING_STATISTICS = (1, 2)  # among both the operands and the results of batch norm


def rewrite(block: Any, steps: Sequence[Origin]) -> None:
    pir = require("paddle", "paddle").pir
    insertion_point = pir.get_current_insertion_point()
    pir.set_insertion_point_to_block_end(block)
    rewriter = _Rewriter(block, {step.position for step in steps})
    try:
        rewriter.arrange(steps)
    except BaseException:
        for clone in reversed(block.ops[len(rewriter.ops) :]):
            block.remove_op(clone)
        raise
    else:
        rewriter.commit()
    finally:
        pir.set_insertion_point(insertion_point)


class _Rewriter:
    """Only adds clones until `commit`: Paddle aborts the process when it frees a program that is out of order."""

    def __init__(self, block: Any, scheduled: set[int]) -> None:
        self.paddle = require("paddle", "paddle")
        self.block = block
        self.ops = list(block.ops)
        self.operands = [list(_operands(op)) for op in self.ops]
        self.maker = {value_key(value): index for index, op in enumerate(self.ops) for value in op.results()}
        self.latest: dict[int | None, Any] = {}
        self.placed: set[int] = set()
        self.order: list[Any] = []
        self.rewirings: list[tuple[Any, Any]] = []
        self.plumbing = {index for index, op in enumerate(self.ops) if op.name() in PLUMBING}
        self.plumbed_from: dict[int, list[int | None]] = {}
        self.markers = [index for index, op in enumerate(self.ops) if op.name() in MARKERS]
        self.unplanned = set(range(len(self.ops))) - scheduled - self.plumbing - set(self.markers)
        self.readers: dict[int, list[int]] = defaultdict(list)
        for index in sorted(self.unplanned):
            for maker in self.makers(index):
                self.readers[maker].append(index)

    def arrange(self, steps: Sequence[Origin]) -> None:
        for index in sorted(self.unplanned):
            if not self.makers(index):
                self.place_with_unplanned_readers(index)
        for previous, step in zip([None, *steps], steps, strict=False):
            if step.masked_by is None:
                self.place_with_unplanned_readers(step.position)
            elif previous != Origin(step.position):  # the draw itself has just made the output
                self.place_masking(step.position, step.masked_by)
        for index in self.markers:
            self.place_with_unplanned_readers(index)
        for index in sorted(self.plumbing - self.placed):
            if self.ops[index].name() != "builtin.combine":
                self.place(index)

    def commit(self) -> None:
        for operand, source in self.rewirings:
            operand.set_source(source)
        for op in self.order:
            self.block.move_op_to_block_end(op)
        for index in sorted(self.plumbing - self.placed):
            self.block.remove_op(self.ops[index])

    def makers(self, index: int) -> set[int]:
        """The ops that make what this one reads, seen through vectors."""
        direct = {self.maker[key] for _, key in self.operands[index] if key in self.maker}
        return {maker for near in direct for maker in (self.makers(near) if near in self.plumbing else (near,))}

    def place_with_unplanned_readers(self, index: int) -> None:
        """Useless ops stay, since their values can be fetched. They run as early as they can, to hold nothing back."""
        waiting = [index]
        while waiting:
            self.place(current := waiting.pop())
            waiting += [
                r for r in self.readers.pop(current, ()) if r not in self.placed and self.makers(r) <= self.placed
            ]

    def place(self, index: int) -> None:
        op = self.ops[index]
        sources = [self.latest_copy(key) for _, key in self.operands[index]]
        if index in self.placed:
            self.place_again(op, sources)
            return
        pairs = zip(self.operands[index], sources, strict=True)
        self.rewirings += [(operand, source) for (operand, _), source in pairs if source is not None]
        self.order.append(op)
        self.placed.add(index)
        self.latest.update((value_key(value), value) for value in op.results())

    def place_again(self, op: Any, sources: list[Any]) -> None:
        results = list(enumerate(op.results()))
        if op.name() == "pd_op.batch_norm_" and updates_statistics(op.attrs()):
            # The first run has updated the running statistics, and this one's other outputs do not depend on them.
            for position in _RUNNING_STATISTICS:
                sources[position] = self.add("assign", sources[position])
            results = [result for result in results if result[0] not in _RUNNING_STATISTICS]
        clone = self.clone(op, sources)
        self.latest.update((value_key(value), clone.result(position)) for position, value in results)

    def place_masking(self, dropout: int, gradient: int) -> None:
        """Dropout's gradient op scales what it is given just as dropout does, so on the input it makes the output.

        But it multiplies by the mask, which turns a dropped infinity into NaN, where dropout writes a zero.
        """
        source, _, rate = (self.latest_copy(key) for _, key in self.operands[dropout])
        result, mask = self.ops[dropout].results()
        dropped = self.add("logical_not", self.add("cast", mask, self.paddle.base.core.DataType.BOOL))
        scaled = self.clone(self.ops[gradient], [mask, source, rate]).result(0)
        zero = self.add("full", [], 0, scaled.dtype, self.paddle.base.core.Place())
        self.latest[value_key(result)] = self.add("masked_fill_", scaled, dropped, zero)

    def add(self, op_type: str, *arguments: Any) -> Any:
        with self.paddle.base.framework._dygraph_guard(None):  # the caller may be in dynamic mode
            made = getattr(self.paddle._C_ops, op_type)(*arguments)
        self.order.append(made.get_defining_op())
        return made

    def clone(self, op: Any, sources: list[Any]) -> Any:
        mapping = self.paddle.pir.IrMapping()
        for original, source in zip(op.operands_source(), sources, strict=True):
            if value_key(original):
                mapping.add(original, original if source is None else source)
        self.order.append(op.clone(mapping, self.paddle.pir.CloneOptions(False, True, True)))
        return self.order[-1]

    def latest_copy(self, key: int | None) -> Any:
        """None for a value that no op of this block makes. Vectors are packed and unpacked when they are needed."""
        if (index := self.maker.get(key)) in self.plumbing:
            sources = [self.latest_copy(inner) for _, inner in self.operands[index]]
            keys = [None if source is None else value_key(source) for source in sources]
            if self.plumbed_from.get(index) != keys:
                self.plumbed_from[index] = keys
                self.place(index)
        return self.latest.get(key)


def _operands(op: Any) -> Iterator[tuple[Any, int | None]]:
    """The operands of an op and of the ops in its bodies, each with the key of its value."""
    for operand in op.operands():
        yield operand, value_key(operand.source())
    for block in op.blocks():
        for inner in block.ops:
            yield from _operands(inner)
