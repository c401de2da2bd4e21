"""The types that a Loop gives, and those of the values in its body.

A carried value may grow, and the body may end the loop early, so one look at the body is not always enough. The trips
are then followed one by one. Where they are too many, steady growth is carried forward to the last trip and checked
there. Whatever else changes from trip to trip is unknown.
"""

from __future__ import annotations

from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..support.errors import InputError
from .inference import Inference, LastOperands
from .model import Node, values_in
from .type_protos import common, known_sizes, larger, resized, sizes_of, tensor_type, unknowns

_NO_LIMIT = 2**31 - 1  # exporters give a while loop the largest trip count of 32 or 64 bits
_LARGEST_BOUND = 2**20  # a higher limit on a loop that may end early says nothing about its length
_LARGEST_SIZE = 2**30  # ONNX's rules add some sizes in 32 bits
_LEAST_TRIPS = 4  # that are followed, however large the body
_MOST_WIDENINGS = 8
_MOST_WORK = 3000  # in nodes inferred, for following one loop


class _Trip(NamedTuple):
    goes_on: bool | None
    types: list[Any]  # of the carried values, after it
    arrays: list[Any]


def loop_results(inference: Inference, node: Node) -> list[Any]:
    return _Loop(inference, node).results()


class _Loop:
    def __init__(self, inference: Inference, node: Node) -> None:
        self.inference, self.node, self.body = inference, node, node.bodies[0]
        count, condition, *self.carried = node.inputs + [""] * (2 - len(node.inputs))
        if len(self.body.inputs) != 2 + len(self.carried) or len(self.body.outputs) < 1 + len(node.outputs):
            raise InputError(
                f"its body must take {2 + len(self.carried)} values and give {1 + len(node.outputs)}, "
                f"not {len(self.body.inputs)} and {len(self.body.outputs)}"
            )
        if len(self.body.outputs) <= len(self.carried):
            raise InputError(f"its body must give a condition and the {len(self.carried)} values that it carries")
        self.has_condition = bool(condition)
        limit = inference.scalar(count)
        self.trips = max(0, limit) if type(limit) is int and limit < _NO_LIMIT else None  # at most
        if inference.scalar(condition) is False:
            self.trips = 0
        self.start = [inference.types.get(name) for name in self.carried]
        self.may_end_early = False
        self.names = values_in(self.body)
        self.largest: dict[str, Any] = {}
        self.last_operands: LastOperands = {}

    def results(self) -> list[Any]:
        inference = self.inference
        if inference.work > inference.most_work:
            self.trips = None
            return self._with_scans(self._trip(None, list(map(_without_sizes, self.start))).types)
        earlier_failures = dict(inference.failures)
        any_trip = self._trip(None, self.start)
        # Only the first trip is sure to run, so a later one that fails is no fault of the model.
        failures = earlier_failures if self.trips == 0 else dict(inference.failures)
        start = self.start = [inference.types[name] for name in self.body.inputs[2:]]
        carried = start if self.trips == 0 else self._carried(start, any_trip)
        inference.failures = failures
        results = self._with_scans(carried)
        if not self.may_end_early:
            return results
        stated = map(inference.declared, self.node.outputs)  # it knows more than a bound does
        return [own if unknowns(told) else told for own, told in zip(results, stated, strict=False)]

    def _carried(self, start: list[Any], any_trip: _Trip) -> list[Any]:
        are_trips_alike = any_trip.types == start and not any(unknowns(self.inference.types[n]) for n in self.names)
        is_counted = bool(any_trip.goes_on)  # only the trip count can end it
        if is_counted and self.has_condition and any_trip.types != start:  # the condition may read a growing size
            is_counted = bool(self._trip(None, list(map(_without_sizes, start))).goes_on)
        ends = [] if is_counted and (are_trips_alike or self.trips is None) else self._follow(start, are_trips_alike)
        if not is_counted and len(ends) != self.trips:
            self._note_early_end()
        if are_trips_alike:
            return start
        if len(ends) != self.trips:
            if (last := self._last_trip(ends)) is None:
                return self._widened(start, [any_trip.types, *ends])
            ends.append(last)
        self.inference.types.update(self.largest)
        return [reduce(larger, types) for types in zip(*ends, strict=True)] if self.may_end_early else ends[-1]

    def _follow(self, start: list[Any], are_trips_alike: bool) -> list[list[Any]]:
        """The carried types after each trip, for as long as that is affordable and tells something."""
        inference, ends = self.inference, list[list[Any]]()
        trip = _Trip(True, start, [inference.arrays.get(name) for name in self.carried])
        most_work = inference.work + _MOST_WORK
        while len(ends) != self.trips and (len(ends) < _LEAST_TRIPS or inference.work < most_work):
            trip = self._trip(len(ends), trip.types, trip.arrays)
            if inference.failures or not all(map(_is_moderate, trip.types)):
                break
            self._note_largest()
            ends.append(trip.types)
            if trip.goes_on is False:
                self.trips = len(ends)
            elif trip.goes_on is None:
                self._note_early_end()
                if are_trips_alike or self.trips is None:
                    break
        return ends

    def _last_trip(self, ends: list[list[Any]]) -> list[Any] | None:
        """The carried types at the end, if the growth of the latest trips has held up to there."""
        if self.trips is None or len(ends) < _LEAST_TRIPS:
            return None
        histories, left = list(zip(*ends[len(ends) // 2 - 1 :], strict=True)), self.trips - len(ends)
        before, after = ([_continued(history, trips) for history in histories] for trips in (left - 1, left))
        if any(type_ is None for type_ in after) or self._trip(self.trips - 1, before).types != after:
            return None
        self._note_largest()
        return None if self.inference.failures else after

    def _widened(self, start: list[Any], ends: list[list[Any]]) -> list[Any]:
        """The carried types that hold after any trip."""
        found = [reduce(common, types) for types in zip(*ends, strict=True)]
        for _ in range(_MOST_WIDENINGS):
            wider = list(map(common, found, self._trip(None, list(map(common, start, found))).types))
            if wider == found:
                return found
            found = wider
        return list(map(_without_sizes, found))

    def _trip(self, number: int | None, types: list[Any], arrays: list[Any] | None = None) -> _Trip:
        """With no number, it is any trip. Afterwards, the inference's failures are this trip's."""
        inference, body, kinds = self.inference, self.body, self.inference.onnx.TensorProto
        is_as_first = types == self.start  # exporters state the shapes of the first trip for a body
        # Runtimes give the two counters the rank that the body asks for.
        shapes = [[1] if sizes_of(inference.declared(name)) == [1] else [] for name in body.inputs[:2]]
        counters = [None if number is None else np.full(shapes[0], number, np.int64), np.full(shapes[1], True)]
        types = [tensor_type(kinds.INT64, shapes[0]), tensor_type(kinds.BOOL, shapes[1]), *types]
        if number is not None:
            inference.failures = {}
        trusted = inference.trusts_stated
        inference.trusts_stated = trusted and is_as_first
        inference.visit(body, types, counters + (arrays or []), self.last_operands)
        inference.trusts_stated = trusted
        carried = body.outputs[1 : 1 + len(self.carried)]
        goes_on = inference.scalar(body.outputs[0]) if self.has_condition else True
        return _Trip(goes_on, [inference.types[name] for name in carried], list(map(inference.arrays.get, carried)))

    def _note_early_end(self) -> None:
        self.may_end_early = True
        if self.trips is not None and self.trips > _LARGEST_BOUND:
            self.trips = None

    def _note_largest(self) -> None:
        types = self.inference.types
        self.largest = {name: larger(types[name], self.largest.get(name, types[name])) for name in self.names}

    def _with_scans(self, carried: list[Any]) -> list[Any]:
        slices = [self.inference.types[name] for name in self.body.outputs[1 + len(carried) :]]
        return carried + [resized(type_, lambda sizes: [self.trips, *sizes]) for type_ in slices]


def _without_sizes(type_: Any) -> Any:
    return resized(type_, lambda sizes: [None] * len(sizes))


def _is_moderate(type_: Any) -> bool:
    return all(size is None or size < _LARGEST_SIZE for size in sizes_of(type_) or ())


def _continued(history: tuple[Any, ...], trips: int) -> Any:
    """The type after so many more trips. None unless each of those so far has added the same."""
    if all(type_ == history[0] for type_ in history):
        return history[0]
    shapes = [sizes for sizes in map(known_sizes, history) if sizes is not None]
    if len(shapes) < len(history) or len(set(map(len, shapes))) > 1:
        return None
    steps = {tuple(b - a for a, b in zip(*pair, strict=True)) for pair in pairwise(shapes)}
    sizes = [size + trips * step for size, step in zip(shapes[-1], next(iter(steps)), strict=True)]
    is_steady = len(steps) == 1 and all(0 <= size < _LARGEST_SIZE for size in sizes)
    return resized(history[-1], lambda _: sizes) if is_steady else None
