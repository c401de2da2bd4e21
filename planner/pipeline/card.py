"""What a card leaves for a step: the budget "device", and a note for a peak above it."""

from __future__ import annotations

from dataclasses import replace

from ..cost.allocator import usable_bytes
from ..cost.devices import Device, parse_device
from ..ir.graph import Graph
from ..ir.optypes import base_name
from ..memory.problem import Problem
from ..support.errors import InputError, quote
from ..support.units import bytes_apart
from .result import Plan


def room_bytes(device: str | Device | None, graph: Graph | None) -> int:
    """The budget "device". A graph with no card named is for the default one; a runtime, which has no graph, is not."""
    if device is None and graph is None:
        raise InputError('the budget "device" needs to know the card. Name it, as in device="t4", or give a size.')
    if (card := parse_device(device).card) is None:
        raise InputError(f"device {quote(device)} has no memory size. Give a size as the budget, or name a card.")
    is_sharded = graph is not None and any(base_name(op.op).startswith("all_gather") for op in graph.ops)
    return usable_bytes(card.free_bytes(is_sharded))


def card_notes(problem: Problem, peak_bytes: int, subject: str = "The peak", is_lowest: bool = False) -> list[str]:
    """Nothing unless the user has named a card, and it is too small. No budget mends the lowest peak."""
    device = problem.device
    if problem.settings.device is None or device.card is None:
        return []
    if peak_bytes <= (room := room_bytes(device, problem.original)):
        return []
    peak, left, memory = bytes_apart(peak_bytes, room, device.card.memory_bytes)
    return [
        f"{subject} of {peak} does not fit on the {device.name}, which leaves {left} "
        f"of its {memory}.{' --budget device plans for that.' * (not is_lowest)}"
    ]


def with_card_notes(plan: Plan) -> Plan:
    notes = card_notes(plan.simulations.problem, plan.peak_bytes, is_lowest=not plan.fits)
    return replace(plan, notes=(*plan.notes, *notes))
