"""Turns the user's --keep and --recompute patterns into "never" and "always" marks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from ..ir.graph import Graph, Op
from ..ir.modules import Modules, lineage
from ..ir.optypes import Kind, base_name, kind_of
from ..support.errors import InputError, quote, suggest
from ..support.patterns import endings, matcher

_FIELDS = ("type", "name", "scope")


def apply_overrides(graph: Graph, keep: Sequence[str], recompute: Sequence[str]) -> Graph:
    """`keep` wins over `recompute`, so that it can carve out exceptions. The graph's own marks win over both."""
    if not keep and not recompute:
        return graph
    finder = OpFinder(graph)
    marks: dict[str, str] = {}
    for option, mark, patterns in (("--recompute", "always", recompute), ("--keep", "never", keep)):
        for pattern in patterns:
            if not (matched := finder.matching(pattern)):
                hint = finder.hint(pattern)
                raise InputError(f"{option} {quote(pattern)} matches no forward op that allocates memory.{hint}")
            if not (free := [op.name for op in matched if not _why_not(mark, op)]):
                op = matched[0]
                raise InputError(f"{option} {quote(pattern)} cannot be honoured: {quote(op.name)} {_why_not(mark, op)}")
            marks |= dict.fromkeys(free, mark)
    forward = tuple(replace(op, recompute=marks[op.name]) if op.name in marks else op for op in graph.forward)
    return replace(graph, forward=forward)


def _why_not(mark: str, op: Op) -> str | None:
    if mark == "never":
        return 'is marked "always" in the graph' if op.recompute == "always" else None
    if not op.why_once and not op.replayable and kind_of(op.op) in (Kind.RANDOM, Kind.EFFECT):
        return "is of a type that is random or has an effect"
    return op.why_once


class OpFinder:
    """Matches patterns against forward ops. "type:", "name:" or "scope:" in front narrows a pattern to that field."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.scope_of = graph, Modules(graph).scope_of
        self.allocators: dict[str, Op | None] = {}
        for op in graph.forward:
            for name in op.outputs:
                base = graph.values[name].view_of
                self.allocators[name] = op if base is None else self.allocators.get(base)

    def matching(self, pattern: str) -> list[Op]:
        """The ops that allocate what it matches. A view stands for its base, but only where it is named in full."""
        fields, text = pattern_field(pattern)
        matches, matches_any_case = matcher(text), matcher(text.lower())
        by_type = cache(lambda op_type: "type" in fields and any(map(matches_any_case, type_labels(op_type))))
        by_scope = cache(lambda scope: "scope" in fields and any(map(matches, scope_labels(scope))))
        found: dict[str, Op] = {}
        for op in self.graph.forward:
            names = (op.name, *op.outputs) if "name" in fields else ()
            owners = [owner for name in op.outputs if (owner := self.allocators[name])]
            if any(owner is op for owner in owners):
                if by_type(op.op) or by_scope(self.scope_of[op.name]) or any(map(matches, names)):
                    found[op.name] = op
            elif text in names:
                found |= {owner.name: owner for owner in owners}
        return list(found.values())

    def hint(self, pattern: str) -> str:
        labels = {label for scope in set(self.scope_of.values()) for label in scope_labels(scope)}
        labels.update(label for op in self.graph.forward for label in (op.name, *op.outputs, *type_labels(op.op)))
        text = pattern_field(pattern)[1] or pattern
        if text in (*self.graph.inputs, *self.graph.parameters):
            return " Inputs and parameters are always live."
        if any(text in (op.name, *op.outputs) for op in self.graph.backward or ()):
            return " That is in the backward pass."
        return suggest(text, sorted(labels - {text}))


def pattern_field(pattern: str) -> tuple[tuple[str, ...], str]:
    """The fields that it may match, and the pattern without any prefix that names one."""
    field, colon, text = pattern.partition(":")
    return ((field,), text) if colon and field in _FIELDS else (_FIELDS, pattern)


def type_labels(op_type: str) -> tuple[str, ...]:
    """With its kind, "matmul" means the same in every framework."""
    return op_type.lower(), base_name(op_type), kind_of(op_type).name.lower()


def scope_labels(scope: str) -> Iterator[str]:
    return (label for module in lineage(scope) for label in endings(module))
