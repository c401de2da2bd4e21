"""A quick recording of a deep model: three layers of each stack run, and the trace is filled in for the others.

A layer that is left out adds what its twin leaves behind: saved tensors after forward, and gradients after backward.
Both grow evenly along the stack, so the peak is at one of its ends, and those do run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ...cost.trace import GRADIENTS, Trace
from .. import compat
from ..capture.shorten import shortened
from .step import TracedStep, WeightlessStep


def quick_trace(step: WeightlessStep, record: Callable[[WeightlessStep], TracedStep]) -> Trace:
    modules = dict(step.model.named_modules())
    # A model that counts its layers fails on a short stack, and runs whole.
    with shortened(step.model) as twins, ExitStack() as hooks, suppress(Exception):
        stacks = {twin: _Stack(step) for twin in twins.values()}
        for path, twin in twins.items():
            stacks[twin].left_out.append(modules[path])
        for twin, stack in stacks.items():
            last = list(modules[twin.rpartition(".")[0]].children())[-1]
            hooks.enter_context(modules[twin].register_forward_pre_hook(stack.enter, with_kwargs=True))
            hooks.enter_context(modules[twin].register_forward_hook(stack.leave))
            hooks.enter_context(last.register_forward_hook(stack.leave))
        if stacks:
            return _filled_in(record(step).trace, [stack for stack in stacks.values() if stack.marks])
    return record(step).trace


class _Stack:
    def __init__(self, step: WeightlessStep) -> None:
        self.step = step
        self.left_out: list[Any] = []
        # Positions in the trace: around the twin's forward, after the last layer's, and after the twin's backward.
        self.marks: list[int] = []

    def enter(self, module: Any, args: Any, kwargs: Any) -> None:
        self.leave()
        inputs = [leaf for leaf in compat.tree_leaves((args, kwargs)) if getattr(leaf, "requires_grad", False)]
        if inputs:
            inputs[0].register_hook(self.leave)

    def leave(self, *_: Any) -> None:
        self.marks.append(len(self.step.recorder.trace.events))


def _filled_in(trace: Trace, stacks: list[_Stack]) -> Trace:
    events, trace.events = trace.events, []
    freed_at = {~event: position for position, event in enumerate(events) if event < 0}
    added: dict[int, list[int]] = defaultdict(list)  # by the position that they follow
    for stack in stacks:
        step, (start, stop, stack_stop, done) = stack.step, (*stack.marks, 0)[:4]
        done = max(done, step.backward_at) - 1
        for number in events[start:stop]:
            if number >= 0 and number not in trace.roles and freed_at.get(number, -1) >= stack_stop:
                copies = [trace.allocate(trace.sizes[number]) for _ in stack.left_out]
                added[stop - 1] += copies
                added[freed_at[number] if freed_at[number] < step.backward_at else done] += [~copy for copy in copies]
        trained = (weight for layer in stack.left_out for weight in layer.parameters() if weight.requires_grad)
        sizes = [] if step.question.accumulate else list(map(step.stored_bytes, trained))
        gradients = [trace.allocate(size, GRADIENTS) for size in sizes]
        added[done] += gradients
        added[len(events) - 1] += [~number for number in gradients]
    trace.events = [each for position, event in enumerate(events) for each in (event, *added.get(position, ()))]
    return trace
