"""When nothing fits: the usual ways out. Each is offered only once a step with it has been recorded, and fits."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ...analysis.estimate import Change, Run
from ...importing.user_code import failures_explained
from ...support.errors import InputError
from . import background
from .columns import Columns
from .step import WeightlessStep

Changed = dict[str, Any]  # options, by their names in Python

_USUAL_RANK = 16
_MOST_CARDS, _COUNTS_TRIED = 1024, 2
_SMALL_STATE = 0.05  # of the budget: once a card holds less, twice the cards are not worth it
_LEANER_OPTIMIZERS = {"adam": ("adam-fused", "adamw-8bit"), "adamw": ("adamw-fused", "adamw-8bit")}
_NAMES = {"batch": "A smaller batch", "seq": "A shorter sequence"}
_LEAST_SIZES = {"batch": 1, "seq": 16}
# Once a size fits, the search ends if another try like the last would pass this many ops. They take about ten seconds.
_MOST_OPS = 50_000


class Changes:
    def __init__(self, asked: Columns, plan: Run, activation_bytes: Mapping[str, int]) -> None:
        """The most that each column's activations hold tells which changes are worth a try."""
        self.asked, self.plan, self.activation_bytes = asked, plan, activation_bytes
        self.sizes, self.least_activation_bytes = asked.step.example.sizes, min(activation_bytes.values())
        self.lora = {} if asked.options.lora else {"lora": _USUAL_RANK}

    def that_fit(self, may_fork: bool) -> list[Change]:
        """One change at a time. If none is enough, 4-bit weights with a smaller size."""
        asked, four_bits = self.asked, {**self.lora, "quantize": "nf4"}
        has_four_bits = asked.options.quantize == "nf4"
        ladders: dict[str, Iterable[Changed]] = {
            "Splitting": [] if asked.question.split or not asked.has_room_for_state else [{"split": True}],
            "Expandable segments": self._allocator_settings(),
            "A leaner optimizer": self._optimizers(),
            "LoRA": [self.lora] if self.lora else [],
            "4-bit weights": [] if has_four_bits else [four_bits],
            "More cards": self._cards(),
        }
        works = [partial(self._largest_size, size, {}) for size in self._reducible() if asked.has_room_for_state]
        works += [partial(self._mildest, name, steps) for name, steps in ladders.items() if steps]
        found = self._done(works, may_fork)
        if found or has_four_bits:
            return found
        return self._done([partial(self._largest_size, size, four_bits) for size in self._reducible()[-1:]], may_fork)

    def _done(self, works: Sequence[Callable[[], Change | None]], may_fork: bool) -> list[Change]:
        guarded: list[Callable[[], Change | None]] = [partial(self._if_it_applies, work) for work in works]
        waits = [background.started(work) if may_fork and number else work for number, work in enumerate(guarded)]
        return list(filter(None, (wait() for wait in waits)))

    def _if_it_applies(self, work: Callable[[], Change | None]) -> Change | None:
        try:
            with failures_explained(self.asked.step.example.source):
                return work()
        except InputError:
            return None

    # Other set-ups

    def _allocator_settings(self) -> list[Changed]:
        """If the tensors fit, and only their blocks do not."""
        asked = self.asked
        decides = self.plan.allocated_bytes <= asked.budget_bytes and not asked.question.expandable_segments
        return [{"expandable_segments": True}] * decides

    def _optimizers(self) -> list[Changed]:
        """Those that save at least what is lacking."""
        step, plan = self.asked.step, self.plan
        most_bytes = step.floor_bytes() - max(1, plan.allocated_bytes - self.asked.budget_bytes)
        names = _LEANER_OPTIMIZERS.get(step.optimizer.name, ()) if step.optimizer else ()
        steps = [{"optimizer": name} for name in names]
        return [each for each in steps if self.asked.changed(**each).step.floor_bytes() <= most_bytes]

    def _cards(self) -> list[Changed]:
        """The first powers of two that leave room for the activations, which sharding does not shrink."""
        step, budget_bytes = self.asked.step, self.asked.budget_bytes
        in_layers = [sum(weight.nbytes for weight in layer.parameters()) for layer in step.layers]
        gathered_bytes = sum(weight.nbytes for weight in step.weights) - sum(in_layers) + max(in_layers, default=0)
        room_bytes = budget_bytes - self.least_activation_bytes - gathered_bytes
        sharded_bytes = step.cards * (_lasting_bytes(step) + sum(map(step.stored_bytes, step.trained)))
        counts = (2**power for power in range(step.cards.bit_length(), _MOST_CARDS.bit_length()))
        return [
            {"shard": count}
            for count in counts
            if sharded_bytes / count <= room_bytes and sharded_bytes / (count / 2) > _SMALL_STATE * budget_bytes
        ][:_COUNTS_TRIED]

    def _mildest(self, name: str, steps: Iterable[Changed]) -> Change | None:
        for step in steps:
            columns = self.asked.changed(**step)
            if columns.has_room_for_state and (run := self._quick_proof(columns) or _fitting_plan(columns)):
                return Change(name, _flags(step), True, run.allocated_bytes)
        return None

    def _quick_proof(self, columns: Columns) -> Run | None:
        """Checkpointing is far quicker to work out, and a plan can do all that it does."""
        if _lasting_bytes(columns.step) + self.activation_bytes.get("checkpointing", math.inf) > columns.budget_bytes:
            return None
        return column.run if (column := columns.checkpointing) and column.run.fits else None

    # Smaller sizes

    def _reducible(self) -> list[str]:
        return [size for size, least in _LEAST_SIZES.items() if self.sizes.get(size, 0) > least]

    def _largest_size(self, size: str, others: Changed) -> Change | None:
        """From a guess, in growing strides and then by halves, over sizes that are at most an eighth apart."""
        recorder, base = self.asked.recorder, self.asked.changed(**others) if others else self.asked
        if not base.has_room_for_state:
            return None
        sizes = [each for each in _round_numbers(self.sizes[size]) if each >= _LEAST_SIZES[size]]
        at = max(0, bisect_right(sizes, self._guess(size, base)) - 1)
        low, high, stride, best, most_ops = -1, len(sizes), 1, None, recorder.op_count + _MOST_OPS
        while high - low > 1:
            start = recorder.op_count
            try:
                with failures_explained(base.step.example.source):
                    run = _fitting_plan(base.changed(**{size: sizes[at]}))
                low, high, best = (at, high, (sizes[at], run)) if run else (low, at, best)
            except InputError:  # the model cannot take so little, as when its images need more tokens
                low = at
            if best and 2 * recorder.op_count - start > most_ops:
                break
            middle = (low + high) // 2
            at = max(0, high - stride) if low < 0 else min(low + stride, high - 1) if high == len(sizes) else middle
            stride *= 2
        if best is None:
            return None
        name, found = f"4-bit weights and {_NAMES[size].lower()}" if others else _NAMES[size], {size: best[0]}
        return Change(name, _flags(others | found), True, best[1].allocated_bytes, {} if others else found)

    def _guess(self, size: str, base: Columns) -> float:
        """As if the activations grew with it, and nothing else did."""
        room_bytes = base.budget_bytes - _lasting_bytes(base.step)
        return self.sizes[size] * room_bytes / max(1, self.least_activation_bytes)


def _lasting_bytes(step: WeightlessStep) -> int:
    """What is held between steps."""
    return sum(map(step.stored_bytes, step.weights)) + sum(step.state_sizes())


def _fitting_plan(columns: Columns) -> Run | None:
    return columns.tries[-1].run if columns.has_fitting_try else None


def _round_numbers(limit: int) -> list[int]:
    """Those below the limit with at most four binary digits that are not trailing zeros: 1 to 16, 18, 20 and so on."""
    numbers = {digits << shift for digits in range(1, 16) for shift in range(limit.bit_length())}
    return sorted(number for number in numbers if number < limit)


def _flags(step: Changed) -> str:
    flags = {f"--{name.replace('_', '-')}": setting for name, setting in step.items()}
    return " ".join(flag if setting is True else f"{flag} {setting}" for flag, setting in flags.items())
