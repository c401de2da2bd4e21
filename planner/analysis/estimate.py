"""The answer to "will it fit on my card?". Every figure in it is modelled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ..cost.allocator import usable_bytes
from ..cost.devices import Device, parse_device
from ..cost.optimizers import optimizer_named
from ..pipeline.request import budget_in_bytes
from ..support.documents import Document
from ..support.errors import InputError, quote
from ..support.units import format_bytes, format_time, host_bytes, means_lowest

TITLES = {"eager": "Eager", "checkpointing": "Checkpointing", "fused_loss": "Fused loss", "plan": "Plan"}


@dataclass(frozen=True)
class Question:
    """All that is asked besides the model and its set-up. It passes to the child process as JSON."""

    device: str | None = None
    budget: int | str | None = None
    optimizer: str | None = None
    accumulate: bool = False
    tf32: bool = False
    split: bool = True
    html: str | None = None  # where to write the page
    offload: int | str = 0  # the most pinned host memory
    expandable_segments: bool = False

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            optimizer_named(self.optimizer)
        host_bytes(self.offload)
        if means_lowest(self.budget):
            raise InputError("an estimate's budget is a size or a share of eager's peak, not \"min\"")
        if self.budget is not None:
            budget_in_bytes(self.budget, 0)
        if self.rates.card is None and self.budget is None:
            raise InputError(f"device {quote(self.device)} has no memory size. Give --budget too, or name a card.")

    @property
    def rates(self) -> Device:
        device = parse_device(self.device)
        return device.with_tf32() if self.tf32 else device

    def outside_bytes(self, cards: int) -> int:
        """What the process holds on the card outside PyTorch's allocator."""
        card = self.rates.card
        return card.memory_bytes - card.free_bytes(cards > 1) if card else 0

    def limits(self, cards: int, eager_bytes: int) -> tuple[int, int | None]:
        """The most that may be allocated, and the most that may be reserved. A budget above the card's lifts both."""
        card = self.rates.card
        free_bytes = card.free_bytes(cards > 1) if card else 0
        budget_bytes = usable_bytes(free_bytes) if self.budget is None else budget_in_bytes(self.budget, eager_bytes)
        return budget_bytes, free_bytes if card and budget_bytes <= free_bytes else None


@dataclass(frozen=True)
class Run:
    """One way to run the step, on one card."""

    fits: bool
    time_us: float
    allocated_bytes: int
    reserved_bytes: int
    parts: Mapping[str, int]  # of `reserved_bytes`: weights, gradients, optimizer, activations and reserve
    largest_batch: int | None = None  # None if the inputs have no batch
    host_bytes: int = 0  # the most pinned host memory in use


@dataclass(frozen=True)
class Change:
    """Another set-up, for when nothing fits. Only those that fit are offered."""

    name: str
    options: str
    fits: bool
    allocated_bytes: int
    sizes: Mapping[str, int] = field(default_factory=dict)  # its batch or its sequence, if it changes nothing else


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate:
    name: str
    setup: str
    device: str
    memory_bytes: int | None
    capacity_bytes: int | None  # the most that the allocator may reserve
    budget_bytes: int
    sizes: Mapping[str, int]
    optimizer: str | None
    eager: Run
    checkpointing: Run | None  # None if the model has no repeated layers
    fused_loss: Run | None  # None if the model has no head that makes logits for its loss
    plan: Run
    recomputed: Mapping[str, int]  # the bytes that the plan makes again, by module
    splits: Mapping[str, int]  # the number of its chunks, by module
    longest_seq: int | None  # that was found to fit, if the one asked for does not
    assumptions: tuple[str, ...]
    changes: tuple[Change, ...]
    code: tuple[str, ...]  # the lines that run the plan

    @property
    def fits(self) -> bool:
        return self.plan.fits

    @property
    def runs(self) -> dict[str, Run]:
        return {name: run for name in TITLES if (run := getattr(self, name))}

    def to_json(self) -> Document:
        listed = {"assumptions": list(self.assumptions), "code": list(self.code)}
        return {"fits": self.fits, **asdict(self), **listed, "changes": list(map(asdict, self.changes))}

    @staticmethod
    def from_json(document: Document) -> Estimate:
        parts: dict[str, Any] = {name: document[name] and Run(**document[name]) for name in TITLES}
        parts |= {name: tuple(document[name]) for name in ("assumptions", "code")}
        parts["changes"] = tuple(Change(**change) for change in document["changes"])
        return Estimate(**{name: item for name, item in document.items() if name != "fits"} | parts)

    def __repr__(self) -> str:
        return f"<Estimate {self.name!r} on {self.device}: {'fits' if self.fits else 'does not fit'}>"

    def __str__(self) -> str:
        lines = [f"{self.name} on {self.device}, budget {format_bytes(self.budget_bytes)} (modelled)"]
        for name, run in self.runs.items():
            figures = f"{format_bytes(run.reserved_bytes)} reserved, {format_time(run.time_us)} a step"
            lines.append(f"{name}: {'fits' if run.fits else 'does not fit'}, {figures}")
        return "\n".join(lines)
