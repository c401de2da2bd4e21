"""Sentences that several reports share. Nothing here needs rich."""

from __future__ import annotations

from collections.abc import Iterable

from recompute_planner.text import means_lowest

from ..output import complain


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        complain(f"warning: {message}")


def asked(budget: str | None, max_slowdown: str | None) -> str | None:
    """The goal, where it is not a budget. Such a plan states its own peak as its budget."""
    if max_slowdown:
        return f"lowest peak within +{max_slowdown.strip().lstrip('+')} time"
    return "lowest peak" if means_lowest(budget) else None
