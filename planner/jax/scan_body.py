"""Plans one turn of a scan. What a turn saves is held once for every turn, and the rest of its peak only once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..importing.workspace import imported_graph
from ..ir.schedule import Schedule
from ..memory.problem import prepare
from ..memory.simulate import simulate
from ..pipeline.planning import make_plan
from ..solvers.task import Control
from ..support.documents import Document
from ..support.errors import require
from .capture import FunctionCall, capture
from .derivative import call_by_plan, with_closure_as_arguments
from .run import Runner

# The user's options do not reach a body, so that a plan file can be matched with its scans again.
_CONTROL = Control(effort=0.02)
_HAND_OVER, _TURN = "scan:hand_over", "scan:other_turns"


class BodyPlanner:
    def __init__(self) -> None:
        self._schedules: dict[tuple[bytes, float, str | None], Schedule] = {}

    def run(self, body: Callable[..., Any], operands: list[Any], saved_share: float, peak: str | None) -> Any:
        def planned(*operands: Any) -> Any:
            call = with_closure_as_arguments(FunctionCall(body, operands, {}))
            return call_by_plan(call, functools.partial(self._runner, saved_share, peak))

        if saved_share:
            return (body if saved_share == 1 else planned)(*operands)
        # The two passes of a scan are separate loops, so XLA cannot merge them.
        return require("jax", "jax").checkpoint(planned if peak else body, prevent_cse=False)(*operands)

    def _runner(self, saved_share: float, peak: str | None, call: FunctionCall, differentiated: list[int]) -> Runner:
        captured = capture(call, differentiated)
        key = captured.digest, saved_share, peak
        if key not in self._schedules:
            document = _handing_over(captured.document)
            self._schedules[key] = _within(document, peak) if peak else _saving(document, saved_share)
        return Runner(captured, self._schedules[key], may_fence=peak is not None)


def _handing_over(document: Document) -> Document:
    """A turn's results go to the next turn, so they are not held for its own backward pass."""
    hand_over = {"name": _HAND_OVER, "op": "hand_over", "inputs": document["outputs"], "effect": True, "time_us": 0}
    return document | {"outputs": [], "forward": [*document["forward"], hand_over]}


def _within(document: Document, budget: int | str) -> Schedule:
    return make_plan(prepare(imported_graph(document)), budget, control=_CONTROL).schedule


def _saving(document: Document, share: float) -> Schedule:
    """The quickest schedule that saves this share: an op between the passes takes all the rest of a loose budget."""
    problem = prepare(imported_graph(document))
    before = simulate(problem, problem.baseline)
    room_bytes = 2 * before.figures.peak_bytes
    cotangents = document["grad_outputs"]
    turn = {"name": _TURN, "op": "scan", "inputs": [_TURN], "outputs": cotangents, "effect": True, "time_us": 0}
    turned = document | {
        "values": document["values"] | {_TURN: {"bytes": 0}},
        "grad_outputs": [_TURN],
        "backward": [turn | {"workspace_bytes": room_bytes}, *document["backward"]],
    }
    held_bytes = before.resident_bytes + sum(problem.sizes[name] for name in cotangents)
    schedule = _within(turned, held_bytes + room_bytes + int(share * before.figures.saved_bytes))
    at = schedule.backward.index(_TURN)
    return Schedule(schedule.forward + schedule.backward[:at], schedule.backward[at:])
