"""Runs a schedule of JAX equations, dropping each value after its last use.

Under `jax.jit`, XLA would merge a recomputation with the first run, or hoist it there, so a fence stands before each
segment of the schedule. On an accelerator it is an optimization barrier. XLA's CPU compiler sees through those, so
there each segment is the taken branch of a conditional, whose predicate the segment before it returns. On a GPU a
conditional would block the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir.schedule import Schedule
from ..support.errors import require
from .capture import TracedCall
from .equations import Atom, Literal
from .steps import ScheduledEquation, lay_out, names_among, segments

Values = dict[str, Any]

_GO_ON = ""  # the key of the predicate among the values; it is always true


class Runner:
    def __init__(self, captured: TracedCall, schedule: Schedule, may_fence: bool = True) -> None:
        self.jax = require("jax", "jax")
        self.captured = captured
        self.program = lay_out(captured, schedule)
        self.needs_fences = may_fence and any(step.is_late for step in self.program.forward + self.program.backward)

    def forward(self, arrays: Sequence[Any]) -> tuple[Any, Values]:
        """The function's result, and the values that `backward` needs."""
        values = self.captured.constants | dict(zip(self.captured.arguments, arrays, strict=True)) | {_GO_ON: True}
        outputs = self.run(self.program.forward, values, self.captured.outputs)
        saved = {name: value for name, value in values.items() if name in self.program.saved or name == _GO_ON}
        return self.captured.output_tree.unflatten(outputs), saved

    def backward(self, values: Values, cotangents: Sequence[Any]) -> list[Any]:
        """The gradients. A cotangent of None is zero. `values` is emptied on the way."""
        for position, name in self.captured.cotangents.items():
            given = cotangents[position]
            is_zero = given is None or isinstance(given, self.jax.custom_derivatives.SymbolicZero)
            values[name] = _zeros(self.captured.output_types[position].to_tangent_aval()) if is_zero else given
        return self.run(self.program.backward, values, self.captured.gradients)

    def run(self, steps: list[ScheduledEquation], values: Values, wanted: list[Atom]) -> list[Any]:
        values[_GO_ON] = self.jax.lax.optimization_barrier(values[_GO_ON])
        is_fenced = self.needs_fences and isinstance(values[_GO_ON], self.jax.core.Tracer)
        for segment in segments(steps):
            if not is_fenced or segment[0].equation.source.effects:
                _execute(segment, values)
            elif _ignores_barriers():
                self.run_in_conditional(segment, values)
            else:
                self.run_after_barrier(segment, values)
        return [self.jax.numpy.asarray(_read(atom, values)) for atom in wanted]

    def run_after_barrier(self, segment: list[ScheduledEquation], values: Values) -> None:
        """All that is live passes the barrier, so nothing after it starts before all that precedes it has ended."""
        arrays = {name: value for name, value in values.items() if isinstance(value, self.jax.Array)}
        values.update(self.jax.lax.optimization_barrier(arrays))
        _execute(segment, values)

    def run_in_conditional(self, segment: list[ScheduledEquation], values: Values) -> None:
        kept: dict[str, Any] = {}  # the type of each value that the segment makes and leaves behind
        for step in segment:
            kept.update(zip(step.equation.results, (var.aval for var in step.equation.source.outvars), strict=True))
            for name in step.drops:
                kept.pop(name, None)
        read = names_among(operand for step in segment for operand in step.equation.operands)
        operands = {name: values[name] for name in read if name in values}

        def taken() -> Values:
            inner = dict(operands)
            _execute(segment, inner)
            return {name: inner[name] for name in kept} | {_GO_ON: True}

        def never_taken() -> Values:
            return {name: _zeros(aval) for name, aval in kept.items()} | {_GO_ON: False}

        results = self.jax.lax.cond(values[_GO_ON], taken, never_taken)
        for name in {name for step in segment for name in step.drops}:
            values.pop(name, None)
        values.update(results)


def _execute(steps: list[ScheduledEquation], values: Values) -> None:
    for step in steps:
        values.update(zip(step.equation.results, _bind(step, values), strict=True))
        for name in step.drops:
            del values[name]


def _bind(step: ScheduledEquation, values: Values) -> Any:
    return bind(step.equation.source, [_read(atom, values) for atom in step.equation.operands])


def bind(eqn: Any, operands: Sequence[Any]) -> Any:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def is_being_compiled() -> bool:
    jax = require("jax", "jax")
    return isinstance(jax.lax.optimization_barrier(True), jax.core.Tracer)


def _ignores_barriers() -> bool:
    return bool(require("jax", "jax").default_backend() == "cpu")


def _read(atom: Atom, values: Values) -> Any:
    return atom.value if isinstance(atom, Literal) else values[atom]


def _zeros(aval: Any) -> Any:
    jax = require("jax", "jax")
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):  # whose zero would be that of its tangent
        return jax.numpy.zeros(aval.shape, aval.dtype)
    return require("jax.interpreters.ad", "jax").zeros_like_aval(aval)
