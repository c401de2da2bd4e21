"""Sends a question to the code that estimates it: in this process for a live model, else in a child."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import Any

from ..analysis.estimate import Estimate, Question
from ..formats.output import check_writable, write_text
from ..importing.child import run_in_child
from ..importing.locating import is_configuration, is_script, locate, read_source_json
from ..importing.options import ImportOptions
from ..support.errors import InputError, require_installed
from .outputs import check_not_input

_NEEDS_MODEL = "an estimate runs a PyTorch model's own code. Give train.py:build, a config.json or a Hugging Face name"


def estimate_source(source: Any, inputs: Any, question: Question, import_options: dict[str, Any]) -> Estimate:
    if question.html is not None:
        if isinstance(source, str | os.PathLike):
            check_not_input(question.html, source)
        check_writable(question.html)
    found, page = _answer(source, inputs, question, ImportOptions.of(import_options))
    if question.html is not None and page is not None:
        write_text(question.html, page)
    return found


def _answer(source: Any, inputs: Any, question: Question, options: ImportOptions) -> tuple[Estimate, str | None]:
    if options.static or options.cpu_attention:
        raise InputError("--static and --cpu-attention do not apply to an estimate, which runs as on the card")
    require_installed("torch", "torch")
    if callable(source):
        from ..torch.estimate.answer import estimate_live

        if inputs is None:
            raise InputError("give example inputs too, as in planner.estimate(model, (x, y))")
        return estimate_live(source, inputs, options, question)
    if not isinstance(source, str | os.PathLike) or inputs is not None:
        raise InputError(f"{_NEEDS_MODEL}, or a model with its example inputs")
    located, config = locate(os.fspath(source), options, names_need_sizes=False), None
    if not is_script(located) and (located == "-" or os.path.exists(located)):
        config = read_source_json(located) if located.lower().endswith((".json", ".gz", "-")) else None
        if not is_configuration(config):
            raise InputError(f"{source}: {_NEEDS_MODEL}. For a graph, use `recompute plan`.")
    arguments = {"config": config, "options": asdict(options), "question": asdict(question)}
    reply = run_in_child("torch.estimate.answer:estimate_named", source=located, **arguments)
    return Estimate.from_json(reply["estimate"]), reply["page"]
