"""From a source and a question to an estimate."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...analysis.estimate import Estimate, Question, Run
from ...importing.locating import is_script
from ...importing.options import ImportOptions
from ...importing.user_code import failures_explained
from ...support.documents import Document
from ...support.errors import InputError
from .. import compat
from . import background, wording
from .changes import changes_for
from .columns import Columns
from .cuda import as_on_cuda
from .models import Models, live_models, pretrained_models, script_models
from .planned import page_of
from .recorder import Recorder

Found = TypeVar("Found")

_CAPABILITY_WITHOUT_CARD = 8.0


def estimate_named(source: str, config: Document | None, options: Document, question: Document) -> Document:
    """This runs in the child process. `config` is the content of a config.json, if the source is one.

    The page goes back with the estimate, since a name such as /dev/stdout means another stream here.
    """
    if is_script(source):
        models = script_models(source)
    else:
        models = pretrained_models(source, config, source if config is None else _name_of(Path(source)))
    found, page = _estimate(models, source, ImportOptions.of(options), Question(**question), may_fork=True)
    return {"estimate": found.to_json(), "page": page}


def estimate_live(model: Any, inputs: Any, options: ImportOptions, question: Question) -> tuple[Estimate, str | None]:
    models = live_models(model, inputs)
    return _estimate(models, models.name, options, question, may_fork=False)


def _name_of(path: Path) -> str:
    return path.resolve().parent.name if path.stem == "config" else path.stem


def _estimate(
    models: Models, source: str, options: ImportOptions, question: Question, may_fork: bool
) -> tuple[Estimate, str | None]:
    """With the plan's page, if one is asked for."""
    device, unfused = question.rates, set[str]()
    with (
        failures_explained(source),
        compat.version_noted(),
        warnings.catch_warnings(action="ignore"),
        as_on_cuda(device.card.capability if device.card else _CAPABILITY_WITHOUT_CARD, unfused),
    ):
        columns = Columns(models, options, question, Recorder(device))
        work, is_slow = partial(_comparison, columns, source), not columns.eager.fits
        compare = background.started(work) if is_slow and may_fork else work
        plan, (eager, checkpointing, largest, failures) = columns.plan, compare()
        if largest is not None and (batch := columns.batch):
            plan = replace(plan, largest_batch=max(largest, batch) if plan.fits else min(largest, batch - 1))
        notes = [*wording.assumptions(columns, unfused), *failures]
        page = None if question.html is None else page_of(columns.step, columns.budget_bytes)
        changes = () if plan.fits else tuple(changes_for(columns))
    found = Estimate(
        models.name,
        device.name,
        device.card.memory_bytes if device.card else None,
        columns.budget_bytes,
        columns.step.example.sizes,
        eager,
        checkpointing,
        plan,
        tuple(dict.fromkeys(notes)),
        changes,
        tuple(wording.code(columns)) if plan.fits else (),
    )
    return found, page


def _comparison(columns: Columns, source: str) -> tuple[Run, Run | None, int | None, list[str]]:
    """Eager, checkpointing and the plan's largest batch, with the reasons for any that could not be worked out."""
    failures: list[str] = []

    def tried(what: str, work: Callable[[], Found]) -> Found | None:
        try:
            with failures_explained(source):
                return work()
        except InputError as error:
            failures.append(f"{what}: {error}")
            return None

    def largest(search: Callable[[], int]) -> int | None:
        return tried("The model fails at another batch size", search) if columns.batch else None

    eager = replace(columns.eager, largest_batch=largest(lambda: columns.largest_eager_batch))
    if checkpointing := tried("The model fails under checkpointing", lambda: columns.checkpointing):
        checkpointing = replace(checkpointing, largest_batch=largest(lambda: columns.largest_checkpointed_batch))
    else:
        columns.checkpointing = None
    return eager, checkpointing, largest(lambda: columns.largest_planned_batch), failures
