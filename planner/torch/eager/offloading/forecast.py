"""Reads off a record what `orders` has to know of each tape."""

from __future__ import annotations

from ..record import FORWARD, PassKey, PassNote, Record
from ..room import Room
from .orders import Level, Stop
from .pinned import rounded


def stops_of(record: Record, room: Room, scale: float, limit_bytes: int) -> dict[PassKey, Stop]:
    """For a step that is this much larger. The limit is in the record's terms, with its weights and state."""
    taped = [
        note for note in record.notes if note.key.phase == FORWARD and note.segment and note.segment.structure.saved
    ]
    numbers = {note.segment.serial: number for number, note in enumerate(taped) if note.segment is not None}
    rooms, closed = [limit_bytes] * (len(taped) + 1), 0
    for note in record.notes:
        own = None if note.segment is None else numbers.get(note.segment.serial)
        earlier = closed if own is None else own  # the tapes that this pass has to share the card with
        rooms[earlier] = min(rooms[earlier], limit_bytes - note.need.above(note.bare_start).at(scale))
        closed = earlier + (note.key.phase == FORWARD and own is not None)
    return {
        note.key: Stop(_levels(note, room, scale), scale * room.costs.time_us(note.ops), rooms[number + 1])
        for number, note in enumerate(taped)
    }


def _levels(note: PassNote, room: Room, scale: float) -> list[Level]:
    segment = note.segment
    assert segment is not None
    ladder = room.ladder(segment, None)
    kept, levels = set(ladder.top - segment.structure.free), []
    for price, dropped in [(0.0, ()), *ladder.rungs]:
        kept.difference_update(dropped)
        sizes = sorted((rounded(int(scale * segment.sizes[value])) for value in kept), reverse=True)
        levels.append(Level(price, tuple(sizes)))
    return levels
