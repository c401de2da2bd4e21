"""What all the graphs of one backend have in common, and their warnings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from ...passes.optimizer_memory import OPTIMIZER_STATE
from ...pipeline.request import Request, budget_in_bytes
from ...pipeline.result import Plan
from ...support.budget_warning import warn
from ...support.units import format_bytes
from .. import compat
from .between import Between, Later
from .pieces import Ledger
from .probe import Probe

USE_APPLY = "planner.torch.apply(model, budget) plans the whole step, without a compiler."
OTHER_CODE = "other code with gradients, or another call, is part of it"
UNSEEN = "The compiled pieces share the budget, but what runs outside them is not counted."


class Shared:
    def __init__(self, request: Request, profile: bool) -> None:
        self.request = request
        self.probe = Probe(profile)
        self.ledger = Ledger(request.settings.optimizer)
        self.last_plan: Plan | None = None
        self.pieces_cause: str | None = None
        self.between: Between | None = None  # during a call that is observed
        self.last_call: list[Later] = []
        self.largest_step_bytes = 0  # without recomputation
        self.runs = self.accounted_nodes = 0  # calls of compiled graphs, and the autograd nodes that are ours
        self._said: set[str] = set()

    @property
    def is_in_pieces(self) -> bool:
        return self.pieces_cause is not None

    @property
    def budget_bytes(self) -> int | None:
        """None while there is no figure to keep to."""
        request = self.request
        if request.is_share and request.budget is not None:
            return budget_in_bytes(request.budget, self.largest_step_bytes) or None
        return request.file.budget_bytes if request.file and request.budget is None else request.budget_bytes

    @property
    def optimizer_bytes(self) -> int:
        return self.last_plan.simulations.problem.sizes.get(OPTIMIZER_STATE, 0) if self.last_plan else 0

    @contextlib.contextmanager
    def accounted(self, is_compiling: bool = False) -> Iterator[None]:
        others = compat.next_sequence_nr() - self.accounted_nodes
        try:
            # Dynamo must compile under the modes that its guards will run under.
            with self.between.paused(may_leave=not is_compiling) if self.between else contextlib.nullcontext():
                yield
        finally:
            self.accounted_nodes = compat.next_sequence_nr() - others

    @contextlib.contextmanager
    def observing(self) -> Iterator[Between | None]:
        """Around a call. Gives None if there is no figure to hold it to, or no way to observe it."""
        has_figure = self.request.is_in_bytes or self.request.is_share
        if self.between or not (has_figure and torch.is_grad_enabled() and compat.GUARDS_IGNORE_MODES):
            yield None
            return
        self.between = Between(self.request)
        self.between.follows_other_code = bool(self.ledger.waiting)
        try:
            with self.between:
                yield self.between
        finally:
            self.between = None

    def note_pieces(self, cause: str, is_observable: bool = True) -> None:
        self.pieces_cause = cause if not is_observable else self.pieces_cause or cause
        if self.between is None or not is_observable:
            self._warn_of_pieces(UNSEEN)

    def check_pieces(self, between: Between) -> None:
        peak_bytes, self.last_call = between.finish()
        if between.follows_other_code:
            self._warn_of_pieces(UNSEEN)
        elif (budget_bytes := self.budget_bytes) is not None and peak_bytes > budget_bytes:
            sizes = f"up to {format_bytes(peak_bytes)}, over the budget of {format_bytes(budget_bytes)}"
            self._warn_of_pieces(f"With what runs between its pieces it takes {sizes}.")

    def _warn_of_pieces(self, finding: str) -> None:
        self._warn_once(
            "pieces",
            "the budget cannot be guaranteed for the whole step, because the step is not one graph: "
            f"{self.pieces_cause}. {finding} "
            "torch.compile(..., fullgraph=True) shows where a graph breaks.",
        )

    def note_unplanned(self, cause: str) -> None:
        self._warn_once("unplanned", f"the step runs without a plan, because {cause}.")

    def note_peak(self, peak_bytes: int, cause: str, subject: str = "this step") -> None:
        budget_bytes = self.budget_bytes
        if budget_bytes is not None and peak_bytes > budget_bytes:
            taken = f"{subject} takes {format_bytes(peak_bytes)}, over the budget of {format_bytes(budget_bytes)}"
            self._warn_once(cause, f"{taken}, because {cause}.")

    def check_backward(self, plan: Plan, peak_bytes: int, held: Mapping[str, int]) -> None:
        """`held` has the bytes that the plan did not count, by what they are."""
        causes = [cause for cause, size in held.items() if size]
        causes += ["all that forward saved (retain_graph=True)"] if compat.backward_keeps_graph() else []
        if plan.fits and causes:
            self.note_peak(peak_bytes + sum(held.values()), f"backward also holds {' and '.join(causes)}")

    def has_said(self, cause: str) -> bool:
        return cause in self._said

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said and (self.request.budget is not None or self.request.file is not None):
            self._said.add(kind)
            warn(f"{message} {USE_APPLY}")
