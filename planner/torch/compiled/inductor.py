"""Plans through Inductor's partitioner hook, so that the step keeps its fused kernels."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_bool

from ...support.errors import BudgetError, PlannerError
from .. import compat
from ..compat import CustomPartitionerFn, compile_fx, disable_current_modes, unset_fake_temporarily
from ..global_settings import GlobalSettings
from ..joint import ops, rewrite
from ..joint.graph import read_joint
from . import inference
from .choose import budget_error
from .emit import emit
from .fused_checks import checked, measuring_custom_ops
from .fused_peak import Workspace, fused_peak
from .fused_plan import ORIGIN, Fused, FusedChooser
from .pieces import describe_break, gradient_bytes
from .problem import ProblemBuilder, Situation
from .shared import Shared
from .sizes import SizeReader, Sizes
from .stated_dtypes import state_default_dtype, state_dtype_of_draws

# A fused piece is planned before any step has run, so it cannot know what follows it. It leaves that much of the room.
LATER_SHARE = 0.875


class Partitioner(CustomPartitionerFn):  # type: ignore[misc]
    """Made by `planner.torch.partitioner`."""

    def __init__(self, shared: Shared, may_configure: bool = False) -> None:
        self._shared, self._may_configure = shared, may_configure
        self.latest: Fused | None = None

    def __deepcopy__(self, _memo: Any) -> Partitioner:
        return self  # Inductor copies its configuration

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("recompute",)  # and pickles it, only to make cache keys

    def uuid(self) -> str:
        """Kernels follow from their graph, and are cached. A cached partition would skip planning and warnings."""
        return secrets.token_hex() if compat.is_keying_joint_graph() else "recompute"

    def __call__(self, module: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        def partition_by_inductor() -> list[fx.GraphModule]:
            own = fx.GraphModule(module, rewrite.duplicate(module))
            with mode or contextlib.nullcontext():
                return list(
                    compat.min_cut_rematerialization_partition(own, inputs, num_fwd_outputs=num_fwd_outputs, **options)
                )

        for node in module.graph.nodes:
            node.meta[ORIGIN] = node.name
        joint = read_joint(module, num_fwd_outputs, options.get("static_lifetime_input_indices"), unused=())
        for op in (*joint.document["forward"], *joint.document["backward"]):
            op.pop("replayable", None)  # its dropout is a function of a seed, and reruns without the generator
        shared, graph_break = self._shared, describe_break(compat.graph_break_reason())
        if graph_break:
            shared.note_pieces(graph_break)
        sizes, accumulate = _sizes(joint.graph, shared.request.is_in_bytes), shared.request.settings.accumulate
        situation = Situation(sizes, 0, accumulate, not graph_break, LATER_SHARE if graph_break else 0.0)
        with unset_fake_temporarily() as mode, disable_current_modes():
            fused = FusedChooser(joint, shared, situation, self._may_configure).choose(partition_by_inductor)
        if not (fused.plan.fits or shared.is_in_pieces):
            raise budget_error(fused.plan)
        state_default_dtype(fused.halves[1])
        self.latest, shared.last_plan = fused, fused.plan
        return tuple(fused.halves)


def _sizes(graph: fx.Graph, as_limits: bool) -> Sizes:
    """The present dynamic sizes. As limits, they make a larger batch compile, and so plan, again."""
    given = (ops.result(node) for node in graph.find_nodes(op="placeholder"))
    sizes = {size.node.expr: size for size in given if isinstance(size, torch.SymInt) and size.node.has_hint()}
    for size in sizes.values() if as_limits else ():
        guard_bool(size <= compat.size_hint(size))
    return tuple((symbol, compat.size_hint(size)) for symbol, size in sizes.items() if symbol.is_Symbol)


def compile_fused(
    shared: Shared, captured: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any] | None:
    """None if no fused plan fits. PyTorch's own kernels need no gradient for an unused output, and may still fit."""
    partitioner = Partitioner(shared, may_configure=True)
    patches = {**compat.list_mode_options(mode or "default"), **options, "custom_partitioner_fn": partitioner}
    evaluated: list[Callable[[Sequence[Any]], None]] = []
    of_forward = GlobalSettings.now()  # of the call whose backward is next

    def before_backward(settings: GlobalSettings) -> None:
        nonlocal of_forward
        of_forward = settings

    def as_in_forward(backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Reruns are fused with the gradients' own ops, so all of backward gets forward's settings."""
        return lambda args: of_forward.call(backward, args)

    def compile_half(half: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if settings.get("is_inference") and (shared.request.is_in_bytes or shared.request.is_share):
            evaluated.append(_inference_check(shared, half))
        with compat.inductor_configured(partitioner.latest.settings if partitioner.latest else {}):
            compiled = of_forward.call(compat.compile_fx_inner, half, inputs, **settings)
        if partitioner.latest and partitioner.latest.peak.at_custom_ops and not settings.get("cudagraphs"):
            compiled.current_callable = measuring_custom_ops(compiled.current_callable, partitioner.latest, shared)
        if settings.get("is_backward") and hasattr(compiled, "current_callable"):  # a graph with no op has none
            compiled.current_callable = as_in_forward(compiled.current_callable)
        return compiled

    state_dtype_of_draws(captured)
    try:
        compiled = compile_fx(captured, example_inputs, inner_compile=compile_half, config_patches=patches)
    except BudgetError as error:
        logging.getLogger("recompute").warning("recompute: with fused kernels, %s Trying PyTorch's own kernels.", error)
        return None
    except PlannerError as error:
        return _refusing(error)
    if partitioner.latest is not None:
        return checked(compiled, partitioner.latest, shared, before_backward)

    def evaluate(*args: Any) -> Any:
        for check in evaluated:
            check(args)
        return compiled(*args)

    return evaluate


def _inference_check(shared: Shared, half: fx.GraphModule) -> Callable[[Sequence[Any]], None]:
    outputs = len(rewrite.results(half.graph))
    sizes = _sizes(half.graph, as_limits=False)
    with unset_fake_temporarily(), disable_current_modes():
        builder = ProblemBuilder(read_joint(half, outputs), shared.request, shared.probe, is_fused=True)
        problem = builder.problem(Situation(sizes))
        named = fx.GraphModule(half, emit(builder.joint, problem.baseline).forward)
        added_bytes = fused_peak([named], outputs, Workspace(builder, problem, sizes)).forward
    traced_bytes = sum(problem.sizes[name] for name in problem.graph.inputs + problem.graph.parameters)
    reader = SizeReader(half.graph)

    def check(args: Sequence[Any]) -> None:
        # A larger shape does not compile again, as generation would at every token. The peak is taken to grow with it.
        growth = math.prod(size / max(1, dict(sizes).get(symbol, size)) for symbol, size in reader.read(args))
        held_bytes = shared.optimizer_bytes + gradient_bytes(args)
        shared.note_peak(held_bytes + traced_bytes + int(growth * added_bytes), inference.CAUSE, inference.SUBJECT)

    return check


def _refusing(error: PlannerError) -> Callable[..., Any]:
    """Raised while compiling, the error would reach the user wrapped in one of Dynamo's."""

    def refuse(*_: Any) -> None:
        raise error.with_traceback(None)

    return refuse
