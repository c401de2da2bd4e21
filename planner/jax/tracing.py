"""Reads a JAX function through the jaxprs of its forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..support.documents import Document
from ..support.errors import InputError, PlannerError
from . import flax_state
from .capture import FunctionCall, capture


def trace(
    function: Callable[..., Any], args: Sequence[Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Document:
    """The graph document of `function(*args)` and its gradient. `argnums` and `has_aux` are as in `jax.grad`."""
    call = FunctionCall(function, tuple(args), {})
    if flax_state.has_state(call) and not has_aux:
        call = flax_state.returning_changes(call)
    try:
        return capture(call, call.positions_in(argnums), has_aux).document
    except PlannerError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"JAX cannot differentiate {call.name}: {type(error).__name__}: {cause}") from error
