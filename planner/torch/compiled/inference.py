"""A graph that needs no gradient, as in evaluation. Nothing in it can be recomputed, but it can exceed the budget."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from torch import fx

from ..joint import rewrite
from ..joint.graph import read_joint
from . import pieces
from .problem import Situation
from .shared import Shared
from .sizes import SizeReader, Sizes
from .variant import Variant

CAUSE = "it has no backward pass, so recomputation cannot shrink it. Use a smaller batch"
SUBJECT = "a pass without gradients"


class Inference:
    def __init__(self, shared: Shared, module: fx.GraphModule) -> None:
        self.shared, self.module = shared, module
        self.sizes = SizeReader(module.graph)
        self.num_outputs = len(rewrite.results(module.graph))
        self._fitted: tuple[Sizes, int, int] | None = None  # the sizes last checked, what was resident, and the rest

    @cached_property
    def variant(self) -> Variant:
        return Variant(read_joint(self.module, self.num_outputs), self.shared)

    def forward(self, args: list[Any]) -> Any:
        budget_bytes, sizes = self.shared.budget_bytes, self.sizes.read(args)
        if budget_bytes is None or self.shared.has_said(CAUSE):
            return fx.Interpreter(self.module).boxed_run(args)
        held_bytes = self.shared.optimizer_bytes + pieces.gradient_bytes(args)
        if self._surely_fits(sizes, budget_bytes - held_bytes):
            return fx.Interpreter(self.module).boxed_run(args)
        situation = Situation(sizes)
        run = self.variant.ready(situation, self.variant.unplanned(situation))
        self.shared.note_peak(held_bytes + run.plan.peak_bytes, CAUSE, SUBJECT)
        results = run.forward(args)[: self.num_outputs]
        plan = self.variant.unplanned(situation)  # with what the run has measured
        self.shared.note_peak(held_bytes + plan.peak_bytes, CAUSE, SUBJECT)
        resident_bytes = plan.simulations.after.resident_bytes
        self._fitted = sizes, resident_bytes, plan.peak_bytes - resident_bytes
        return results

    def _surely_fits(self, sizes: Sizes, room_bytes: int) -> bool:
        """Generation has a new length at every token. No value grows faster than the square of a size."""
        if self._fitted is None:
            return False
        checked, resident_bytes, other_bytes = self._fitted
        growth = math.prod(max(1, new / max(1, old)) for (_, new), (_, old) in zip(sizes, checked, strict=True))
        return bool(resident_bytes * growth + other_bytes * growth**2 <= room_bytes)
