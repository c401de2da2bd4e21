"""From a source and a question to an estimate."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...analysis.curves import Curve
from ...analysis.estimate import TITLES, Estimate, Question, Run
from ...analysis.page.step import estimate_page
from ...importing.configurations import model_kind
from ...importing.locating import is_script
from ...importing.options import ImportOptions
from ...importing.user_code import failures_explained
from ...support.documents import Document
from ...support.errors import InputError
from .. import compat
from . import background, wording
from .batches import Batches
from .changes import Changes
from .columns import Column, Columns
from .cuda import as_on_cuda
from .models import Models, live_models, pretrained_models, script_models
from .trace_curve import curve_of
from .watching import WatchedRecorder

Found = TypeVar("Found")

_CAPABILITY_WITHOUT_CARD = 8.0


def estimate_named(source: str, config: Document | None, options: Document, question: Document) -> Document:
    """This runs in the child process. `config` is the content of a config.json, if the source is one.

    The page goes back with the estimate, since a name such as /dev/stdout means another stream here.
    """
    if is_script(source):
        models = script_models(source)
    else:
        models = pretrained_models(source, config, source if config is None else _name_of(Path(source), config))
    found, page = _estimate(models, source, ImportOptions.of(options), Question(**question), may_fork=True)
    return {"estimate": found.to_json(), "page": page}


def estimate_live(model: Any, inputs: Any, options: ImportOptions, question: Question) -> tuple[Estimate, str | None]:
    models = live_models(model, inputs)
    return _estimate(models, models.name, options, question, may_fork=False)


def _name_of(path: Path, config: Document) -> str:
    """Never a folder's, since the page is passed on."""
    return model_kind(config) if path.stem == "config" else path.stem


def _estimate(
    models: Models, source: str, options: ImportOptions, question: Question, may_fork: bool
) -> tuple[Estimate, str | None]:
    """With its page, if one is asked for."""
    device, unfused = question.rates, set[str]()
    with (
        failures_explained(source),
        compat.version_noted(),
        warnings.catch_warnings(action="ignore"),
        as_on_cuda(device.card.capability if device.card else _CAPABILITY_WITHOUT_CARD, unfused),
    ):
        columns = Columns(models, options, question, WatchedRecorder(device))
        work, is_slow = partial(_comparison, columns, source), not columns.eager.run.fits
        compared = cache(background.started(work) if is_slow and may_fork else work)
        planned = columns.plan(lambda: compared().runs)
        runs, activation_bytes, curves, largest, failures = compared()
        plan, sizes = planned.run, columns.step.example.sizes
        notes = [*wording.assumptions(columns, unfused, "fused_loss" in runs), *planned.notes, *failures]
        changes = []
        if not plan.fits:
            changes = Changes(columns, plan, {**activation_bytes, "plan": planned.activation_bytes}).that_fit(may_fork)
    smaller = {name: size for change in changes for name, size in change.sizes.items()}
    if largest is not None:
        plan = replace(plan, largest_batch=max(largest, sizes["batch"]) if plan.fits else smaller.get("batch", 0))
    found = Estimate(
        name=models.name,
        setup=wording.setup(columns),
        device=device.name,
        memory_bytes=device.card.memory_bytes if device.card else None,
        capacity_bytes=columns.capacity_bytes,
        budget_bytes=columns.budget_bytes,
        sizes=sizes,
        optimizer=question.optimizer,
        eager=runs["eager"],
        checkpointing=runs.get("checkpointing"),
        fused_loss=runs.get("fused_loss"),
        plan=plan,
        recomputed=planned.recomputed if plan.fits else {},
        splits=planned.splits if plan.fits else {},
        longest_seq=smaller.get("seq"),
        assumptions=tuple(dict.fromkeys(notes)),
        changes=tuple(changes),
        code=tuple(wording.code(columns, planned.given_bytes)) if plan.fits else (),
    )
    return found, None if question.html is None else estimate_page(found, [*curves, *_curves({"plan": planned})])


class _Comparison(NamedTuple):
    """What the second core works out, while the first makes the plan."""

    runs: dict[str, Run]
    activation_bytes: dict[str, int]
    curves: list[Curve]
    largest_planned_batch: int | None
    failures: list[str]  # the reasons for what could not be worked out


def _comparison(columns: Columns, source: str) -> _Comparison:
    failures: list[str] = []

    def tried(what: str, work: Callable[[], Found]) -> Found | None:
        try:
            with failures_explained(source):
                return work()
        except InputError as error:
            failures.append(f"{what}: {error}")
            return None

    def largest(search: Callable[[], int]) -> int | None:
        return tried("The model fails at another batch size", search) if "batch" in batches.sizes else None

    batches, found = Batches(columns), {"eager": columns.eager}
    if checkpointing := tried("The model fails under checkpointing", lambda: columns.checkpointing):
        found["checkpointing"] = checkpointing
    if not failures and (fused := tried("The model fails with a fused loss", lambda: columns.fused_loss)):
        found["fused_loss"] = fused
    runs = {
        name: replace(column.run, largest_batch=largest(partial(batches.largest, name, column.run)))
        for name, column in found.items()
    }
    # A plan can keep whatever eager or checkpointing keeps.
    least = max(run.largest_batch or 0 for name, run in runs.items() if name != "fused_loss")
    activation_bytes = {name: column.activation_bytes for name, column in found.items()}
    return _Comparison(
        runs, activation_bytes, _curves(found), largest(partial(batches.largest_planned, least)), failures
    )


def _curves(columns: dict[str, Column]) -> list[Curve]:
    return [
        curve_of(TITLES[name], column.run, column.recording, column.origins)
        for name, column in columns.items()
        if column.origins
    ]
