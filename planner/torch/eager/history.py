"""The records of one kind of step, and what they say of a step that is about to begin."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .full_card import FullCard
from .inputs import Inputs
from .modes import Event, Mode
from .record import Record

_MOST_RECORDS = 8
_MOST_GROWTH = 2.0  # beyond it, a record's fixed and scaled parts are no longer told apart well enough
_MOST_RETRIES = 2
_WORTH_NEW_SPLITS = 0.1  # of the room that a record's splits were chosen for


class Outlook(NamedTuple):
    """Of the step that is about to begin."""

    inputs: Inputs
    state_bytes: int
    start_bytes: int
    limit_bytes: int | None


@dataclass
class History:
    mode: Mode = Mode.RECORDED  # that the last step ended in
    records: list[Record] = field(default_factory=list)
    margin_bytes: int = 0  # by which steps have missed, though their record said that they would fit
    retries: int = 0
    is_off_course: bool = False  # the last step on a CPU ran other ops than its record
    full_card: FullCard = field(default_factory=FullCard)

    def add(self, record: Record) -> None:
        """Steps with the same inputs may still differ, as under layer drop. Then the largest is the one to go by."""
        for other in [each for each in self.records if each.inputs == record.inputs]:
            self.records.remove(other)
            is_comparable = _room(other) == _room(record)
            if is_comparable and other.eager_peak.at(1) > 1.02 * record.eager_peak.at(1):
                record, other = other, record
            if is_comparable and record.has_splits == other.has_splits:
                record.absorb(other)
        self.records.append(record)
        if len(self.records) > _MOST_RECORDS:
            self.records.remove(min(self.records[:-1], key=lambda each: each.inputs.elements))

    def nearest(self, inputs: Inputs) -> Record | None:
        """The smallest that is no smaller, or else the one that these inputs outgrow the least."""
        return min(self.records, key=lambda each: (inputs.growth_over(each.inputs), each.inputs.elements), default=None)

    def forecast(self, record: Record | None, outlook: Outlook, is_open_ended: bool, may_be_eager: bool) -> Event:
        """`is_open_ended` is for a share or "min", whose limit rises with the step."""
        if record is None:
            return Event.UNKNOWN
        growth, limit_bytes = outlook.inputs.growth_over(record.inputs), outlook.limit_bytes
        if limit_bytes is None:  # only passes without gradients have run
            return Event.UNKNOWN if growth > _MOST_GROWTH else Event.TIGHT if record.has_splits else Event.ROOMY
        # Attention may grow with the square of the length. A block that has never run may yet do so.
        scale = growth * growth if growth > 1 else max(outlook.inputs.shrinkage_from(record.inputs), 0.01)
        eager_bytes = record.eager_peak.at(scale * (1 if record.has_seen_every_block else 2))
        margin_bytes = self.margin_bytes + self.full_card.margin_bytes
        fits_as_it_is = eager_bytes + outlook.start_bytes - record.start_bytes + margin_bytes <= limit_bytes
        # Even a product that was deferred in vain has changed the order of the step, and so its peak.
        if fits_as_it_is and may_be_eager and not record.has_deferrals:
            return Event.ROOMY
        room_bytes = limit_bytes - outlook.state_bytes
        if growth > 1:
            is_safe = growth <= _MOST_GROWTH and record.lowest.at(scale) - record.state_bytes <= room_bytes
            return Event.TIGHT if is_safe else Event.UNKNOWN
        if self.may_do_better(record, room_bytes) and not is_open_ended:
            return Event.UNKNOWN
        if (before := _room(record)) is None:
            return Event.UNKNOWN if record.has_splits and not is_open_ended else Event.TIGHT
        has_other_room = abs(room_bytes - before) > _WORTH_NEW_SPLITS * abs(before)
        return Event.UNKNOWN if has_other_room and record.has_choices else Event.TIGHT

    def note_retry(self, record: Record) -> None:
        """A step of this record's size is recorded again. If that one was over its limit, this one aims lower."""
        if record.limit_bytes is not None and (excess_bytes := record.lowest.at(1) - record.limit_bytes) > 0:
            self.retries, self.margin_bytes = self.retries + 1, self.margin_bytes + 2 * excess_bytes

    def may_do_better(self, record: Record, room_bytes: int) -> bool:
        """Whether no plan for this record fits, and yet another record, with other splits or cuts, might."""
        excess_bytes = record.lowest.at(1) - record.state_bytes - room_bytes
        if 0 < excess_bytes <= record.underrated_bytes and self.retries < _MOST_RETRIES:
            return True
        if excess_bytes <= 0 or record.bound_bytes - record.state_bytes > room_bytes:
            return False
        before = _room(record)
        return before is None or room_bytes < before or (record.could_split_finer and self.retries < _MOST_RETRIES)


def _room(record: Record) -> int | None:
    return None if record.limit_bytes is None else record.limit_bytes - record.state_bytes
