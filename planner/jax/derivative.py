"""Gives a call a reverse-mode derivative that runs a schedule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..support.errors import require
from .capture import FunctionCall
from .run import Runner


def call_by_plan(call: FunctionCall, runner_for: Callable[[FunctionCall, list[int]], Runner]) -> Any:
    """`runner_for` is asked once JAX says which of the arrays, by position, are differentiated."""
    jax = require("jax", "jax")

    def forward(*primals: Any) -> Any:
        differentiated = [position for position, primal in enumerate(primals) if primal.perturbed]
        arrays = [primal.value for primal in primals]
        runner = runner_for(call.with_arrays(arrays), differentiated)
        outputs, saved = runner.forward(arrays)
        return outputs, jax.tree_util.Partial(functools.partial(backward, runner, differentiated), saved)

    def backward(runner: Runner, differentiated: list[int], saved: dict[str, Any], cotangents: Any) -> Any:
        gradients = dict(zip(differentiated, runner.backward(dict(saved), jax.tree.leaves(cotangents)), strict=True))
        return tuple(gradients.get(position) for position in range(len(call.arrays)))

    with_rule = jax.custom_vjp(lambda *arrays: call(arrays))
    with_rule.defvjp(forward, lambda pullback, cotangents: pullback(cotangents), symbolic_zeros=True)
    return with_rule(*call.arrays)


def with_closure_as_arguments(call: FunctionCall) -> FunctionCall:
    """A custom derivative covers only arguments, but the function may close over values that are being traced."""
    jax = require("jax", "jax")
    closed, shapes = jax.make_jaxpr(lambda *arrays: call(arrays), return_shape=True)(*call.arrays)
    if not any(isinstance(const, jax.core.Tracer) for const in closed.consts):
        return call

    def explicit(arguments: list[Any], closure: list[Any]) -> Any:
        return jax.tree.structure(shapes).unflatten(jax.core.eval_jaxpr(closed.jaxpr, closure, *arguments))

    explicit.__name__ = call.name
    return FunctionCall(explicit, (call.arrays, list(closed.consts)), {})
