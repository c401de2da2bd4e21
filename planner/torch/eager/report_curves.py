"""The largest step of a run as two curves for the report's page: without a plan, and as it ran.

The ops and their values come from the step's graph. Its stand-ins for all that is on no tape get plain names here, and
the levels are held to the report's own peaks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...analysis.curves import OWN_CODE, UPDATE, UPDATE_TEMPORARIES, WEIGHTS, Curve, Held, Moment, curve_of
from ...analysis.holdings import GRADIENTS, OPTIMIZER
from ...analysis.timeline import Timeline
from ...ir.optypes import base_name
from ...pipeline.result import Plan
from .journal import Finished
from .meter import Pass
from .modes import Mode
from .record import AFTER, PassKey, folded
from .step_plan import RESIDENT

_UNTAPED = "gradients and other tensors"
_UNSPLIT, _SET_ASIDE = "whole results, which the plan makes in chunks", "set aside"
_LEVEL = 0.005
_SAME_STEP = 0.05  # a modelled peak that is further from a reported one is that of another step


@dataclass(frozen=True)
class StateSizes:
    """What a step holds apart from its activations, in bytes."""

    weights: int
    optimizer: int
    gradients: int
    temporaries: int  # of the update
    set_aside: int  # the reserve, and the state of an optimizer that has yet to step


def curves_of(
    plan: Plan, step: Finished, state: StateSizes, eager_peak_bytes: int, peak_bytes: int, highest_bytes: int
) -> list[Curve]:
    """Time runs in percent of the step without a plan."""
    before, after = Timeline(plan.simulations.before), Timeline(plan.simulations.after)
    scale = 100 / (plan.baseline.time_us or 1)
    eager = _with_update(_as_eager(_named("Without a plan", before, step, state, scale), before, step, state), state)
    planned = _with_update(_named("As it ran", after, step, state, scale), state)
    return [_held_to(eager, eager_peak_bytes, eager_peak_bytes), _held_to(planned, peak_bytes, highest_bytes)]


def _passes(timeline: Timeline, step: Finished) -> list[tuple[Pass, int, int]]:
    """Each with its range of the schedule, which its stage ends."""
    passes = [each for each in step.passes if each.note is not None or each.segment is not None]
    stages = {op.name for op in timeline.graph.ops if op.op == "stage"}
    stops = [at + 1 for at, name in enumerate(timeline.schedule.steps) if name in stages]
    return [(each, *span) for each, span in zip(passes, pairwise([0, *stops]), strict=True)]


def _place(key: PassKey) -> str:
    if key.phase == AFTER:
        return "the code that follows the model"
    return key.path if key.piece == 0 or not key.path else f"the code from {key.path} on"


def _named(title: str, timeline: Timeline, step: Finished, state: StateSizes, scale: float) -> Curve:
    curve, graph = curve_of(title, timeline), timeline.graph
    types = {op.name: base_name(op.op) if op.replayable else "" for op in graph.ops}
    moments = [
        Moment(types[each.op], each.module, scale * each.time_us, is_rerun=each.is_rerun)
        if types[each.op]
        else Moment("other work", _place(current.key), scale * each.time_us)
        for current, start, stop in _passes(timeline, step)
        for each in curve.moments[start:stop]
    ]
    makers = {value: op for op in graph.ops for value in op.outputs if types[op.name]}
    held = [
        each._replace(name=f"{types[op.name]} in {op.scope or OWN_CODE}", holder=folded(op.scope or OWN_CODE))
        for each in curve.held
        if (op := makers.get(each.name))
    ]
    # A first step runs before its optimizer has any state.
    has_state, end = timeline.sizes[RESIDENT] >= state.weights + state.optimizer, len(moments)
    held += [
        Held(WEIGHTS, WEIGHTS, state.weights, -1, end + 1),
        Held(OPTIMIZER, OPTIMIZER, state.optimizer, -1 if has_state else end, end + 1),
    ]
    return replace(curve, moments=moments, held=[each for each in held if each.size], rest=_UNTAPED)


def _as_eager(curve: Curve, timeline: Timeline, step: Finished, state: StateSizes) -> Curve:
    """The graph has the step's splits in it, and the record knows what each pass would hold without them."""
    levels, held = list(curve.live_bytes), list(curve.held)
    for each, start, stop in _passes(timeline, step):
        if each.note is None or not step.chunks or step.mode is Mode.EAGER:
            continue
        if (more_bytes := each.note.eager_peak.at(each.scale) + step.shift_bytes - max(levels[start:stop])) > 0:
            levels[start:stop] = [level + more_bytes for level in levels[start:stop]]
            held.append(Held(_UNSPLIT, _UNSPLIT, more_bytes, start, stop - 1))
    # The report's peak without a plan has the optimizer's state throughout, even if this step ran before it was made.
    coming_bytes = sum(each.size for each in held if each.holder == OPTIMIZER and each.first >= 0)
    held = [each._replace(first=-1) if each.holder == OPTIMIZER else each for each in held]
    held += [Held(_SET_ASIDE, _SET_ASIDE, state.set_aside, -1, len(levels))] * bool(state.set_aside)
    return replace(curve, live_bytes=[level + coming_bytes + state.set_aside for level in levels], held=held)


def _with_update(curve: Curve, state: StateSizes) -> Curve:
    at = len(curve.moments)
    sizes = {GRADIENTS: state.gradients, UPDATE_TEMPORARIES: state.temporaries}
    held = [*curve.held, *(Held(name, name, size, at, at) for name, size in sizes.items() if size)]
    levels = [sum(each.size for each in held if each.first <= moment <= each.last) for moment in (at, at + 1)]
    moments = [*curve.moments, Moment(UPDATE, "", 2.0)]  # its time is not known, and it needs some width to be seen
    return replace(curve, moments=moments, live_bytes=[*curve.live_bytes[:at], *levels], held=held, update_at=at)


def _held_to(curve: Curve, peak_bytes: int, highest_bytes: int) -> Curve:
    """What the graph misses, or counts twice, is among the tensors that are on no tape."""
    is_same_step = abs(curve.peak_bytes - peak_bytes) <= _SAME_STEP * peak_bytes
    top_bytes = peak_bytes if is_same_step else min(curve.peak_bytes, highest_bytes)
    # The record's last pass runs on into the update, so where the two are level it is the update's peak that it saw.
    is_update = curve.live_bytes[-2] >= (1 - _LEVEL) * curve.peak_bytes
    peak_at = len(curve.moments) - 1 if is_update else curve.peak_at
    return replace(curve, live_bytes=_topped(curve.live_bytes, peak_at, top_bytes))


def _topped(levels: Sequence[int], peak_at: int, top_bytes: int) -> list[int]:
    return [top_bytes if at == peak_at else min(level, top_bytes - 1) for at, level in enumerate(levels)]
