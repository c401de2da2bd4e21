"""All that can be asked of a plan, by any caller: the API, the commands, or a framework's runtime."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from threading import Event
from typing import Any, TypedDict

from ..cost.optimizers import optimizer_named
from ..formats.plan_file import PlanFile, read_plan
from ..formats.text import StrPath
from ..ir.graph import Graph
from ..passes.settings import Settings
from ..solvers.task import Control, Progress
from ..support.errors import InputError, quote
from ..support.units import means_device, means_lowest, parse_share, parse_size
from .card import room_bytes
from .result import Plan

Budget = int | str | None
PlanSource = Plan | StrPath | Mapping[str, Any]


class SizeOptions(TypedDict, total=False):
    dims: Mapping[str, int] | None
    dynamic: str | None
    device: str | None
    optimizer: str | None
    accumulate: bool


class Options(SizeOptions, total=False):
    """The keywords that every search takes. docs/python.md describes them."""

    split: bool
    keep: Sequence[str]
    recompute: Sequence[str]
    effort: float
    time_limit: float | None
    progress: Callable[[Progress], None] | None
    stop: Event | None


@dataclass(frozen=True)
class Request:
    budget: Budget = None
    max_slowdown: float | str | None = None
    solver: str = "auto"
    settings: Settings = field(default_factory=Settings)
    control: Control = field(default_factory=Control)
    file: PlanFile | None = None  # to replay, in place of a search
    reserve_bytes: int = 0  # set aside for what a runtime cannot see
    split: bool = False  # whether a search may split ops

    @property
    def wants_lowest(self) -> bool:
        return means_lowest(self.budget)

    @property
    def is_share(self) -> bool:
        return "%" in str(self.budget)

    @property
    def budget_bytes(self) -> int | None:
        """The budget if it is a fixed size, which does not move with the graph."""
        return None if self.budget is None or self.wants_lowest or self.is_share else budget_in_bytes(self.budget, 0)

    @property
    def is_in_bytes(self) -> bool:
        return self.budget_bytes is not None


def make_request(
    budget: Budget = None,
    graph: Graph | None = None,
    *,
    plan: PlanSource | None = None,
    max_slowdown: float | str | None = None,
    solver: str = "auto",
    reserve: int | str = 0,
    split: bool = False,
    dims: Mapping[str, int] | None = None,
    dynamic: str | None = None,
    device: str | None = None,
    optimizer: str | None = None,
    accumulate: bool = False,
    keep: Sequence[str] = (),
    recompute: Sequence[str] = (),
    effort: float = 1.0,
    time_limit: float | None = None,
    progress: Callable[[Progress], None] | None = None,
    stop: Event | None = None,
) -> Request:
    """Checks all that can be checked without a graph, which is only for the budget "device"."""
    if not 0 <= effort <= 1000:
        raise InputError(f"effort must be from 0 to 1000, not {quote(effort)}")
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"a time limit is a number of seconds, 0 or more, not {quote(time_limit)}")
    if "%" in str(reserve):
        raise InputError(f'reserve is a size, such as "1GiB", not {quote(reserve)}')
    if means_device(budget):
        budget = room_bytes(device, graph)
    if budget is not None and not means_lowest(budget):
        budget_in_bytes(budget, 0)
    if optimizer:
        optimizer_named(optimizer)
    return Request(
        budget,
        max_slowdown,
        solver,
        Settings(dims or {}, dynamic, device, optimizer, accumulate, _patterns(keep), _patterns(recompute)),
        Control(effort, None if time_limit is None else time.monotonic() + time_limit, stop, progress),
        None if plan is None else read_plan(plan.to_json() if isinstance(plan, Plan) else plan),
        budget_in_bytes(reserve, 0),
        bool(split),
    )


def budget_in_bytes(budget: int | str, baseline_peak_bytes: int) -> int:
    if isinstance(budget, str):
        return int(parse_share(budget) * baseline_peak_bytes) if "%" in budget else parse_size(budget)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or budget < 0 or budget % 1 != 0:
        raise InputError(f'a budget is a whole number of bytes, or text such as "24GiB" or "60%", not {quote(budget)}')
    return int(budget)


def slowdown_share(max_slowdown: float | str) -> float:
    share: float | Fraction = parse_share(max_slowdown) if isinstance(max_slowdown, str) else max_slowdown
    if not share >= 0:
        raise InputError(f'a slowdown is a share such as 0.1 or "10%", not {quote(max_slowdown)}')
    return float(share)


def _patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
