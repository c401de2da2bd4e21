"""Rewrites a function's scans so that they save less. The graph of the result is then planned like any other."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..support.errors import require
from .capture import FunctionCall
from .equations import inlined_body
from .run import bind
from .scan_body import BodyPlanner

TurnFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class ScanPolicy:
    saved_share: float = 1.0  # of what each turn would save; with 0, it saves only its carry
    peak: str | None = None  # the budget of a turn that runs again in backward
    levels: int = 1  # of loops within loops; each but the innermost saves only its carry


AS_WRITTEN = ScanPolicy()
# From the quickest to the lowest, roughly.
POLICIES = (
    AS_WRITTEN,
    *(ScanPolicy(share) for share in (0.7, 0.5, 0.35, 0.25, 0.17, 0.1, 0.05, 0)),
    ScanPolicy(1, levels=2),
    *(ScanPolicy(0, peak) for peak in ("75%", "55%", "min")),
    *(ScanPolicy(0, peak, levels) for levels in (2, 3, 5) for peak in (None, "min")),
)
_CALLS_WITH_OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")


class Scans:
    def __init__(self, call: FunctionCall, bodies: BodyPlanner) -> None:
        self.jax, self.core = require("jax", "jax"), require("jax.extend.core", "jax")
        self.call, self.bodies = call, bodies

    @functools.cached_property
    def _traced(self) -> Any:
        return self.jax.make_jaxpr(lambda *arrays: self.call(arrays), return_shape=True)(*self.call.arrays)

    @functools.cached_property
    def policies(self) -> list[ScanPolicy]:
        """Those that make a difference."""
        longest = max(map(self._longest, self._traced[0].jaxpr.eqns), default=0)
        return [policy for policy in POLICIES if 2**policy.levels <= longest] or [AS_WRITTEN]

    def under(self, policy: ScanPolicy) -> FunctionCall:
        if policy == AS_WRITTEN:
            return self.call
        closed, tree = self._traced[0], self.jax.tree.structure(self._traced[1])
        return self.call.computed_by(lambda arrays: tree.unflatten(self._run(policy, closed, *arrays)))

    def _longest(self, eqn: Any) -> int:
        """The length of the longest scan in the equation that may be rewritten."""
        name = eqn.primitive.name
        if name in _CALLS_WITH_OWN_DERIVATIVE or not (inlined_body(eqn) or name in ("scan", "cond", "jit")):
            return 0
        if name == "scan" and (eqn.effects or not isinstance(eqn.params["length"], int)):
            return 0
        inner = (self._longest(each) for body in self.core.jaxprs_in_params(eqn.params) for each in body.eqns)
        return max([eqn.params["length"] if name == "scan" else 0, *inner])

    def _run(self, policy: ScanPolicy, closed: Any, *operands: Any) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))
        sources = require("jax.extend.source_info_util", "jax")

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, self.core.Literal) else values[var] for var in variables]

        for eqn in jaxpr.eqns:
            scope = sources.current_name_stack() + eqn.source_info.name_stack
            with sources.user_context(eqn.source_info.traceback, name_stack=scope):
                run = functools.partial(self._rewritten, policy) if self._longest(eqn) > 1 else bind
                values.update(zip(eqn.outvars, run(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _rewritten(self, policy: ScanPolicy, eqn: Any, operands: list[Any]) -> Any:
        jax, params, name = self.jax, eqn.params, eqn.primitive.name
        if name == "scan":
            return self._scan(policy, params, operands)
        if name == "cond":
            branches = [functools.partial(self._run, policy, branch) for branch in params["branches"]]
            return jax.lax.switch(operands[0], branches, *operands[1:])
        body = functools.partial(self._run, policy, inlined_body(eqn) or params["jaxpr"])
        if name == "remat2":
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=bool(params["prevent_cse"]))(*operands)
        if inlined_body(eqn):
            return body(*operands)
        return eqn.primitive.bind(*operands, **{**params, "jaxpr": jax.make_jaxpr(body)(*operands)})

    def _scan(self, policy: ScanPolicy, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        num_consts, num_carry = _operand_counts(params)
        consts, carry, xs = operands[:num_consts], operands[num_consts:][:num_carry], operands[num_consts + num_carry :]
        body = functools.partial(self._run, policy, params["jaxpr"])

        def turn(carry: list[Any], x: list[Any]) -> Any:
            results = self.bodies.run(body, [*consts, *carry, *x], policy.saved_share, policy.peak)
            return results[:num_carry], results[num_carry:]

        length = params["length"]
        levels = min(policy.levels, max(1, length.bit_length() - 1))
        chunk = length ** (1 - 1 / levels)
        if policy.saved_share:  # a chunk's turns then save far more than their carries, so chunks are shorter
            made = _bytes(var.aval for eqn in params["jaxpr"].jaxpr.eqns for var in eqn.outvars)
            chunk *= min(1, _bytes(map(self.jax.typeof, carry)) / max(1, made)) ** 0.5
        options = {"reverse": params["reverse"], "unroll": params["unroll"] if levels == 1 else 1}
        carry, ys = _nested_scan(turn, carry, xs, length, levels, chunk, options)
        return [*carry, *ys]


def _operand_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()  # since JAX 0.11
    return len(consts), len(carry)


def _bytes(arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays if hasattr(array, "dtype"))


def _nested_scan(turn: TurnFunction, carry: Any, xs: Any, length: int, levels: int, chunk: float, options: Any) -> Any:
    """A scan over checkpointed chunks of about `chunk` turns, and one over the turns that are left."""
    jax = require("jax", "jax")
    if levels == 1:
        return jax.lax.scan(turn, carry, xs, length, **options)
    # Turns that are left over make copies of `xs` and `ys`, so a divisor is better.
    divisors = [size for size in range(max(2, round(chunk / 2)), round(2 * chunk) + 1) if length % size == 0]
    size = min(divisors, key=lambda size: abs(math.log(size / chunk)), default=max(2, round(chunk)))
    count, rest = divmod(length, size)

    def inner(turns: int) -> TurnFunction:
        depth = min(levels - 1, max(1, turns.bit_length() - 1))
        scan = functools.partial(_nested_scan, turn, length=turns, levels=depth, options=options)
        return jax.checkpoint(lambda carry, xs: scan(carry, xs, chunk=turns ** (1 - 1 / depth)), prevent_cse=False)  # type: ignore[no-any-return]

    def chunks(carry: Any) -> Any:
        stacked = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in xs]
        carry, ys = jax.lax.scan(inner(size), carry, stacked, count, **options)
        return carry, [y.reshape(count * size, *y.shape[2:]) for y in ys]

    def remainder(carry: Any) -> Any:
        return inner(rest)(carry, [x[count * size :] for x in xs])

    if not rest:
        return chunks(carry)
    ys = {}
    for part in (remainder, chunks) if options["reverse"] else (chunks, remainder):
        carry, ys[part] = part(carry)
    return carry, [jax.numpy.concatenate(pair) for pair in zip(ys[chunks], ys[remainder], strict=True)]
