"""A runtime's budget in bytes. A share and "min" follow the steps, and one that no plan can meet is refused."""

from __future__ import annotations

import torch

from ...pipeline.request import Request, budget_in_bytes
from ...support.errors import BudgetError
from . import resident
from .history import History
from .inputs import Inputs
from .meter import Pass, place_of
from .record import Record
from .refusal import refusal, weights_refusal
from .state import State
from .tracker import Tracker
from .update import Update

SPARE = 0.002  # of the limit, for what a CPU hides from us, such as labels that only the loss sees


class Budget:
    def __init__(self, request: Request, may_split: bool, state: State, update: Update) -> None:
        self.request, self.may_split, self.state, self.update = request, may_split, state, update
        self.nbytes = request.budget_bytes
        self.eager_peak_bytes = 0
        self.device, self.is_one_of_several = torch.device("cpu"), False  # the latter is of a model on several cards
        self._unjudged: tuple[History, Record] | None = None

    def move_to(self, device: torch.device, is_one_of_several: bool) -> None:
        self.nbytes, self.device, self.is_one_of_several = self.request.budget_bytes, device, is_one_of_several

    @property
    def set_aside_bytes(self) -> int:
        return self.request.reserve_bytes + self.state.announced_bytes

    @property
    def limit_bytes(self) -> int | None:
        """What a step may hold."""
        return None if self.nbytes is None else self.nbytes - self.set_aside_bytes

    def note_record(self, history: History, record: Record, state_bytes: int) -> None:
        """It is judged when the next step begins, once the optimizer's state exists."""
        self._follow(record, state_bytes)
        self._unjudged = history, record

    def note_eager_peak(self, peak_bytes: int) -> None:
        self.eager_peak_bytes = max(self.eager_peak_bytes, peak_bytes + self.set_aside_bytes, self.update.peak_bytes)
        if self.request.is_share:
            self.nbytes = budget_in_bytes(str(self.request.budget), self.eager_peak_bytes)

    def _follow(self, record: Record, state_bytes: int) -> None:
        """A share and "min" move with the largest step so far, and with the optimizer's state."""
        shift_bytes = state_bytes - record.state_bytes
        self.note_eager_peak(record.eager_peak.at(1) + shift_bytes)
        if self.request.wants_lowest:
            lowest_bytes = int(1.002 * record.lowest.at(1)) + shift_bytes + self.set_aside_bytes
            self.nbytes = max(self.nbytes or 0, lowest_bytes, self.update.peak_bytes)

    # Refusals

    def refuse_if_weights_are_too_large(self) -> None:
        tracker = Tracker(resident.device_of(self.state.weights))
        tracker.find_all(self.state.weights_and_buffers())
        if self.nbytes is not None and tracker.live_bytes + self.request.reserve_bytes > self.nbytes:
            raise weights_refusal(self.nbytes, tracker.live_bytes, bool(self.request.reserve_bytes))

    def review(self, history: History, record: Record | None, inputs: Inputs, state_bytes: int) -> None:
        """By the record that the last step left, and by the one that a training step is about to use."""
        unjudged, self._unjudged = self._unjudged, None
        for each in filter(None, (unjudged and unjudged[1], record)):
            self._follow(each, state_bytes)
        if unjudged is not None:
            self._refuse_if_hopeless(*unjudged, state_bytes)
        if record is not None and inputs.elements >= record.inputs.elements and inputs.growth_over(record.inputs) == 1:
            self._refuse_if_hopeless(history, record, state_bytes)

    def _refuse_if_hopeless(self, history: History, record: Record, state_bytes: int) -> None:
        budget_bytes, limit_bytes = self.nbytes, self.limit_bytes
        if budget_bytes is None or limit_bytes is None or self.request.wants_lowest:
            return
        lowest_bytes = record.lowest.at(1) - record.state_bytes + state_bytes
        update_bytes = self.update.peak_bytes + self.request.reserve_bytes
        if update_bytes <= budget_bytes and (
            lowest_bytes <= limit_bytes or history.may_do_better(record, limit_bytes - state_bytes)
        ):
            return
        raise self._refusal(record, lowest_bytes + self.set_aside_bytes, update_bytes, state_bytes)

    def _refusal(self, record: Record, step_bytes: int, update_bytes: int, state_bytes: int) -> BudgetError:
        assert self.nbytes is not None
        note, lowest_bytes = record.highest_note, max(step_bytes, update_bytes)
        state_bytes += self.state.announced_bytes
        rest_bytes = lowest_bytes - state_bytes - self.request.reserve_bytes
        gradient_bytes = min(self.state.gradient_bytes(self.device), max(0, rest_bytes))
        place, advice = (
            "the optimizer's update",
            "Use an optimizer with less state or a fused one, or train fewer weights.",
        )
        if step_bytes >= update_bytes:
            place, advice = place_of(Pass(note.key, note, 1.0), ""), "Use a smaller batch or shorter sequences."
            gradient_bytes = min(gradient_bytes, max(0, max(note.lowest, key=sum).fixed - record.state_bytes))
            advice += "" if self.may_split else " With split=True, wide layers and the loss can run in chunks."
        place += f" on {self.device}" * self.is_one_of_several
        held = {
            "weights and optimizer state": state_bytes,
            "the reserve": self.request.reserve_bytes,
            "gradients": gradient_bytes,
            "inputs, outputs and what that op needs": rest_bytes - gradient_bytes,
        }
        return refusal(self.nbytes, int(lowest_bytes * (1 + 3 * SPARE)), place, held, advice)
