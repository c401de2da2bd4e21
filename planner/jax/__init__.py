"""Plan a JAX function's gradient, and run the plan.

loss = planner.jax.apply(loss, budget="6GiB")
gradients = jax.jit(jax.grad(loss))(params, batch)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..importing.workspace import imported_graph
from ..ir.graph import Graph
from ..pipeline.applying import budget_or_plan
from ..pipeline.request import Budget, PlanSource
from ..pipeline.result import Plan
from ..support.budget_warning import BudgetWarning
from ..support.errors import InputError, require
from . import flax_state
from .capture import FunctionCall
from .derivative import call_by_plan, with_closure_as_arguments
from .fitting import Choice, Fitting
from .run import Runner, is_being_compiled
from .scan_body import BodyPlanner
from .scans import AS_WRITTEN, Scans
from .tracing import trace

__all__ = ["BudgetWarning", "apply", "load", "value_and_grad"]

Function = Callable[..., Any]


def load(function: Function, *args: Any, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Graph:
    """The graph of `function(*args)` and its gradient. An argument may be a `jax.ShapeDtypeStruct`."""
    return imported_graph(trace(function, args, argnums, has_aux))


def apply(function: Function, budget: Budget = None, *, plan: PlanSource | None = None, **options: Any) -> Function:
    """The same function, whose reverse-mode derivative runs a plan. It stands where `jax.checkpoint` would.

    Give a budget and any options of `planner.plan`, or a plan or its file. With neither, the plan is the minimum cut.
    The result's `plans` lists the plans made so far, one for each shape of the arguments.
    """
    require("jax", "jax")
    planner = _Planner(budget, plan, options, may_drop_value=True)

    def planned(*args: Any, **kwargs: Any) -> Any:
        call = flax_state.with_module_as_argument(FunctionCall(function, args, kwargs))
        if not flax_state.has_state(call):
            return call_by_plan(with_closure_as_arguments(call), planner.runner)
        result, changes = call_by_plan(with_closure_as_arguments(flax_state.returning_changes(call)), planner.runner)
        flax_state.write_changes(call, changes)
        return result

    return planner.wrap(planned, function)


def value_and_grad(
    function: Function,
    budget: Budget = None,
    *,
    plan: PlanSource | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    **options: Any,
) -> Function:
    """As `jax.value_and_grad`, but by a plan. Unlike `apply`, it frees saved values on time outside `jax.jit` too."""
    planner = _Planner(budget, plan, options, may_drop_value=False)
    jax = require("jax", "jax")

    def with_changes_in_aux(result: Any, changes: Any) -> Any:
        return (result[0], (result[1], changes)) if has_aux else (result, (None, changes))

    def planned(*args: Any, **kwargs: Any) -> Any:
        call = FunctionCall(function, args, kwargs)
        differentiated = call.positions_in(argnums)
        has_state = flax_state.has_state(call)
        traced = flax_state.returning_changes(call, with_changes_in_aux) if has_state else call
        runner = planner.runner(traced, differentiated, has_aux or has_state)
        result, saved = runner.forward(call.arrays)
        if has_state:
            value, (aux, changes) = result
            result = (value, aux) if has_aux else value
            flax_state.write_changes(call, changes)
        value = result[0] if has_aux else result
        if getattr(value, "shape", None) != () or not jax.numpy.issubdtype(value.dtype, jax.numpy.floating):
            raise InputError(f"{call.name} must return a real scalar to have a gradient")
        gradients = dict(zip(differentiated, runner.backward(saved, [jax.numpy.ones_like(value)]), strict=True))
        by_argument, _ = call.arguments_with([gradients.get(position) for position in range(len(call.arrays))])
        return result, by_argument[argnums] if isinstance(argnums, int) else tuple(by_argument[n] for n in argnums)

    return planner.wrap(planned, function)


class _Planner:
    """Traces every call, as `jax.grad` does, and plans once for each distinct graph."""

    def __init__(self, budget: Budget, given: PlanSource | None, options: Mapping[str, Any], may_drop_value: bool):
        self.request = budget_or_plan(budget, given, options)
        self.may_drop_value = may_drop_value
        self.plans: list[Plan] = []
        self.bodies = BodyPlanner()
        self.chosen: dict[tuple[bytes, bool], tuple[Choice, bytes]] = {}  # with the digest of the graph planned

    def runner(self, call: FunctionCall, differentiated: list[int], has_aux: bool = False) -> Runner:
        fitting = Fitting(Scans(call, self.bodies), differentiated, has_aux, self.request)
        is_compiled = (self.request.budget, self.request.file) != (None, None) and is_being_compiled()
        key = fitting.captured(AS_WRITTEN).digest, is_compiled
        choice, digest = self.chosen.get(key, (None, None))
        if choice is None or fitting.captured(choice.policy).digest != digest:
            choice = fitting.choose(is_compiled, self.may_drop_value)
            self.chosen[key] = choice, fitting.captured(choice.policy).digest
            self.plans.append(choice.plan)
        return Runner(fitting.captured(choice.policy), choice.plan.schedule)

    def wrap(self, planned: Function, function: Function) -> Function:
        wrapped: Any = functools.update_wrapper(planned, function, updated=())
        wrapped.plans = self.plans
        return planned
