"""What the user's `keep` and `recompute` patterns name: modules by their paths, and calls by their ops' types."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ...passes.overrides import pattern_field, scope_labels, type_labels
from ...support.errors import InputError, quote, suggest
from ...support.patterns import matcher
from .structure import KEEP, RECOMPUTE


class _Pattern:
    def __init__(self, text: str, mark: str) -> None:
        self.text, self.mark = text, mark
        self.fields, bare = pattern_field(text)
        self._matches, self._matches_any_case = matcher(bare), matcher(bare.lower())

    def names_module(self, path: str) -> bool:
        return "scope" in self.fields and any(map(self._matches, scope_labels(path)))

    def names_type(self, op_type: str) -> bool:
        return "type" in self.fields and any(map(self._matches_any_case, type_labels(op_type)))


class Patterns:
    """`keep` wins over `recompute`, so that it can carve out exceptions."""

    def __init__(self, keep: Sequence[str], recompute: Sequence[str]) -> None:
        self._all = [*(_Pattern(text, KEEP) for text in keep), *(_Pattern(text, RECOMPUTE) for text in recompute)]
        self.keeps_any, self.forces_reruns = bool(keep), bool(recompute)
        self._by_type: dict[str, str | None] = {}

    def mark_of_module(self, path: str) -> str | None:
        return next((pattern.mark for pattern in self._all if pattern.names_module(path)), None)

    def mark_of_type(self, op_type: str) -> str | None:
        if op_type not in self._by_type:
            self._by_type[op_type] = next((each.mark for each in self._all if each.names_type(op_type)), None)
        return self._by_type[op_type]

    def mark_of_call(self, module_mark: str | None, types: Iterable[str]) -> str | None:
        marks = {module_mark, *map(self.mark_of_type, types)} if self._all else ()
        return KEEP if KEEP in marks else RECOMPUTE if RECOMPUTE in marks else None

    def check(self, paths: Collection[str], types: Collection[str]) -> None:
        """That each names something in the model, or in a step that has been recorded."""
        types = {*types, *self._by_type}  # with the Functions and custom ops that were left off the tapes
        for pattern in self._all:
            if not (any(map(pattern.names_module, paths)) or any(map(pattern.names_type, types))):
                labels = {label for path in paths for label in scope_labels(path)}
                labels.update(label for op_type in types for label in type_labels(op_type))
                hint = suggest(pattern.text, sorted(labels))
                raise InputError(f"{pattern.mark} {quote(pattern.text)} matches no module and no op of the step.{hint}")
