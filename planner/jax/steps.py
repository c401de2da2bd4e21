"""A schedule as steps that know which values to drop, grouped into segments that XLA cannot merge."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..ir.schedule import Schedule
from .capture import TracedCall
from .equations import Atom, Equation


@dataclass(frozen=True)
class ScheduledEquation:
    name: str
    equation: Equation
    is_late: bool  # a recomputation, or a forward op put off until the backward pass
    drops: list[str]  # the values that nothing reads again before they are made anew


@dataclass(frozen=True)
class Program:
    forward: list[ScheduledEquation]
    backward: list[ScheduledEquation]
    saved: set[str]  # the values that pass from one phase to the other


def names_among(atoms: Iterable[Atom]) -> set[str]:
    return {atom for atom in atoms if isinstance(atom, str)}


def lay_out(captured: TracedCall, schedule: Schedule) -> Program:
    # A plan made with `optimizer` has a last step that stands for no equation.
    names = [name for name in schedule.steps if name in captured.equations]
    turn = sum(name in captured.equations for name in schedule.forward)
    first_run = {name: index for index, name in reversed(list(enumerate(names)))}
    forward_ops = {op["name"] for op in captured.document["forward"]}
    needed = names_among(captured.gradients)

    def steps_from_the_end(indices: range) -> list[ScheduledEquation]:
        steps = []
        for index in reversed(indices):
            name = names[index]
            equation = captured.equations[name]
            is_late = equation.is_rerun or index > first_run[name] or (index >= turn and name in forward_ops)
            operands = names_among(equation.operands)
            steps.append(ScheduledEquation(name, equation, is_late, sorted(operands.union(equation.results) - needed)))
            needed.difference_update(equation.results)
            needed.update(operands)
        return steps[::-1]

    backward = steps_from_the_end(range(turn, len(names)))
    saved = set(needed)
    needed.update(names_among(captured.outputs))
    return Program(steps_from_the_end(range(turn)), backward, saved)


def segments(steps: list[ScheduledEquation]) -> list[list[ScheduledEquation]]:
    """A segment ends before each run of late steps, and before a step that it already has. An effect stands alone."""
    groups: list[list[ScheduledEquation]] = []
    members: set[str] = set()
    for previous, step in zip([None, *steps], steps, strict=False):
        if (
            previous is None
            or (step.is_late and not previous.is_late)
            or step.name in members
            or step.equation.source.effects
            or previous.equation.source.effects
        ):
            groups.append([])
            members.clear()
        groups[-1].append(step)
        members.add(step.name)
    return groups
