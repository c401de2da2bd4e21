"""Traces a call and its vector-Jacobian product. Nothing is computed, so abstract arguments will do."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..support.documents import Document
from ..support.errors import InputError, require
from .equations import Atom, Equation, Flattener


class FunctionCall:
    """A function and its arguments. The arrays among them are traced; any other leaf is a constant of the call."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        jax = require("jax", "jax")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.args, self.kwargs = args, kwargs
        with_paths, self._tree = jax.tree.flatten_with_path((args, kwargs))
        self._leaves = [leaf for _, leaf in with_paths]
        self._traced = [index for index, leaf in enumerate(self._leaves) if _is_array(leaf)]
        self._paths = [with_paths[index][0] for index in self._traced]
        self.arrays = [self._leaves[index] for index in self._traced]

    def __call__(self, arrays: Sequence[Any]) -> Any:
        args, kwargs = self.arguments_with(arrays, self._leaves)
        return self.function(*args, **kwargs)

    def with_arrays(self, arrays: Sequence[Any]) -> FunctionCall:
        return FunctionCall(self.function, *self.arguments_with(arrays, self._leaves))

    def computed_by(self, compute: Callable[[list[Any]], Any]) -> FunctionCall:
        """The call with the same names, whose result is `compute(arrays)`."""

        @functools.wraps(self.function, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            return compute(FunctionCall(self.function, args, kwargs).arrays)

        function.__name__ = self.name
        return FunctionCall(function, self.args, self.kwargs)

    def arguments_with(self, arrays: Sequence[Any], others: Sequence[Any] = ()) -> Any:
        """`(args, kwargs)` with these arrays, and None for the other leaves unless they are given."""
        leaves = list(others) or [None] * len(self._leaves)
        for index, array in zip(self._traced, arrays, strict=True):
            leaves[index] = array
        return self._tree.unflatten(leaves)

    def positions_in(self, argnums: int | Sequence[int]) -> list[int]:
        """Which of the arrays are the floating-point ones of these positional arguments."""
        numbers = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(self.args) <= number < len(self.args) for number in numbers):
            raise InputError(f"argnums is {argnums}, but {self.name} was given {len(self.args)} positional arguments")
        wanted = {number % len(self.args) for number in numbers}
        positions = [
            position
            for position, (group, argument, *_) in enumerate(self._paths)
            if group.idx == 0 and argument.idx in wanted and is_inexact(self.arrays[position])
        ]
        if not positions:
            raise InputError(f"argument {argnums} of {self.name} holds no floating-point array to differentiate")
        return positions

    def array_names(self) -> list[str]:
        keystr = require("jax", "jax").tree_util.keystr
        positional = _positional_names(self.function, len(self.args))
        return [
            ".".join(
                [argument.key if group.idx else positional[argument.idx], *(keystr((k,), simple=True) for k in rest)]
            )
            for group, argument, *rest in self._paths
        ]


@dataclass(frozen=True)
class TracedCall:
    """A graph document, and what it takes to run it."""

    document: Document
    equations: dict[str, Equation]
    constants: dict[str, Any]
    arguments: list[str]  # one for each of the call's arrays
    outputs: list[Atom]
    output_types: list[Any]
    output_tree: Any
    cotangents: dict[int, str]  # by the position of the output
    gradients: list[Atom]  # one for each differentiated array

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.document).encode()).digest()


def capture(call: FunctionCall, differentiated: Sequence[int], has_aux: bool = False) -> TracedCall:
    jax = require("jax", "jax")
    seeded: list[int] = []

    def forward(*arrays: Any) -> Any:
        def of_differentiated(*chosen: Any) -> Any:
            replaced = dict(zip(differentiated, chosen, strict=True))
            result = call([replaced.get(position, array) for position, array in enumerate(arrays)])
            leaves = jax.tree.leaves(_without_aux(result, call) if has_aux else result)
            seeded[:] = [position for position, leaf in enumerate(leaves) if is_inexact(leaf)]
            return [leaves[position] for position in seeded], result

        _, pullback, result = jax.vjp(of_differentiated, *(arrays[i] for i in differentiated), has_aux=True)
        return result, pullback

    forward_jaxpr, (result, pullback) = jax.make_jaxpr(forward, return_shape=True)(*call.arrays)
    shapes, output_tree = jax.tree.flatten(result)
    backward_jaxpr = jax.make_jaxpr(lambda pull, seeds: pull(seeds))(pullback, [shapes[i] for i in seeded])

    flattener = Flattener()
    arguments = list(map(flattener.declare, call.array_names(), forward_jaxpr.in_avals))
    forward_ops, made = flattener.flatten(forward_jaxpr, arguments)
    outputs, residuals = made[: len(shapes)], made[len(shapes) :]
    cotangents = {position: flattener.declare("cotangent", shapes[position]) for position in seeded}
    backward_ops, gradients = flattener.flatten(backward_jaxpr, [*residuals, *cotangents.values()])
    parameters = [arguments[position] for position in differentiated]
    document = {
        "version": 1,
        "name": call.name,
        "values": flattener.values,
        "inputs": [*sorted(set(arguments) - set(parameters), key=arguments.index), *flattener.constants],
        "parameters": parameters,
        "outputs": _names(outputs),
        "grad_outputs": list(cotangents.values()),
        "gradients": _names(gradients),
        "forward": forward_ops,
        "backward": backward_ops,
        "meta": {"source": "JAX function"},
    }
    equations, constants = flattener.equations, flattener.constants
    types = list(forward_jaxpr.out_avals[: len(shapes)])
    return TracedCall(document, equations, constants, arguments, outputs, types, output_tree, cotangents, gradients)


def is_inexact(leaf: Any) -> bool:
    jax = require("jax", "jax")
    return bool(jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), jax.numpy.inexact))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not callable(leaf)
    )


def _without_aux(result: Any, call: FunctionCall) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"with has_aux, {call.name} must return a pair: the value to differentiate, and the rest")
    return result[0]


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind < inspect.Parameter.VAR_POSITIONAL]
    return names + [f"arg{index}" for index in range(len(names), count)]


def _names(atoms: list[Atom]) -> list[str]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, str)))
