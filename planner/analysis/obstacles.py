"""The parts of a peak that no recomputation can remove, and what would."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..cost.optimizers import optimizer_named
from ..ir.graph import Op
from ..ir.optypes import base_name
from ..memory.policy import why_not_rerun
from ..memory.problem import Problem
from ..memory.simulate import Simulation
from . import holdings
from .holdings import Holders

_WORTH_SAYING = 0.03  # of the plan's peak
_FEWEST_CLASSES = 1000  # a loss this wide is over a vocabulary
_LOSS = re.compile("log_?softmax|cross_?entropy|nll_?loss")

_FEW_TRAINED = 0.25  # of the parameters' bytes: with no more than this in gradients, most weights are frozen already

_NARROW, _QUANTIZE, _SHARD = "keep them in bfloat16", "quantize frozen ones", "shard them (FSDP)"
_FREEZE, _LEAN = "train fewer weights (LoRA)", "use an 8-bit or factored optimizer"
_FUSE, _LOOP = "use the optimizer's fused kernel (fused=True)", "set foreach=False"
_SPLIT_LOSS, _SPLIT_OP = "compute the loss in chunks of tokens (--split)", "run that op in chunks (--split)"
_REMEDIES = {
    holdings.PARAMETERS: (_NARROW, _QUANTIZE, _SHARD),
    holdings.GRADIENTS: (_FREEZE, _SHARD, "step the optimizer during backward"),
    holdings.OPTIMIZER: (_LEAN, _FREEZE, "offload the state"),
    "optimizer temporaries": (_FUSE, _LOOP),
    holdings.ACCUMULATED: (_FREEZE, _SHARD),
    holdings.INPUTS: ("use smaller micro-batches", "a narrower type"),
    "outputs": ("return only the loss",),
    "logits": (_SPLIT_LOSS, "fuse the loss with the output layer"),
    "attention scores": ("use a fused attention kernel (scaled_dot_product_attention)",),
    "largest op": ("use smaller micro-batches", _SPLIT_OP),
    "run-once results": ('mark random ops "replayable"', "avoid in-place writes", "drop a --keep"),
}


def obstacles(holders: Holders, plan: Simulation) -> list[dict[str, Any]]:
    """Largest first. One op's operands need not be live at this plan's peak, but they limit every plan's."""
    found = [(name, size, name) for (kind, name, _), size in holders.at_peak(plan).items() if kind == "state"]
    found += [*_unavoidable_at_peak(holders, plan), *_operands(plan.problem)]
    followed = _followed(plan.problem)
    return [
        {"kind": kind, "bytes": size, "what": what, "remedy": _sentence(_REMEDIES[kind], followed)}
        for kind, size, what in sorted(found, key=lambda entry: -entry[1])
        if kind in _REMEDIES and size > _WORTH_SAYING * plan.figures.peak_bytes
    ]


def _followed(problem: Problem) -> set[str]:
    """The advice that this set-up has taken already."""
    graph, name = problem.graph, problem.settings.optimizer
    optimizer, by_type = optimizer_named(name) if name else None, Counter[str]()
    for parameter in graph.parameters:
        by_type[graph.values[parameter].dtype or ""] += problem.sizes[parameter]
    trained_bytes = sum(problem.sizes[gradient] for gradient in graph.gradients)
    taken = {
        _NARROW: 2 * by_type["float32"] < by_type.total(),
        _QUANTIZE: any("int" in dtype or "float8" in dtype for dtype in by_type),
        _SHARD: any(base_name(op.op).startswith("all_gather") for op in graph.ops),
        _FREEZE: trained_bytes <= _FEW_TRAINED * by_type.total(),
        _LEAN: optimizer and re.search("[48]bit|factor", optimizer.name),
        _LOOP: optimizer and optimizer.implementation != "foreach",
        _SPLIT_LOSS: problem.splits,
        _SPLIT_OP: problem.splits,
    }
    return {advice for advice, is_taken in taken.items() if is_taken}


def _sentence(remedies: tuple[str, ...], followed: set[str]) -> str:
    if not (left := [remedy for remedy in remedies if remedy not in followed]):
        return "The usual remedies are in use already."
    text = ", or ".join(filter(None, (", ".join(left[:-1]), left[-1])))
    return f"{text[0].upper()}{text[1:]}."


def _unavoidable_at_peak(holders: Holders, plan: Simulation) -> Iterator[tuple[str, int, str]]:
    made = [copy for copy in plan.live_at(plan.peak_step) if holders.of_storage(copy.name)[0] != "state"]
    yield "outputs", sum(copy.bytes for copy in made if copy.kept), "outputs, which live to the end of the step"
    once = [copy for copy in made if not copy.kept and why_not_rerun(plan.problem.producers[copy.name])]
    yield "run-once results", sum(copy.bytes for copy in once), "results of ops that may run only once"


def _operands(problem: Problem) -> Iterator[tuple[str, int, str]]:
    """An op's inputs, outputs and workspace are live together, whatever the schedule."""
    graph = problem.graph
    counted = {*graph.inputs, *graph.parameters, *(problem.storage_of[name] for name in graph.gradients)}
    largest: dict[str, tuple[int, str]] = {}
    for op in graph.ops:
        storages = {problem.storage_of[name] for name in op.inputs + op.outputs} - counted
        size = sum(problem.sizes[name] for name in storages) + problem.workspace_bytes[op.name] * bool(op.outputs)
        if size > largest.get(kind := _kind_of_operands(problem, op), (0, ""))[0]:
            largest[kind] = size, op.name
    for kind, (size, name) in largest.items():
        if kind != "largest op":
            yield kind, size, f"{kind}, in and out of {name}"
        elif size >= max(largest.values())[0]:
            yield kind, size, f"the operands of {name}, the largest op"


def _kind_of_operands(problem: Problem, op: Op) -> str:
    is_loss = _LOSS.search(base_name(op.op))
    if (is_loss or "softmax" in base_name(op.op)) and (operands := op.inputs + op.outputs):
        shape = problem.sizer.shape(problem.graph.values[max(operands, key=problem.sizes.__getitem__)]) or (1,)
        if not is_loss and len(shape) >= 3 and shape[-1] == shape[-2]:
            return "attention scores"
        if is_loss and shape[-1] >= _FEWEST_CLASSES:
            return "logits"
    return "largest op"
