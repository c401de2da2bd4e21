"""Reads the parts of a plan file that replaying it takes. Other keys are free, since anyone may write a plan."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..ir.schedule import Schedule
from ..ir.split import Split
from ..support import limits
from ..support.errors import InputError, at, quote, suggest
from . import fields
from .text import StrPath, read_json, source_name

VERSION = 1


@dataclass(frozen=True)
class PlanFile:
    source: str
    schedule: Schedule
    sha256: str | None
    budget_bytes: int | None
    settings: dict[str, Any]  # those that the file states, named as in `Settings`
    claims: dict[str, float]  # the figures that it states
    splits: tuple[Split, ...] = ()


def plan_text(document: Mapping[str, Any]) -> str:
    return "{\n" + ",\n".join(f'  "{key}": {json.dumps(item)}' for key, item in document.items()) + "\n}\n"


def read_plan(source: StrPath | Mapping[str, Any]) -> PlanFile:
    if isinstance(source, Mapping):
        return parse_plan(dict(source))
    return parse_plan(read_json(source, is_plan=True), source_name(source))


def parse_plan(document: Any, source: str = "plan") -> PlanFile:
    with at(source):
        stated = {key: item for key, item in fields.record(document, "a plan").items() if item is not None}
        fields.check_version(stated, VERSION)
        graph, budget = stated.get("graph"), stated.get("budget_bytes")
        sha256 = graph.get("sha256") if isinstance(graph, dict) else None
        return PlanFile(
            source,
            _schedule(stated),
            sha256=None if sha256 is None else fields.text(sha256, "sha256"),
            budget_bytes=None if budget is None else fields.whole_number(budget, "budget_bytes"),
            settings={key: read(stated[key], key) for key, read in _SETTING_READERS.items() if key in stated},
            claims={key: fields.number(stated[key], key) for key in ("peak_bytes", "saved_bytes") if key in stated},
            splits=_splits(stated.get("splits", [])),
        )


def _schedule(stated: dict[str, Any]) -> Schedule:
    if "schedule" not in stated:
        if "values" in stated:
            raise InputError("this is a graph file, but a plan is expected here")
        hint = suggest("schedule", map(str, stated)).replace("Did you mean", "Is it spelled")
        raise InputError(
            f'"schedule" is missing: a plan needs {{"schedule": {{"forward": [], "backward": []}}}}.{hint}'
        )
    phases = fields.record(stated["schedule"], '"schedule"', ("forward", "backward"))
    forward, backward = (fields.names(phases.get(key), f"schedule.{key}") for key in ("forward", "backward"))
    if len(forward) + len(backward) > limits.STEPS:
        raise InputError(f'"schedule" has more than the limit of {limits.STEPS:,} steps')
    return Schedule(forward, backward)


def _splits(listed: Any) -> tuple[Split, ...]:
    if not isinstance(listed, list):
        raise InputError(f'"splits" should be a list, not {quote(listed)}')
    splits = []
    for index, item in enumerate(listed):
        with at(f"splits[{index}]"):
            entry = fields.record(item, "a split")
            if missing := [key for key in ("at", "chunks") if key not in entry]:
                raise InputError(f'{quote(missing[0])} is missing: a split needs {{"at": OP, "chunks": N}}')
            splits.append(Split(fields.text(entry["at"], "at"), fields.whole_number(entry["chunks"], "chunks")))
    return tuple(splits)


def _dims(item: Any, key: str) -> dict[str, int]:
    return {name: fields.whole_number(size, f"{key}.{name}") for name, size in fields.record(item, '"dims"').items()}


_SETTING_READERS = {
    "dims": _dims,
    "dynamic": fields.text,
    "device": fields.text,
    "optimizer": fields.text,
    "accumulate": fields.flag,
}
