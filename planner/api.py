"""The Python API, and all that the command calls. docs/python.md is its manual.

Each function imports the answer that it needs, so that one command does not load them all.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from threading import Event
from typing import TYPE_CHECKING, Any, Unpack

from .formats.text import StrPath
from .ir.graph import Graph
from .memory.problem import prepare
from .memory.simulate import simulate
from .pipeline.card import with_card_notes
from .pipeline.planning import plan_for, with_hints
from .pipeline.replay import replay_file
from .pipeline.request import Budget, Options, PlanSource, SizeOptions, make_request
from .pipeline.result import Plan
from .solvers.task import Progress
from .sources.read import read_source
from .support.documents import Document
from .support.errors import InputError, quote, require_installed
from .support.units import means_device

if TYPE_CHECKING:
    from .analysis.estimate import Estimate
    from .analysis.explain import Explanation
    from .analysis.fit import Fit
    from .analysis.frontier import Frontier
    from .analysis.module_plan import ModulePlan
    from .analysis.timeline import Timeline


def load(source: Any, inputs: Any = None, **import_options: Any) -> Graph:
    """Read a graph file, a graph document, anything that `recompute import` reads, or a model with its inputs."""
    return read_source(source, inputs, **import_options)


def plan(
    graph: Graph,
    budget: Budget = None,
    *,
    solver: str = "auto",
    split: bool = False,
    dims: Mapping[str, int] | None = None,
    dynamic: str | None = "value",
    device: str | None = None,
    optimizer: str | None = None,
    accumulate: bool = False,
    keep: Sequence[str] = (),
    recompute: Sequence[str] = (),
    max_slowdown: float | str | None = None,
    effort: float = 1.0,
    time_limit: float | None = None,
    progress: Callable[[Progress], None] | None = None,
    stop: Event | None = None,
) -> Plan:
    """Choose what to keep and what to recompute. The arguments are the options of `recompute plan`.

    A budget that is not met raises nothing: the plan then has the lowest peak found, and `fits` is false.
    """
    _checked(graph)
    request = make_request(**locals())
    return with_card_notes(with_hints(plan_for(prepare(graph, request.settings), request), request))


def check(graph: Graph, plan: PlanSource, *, any_graph: bool = False, **options: Unpack[SizeOptions]) -> Plan:
    """Replay a plan, under the settings that it states unless `options` give others.

    Raises InvalidSchedule if it is invalid, or was made for another graph. With `any_graph`, the latter is a note.
    """
    request = make_request(plan=plan, **options)
    assert request.file is not None
    return with_card_notes(replay_file(_checked(graph), request.file, request.settings, any_graph))


def plan_modules(
    graph: Graph,
    budget: Budget = None,
    *,
    max_slowdown: float | str | None = None,
    checkpoint: Sequence[str] = (),
    **options: Unpack[Options],
) -> ModulePlan:
    """The best modules to wrap in `torch.utils.checkpoint` or, given `checkpoint` patterns, what those would do."""
    from .analysis import module_plan

    if budget is None and max_slowdown is None and not checkpoint:
        raise InputError('give a budget, such as "24GiB" or "min", a largest slowdown, or the modules to checkpoint')
    request = make_request(budget, _checked(graph), **options)
    if request.split:
        raise InputError("whole-module checkpoints cannot split ops. Leave out split=True, or use plan.")
    problem, patterns = prepare(graph, request.settings), [checkpoint] if isinstance(checkpoint, str) else checkpoint
    found = module_plan.plan_modules(problem, request.budget, max_slowdown, request.control, patterns)
    return replace(found, plan=with_card_notes(found.plan))


def frontier(source: Graph | Plan, *, points: int = 12, **options: Unpack[Options]) -> Frontier:
    """About that many plans, from the baseline's peak down to the lowest. A plan brings its graph and its settings."""
    from .analysis.frontier import against_the_card, trace_frontier

    if not 2 <= points <= 200:
        raise InputError(f"a frontier has from 2 to 200 points, not {points}")
    request = make_request(**options)
    if isinstance(source, Plan):
        split = request.split or source.could_split or bool(source.splits)
        return against_the_card(trace_frontier(source.simulations.whole, request.control, points, [source], split))
    problem = prepare(_checked(source), request.settings)
    return against_the_card(trace_frontier(problem, request.control, points, split=request.split))


def fit(
    graph: Graph,
    budget: int | str = "device",
    over: str = "batch",
    *,
    max_slowdown: float | str | None = None,
    **options: Unpack[Options],
) -> Fit:
    """The largest size of the dimension `over` that fits the budget, with and without a plan."""
    from .analysis.fit import fit

    request = make_request(budget, _checked(graph), **options)
    if request.budget is None or request.wants_lowest:
        raise InputError(f'fit needs a size, a share or "device" as its budget, not {quote(budget)}')
    return fit(graph, request.budget, over, request.settings, max_slowdown, request.control, request.split)


def explain(
    source: Graph | Plan,
    name: str | None = None,
    *,
    budget: Budget = None,
    max_slowdown: float | str | None = None,
    plan: PlanSource | None = None,
    **options: Unpack[Options],
) -> Explanation:
    """What holds a plan's peak or, given a name, why that is saved or recomputed and what the other choice costs."""
    from .analysis import explain

    if (plan is not None or isinstance(source, Plan)) and (budget is not None or max_slowdown is not None):
        raise InputError("a plan states its own budget: give either the plan or a goal")
    if isinstance(source, Plan):
        return explain.explain_plan(source, name, make_request(plan=plan, **options))
    request = make_request(budget, _checked(source), max_slowdown=max_slowdown, plan=plan, **options)
    return explain.explain(source, name, request)


def inspect(source: Graph | Plan, **options: Unpack[SizeOptions]) -> Timeline:
    """What is live at each step of a plan, or of a graph when nothing is recomputed."""
    from .analysis.timeline import Timeline

    if isinstance(source, Plan):
        return Timeline(source.simulations.after)
    problem = prepare(_checked(source), make_request(**options).settings)
    return Timeline(simulate(problem, problem.baseline))


def estimate(
    source: Any,
    inputs: Any = None,
    *,
    device: str | None = None,
    budget: int | str | None = None,
    optimizer: str | None = None,
    accumulate: bool = False,
    tf32: bool = False,
    split: bool = True,
    offload: int | str = 0,
    expandable_segments: bool = False,
    html: StrPath | None = None,
    **import_options: Any,
) -> Estimate:
    """Whether a PyTorch training step fits on a card: eagerly, checkpointed, with a fused loss, and under `apply`.

    `source` is a Hugging Face name, a config.json, `train.py:build`, or a model with its example `inputs`.
    """
    from .analysis.estimate import Question
    from .sources.estimating import estimate_source

    budget = None if means_device(budget) else budget
    page = None if html is None else os.fspath(html)
    question = Question(device, budget, optimizer, accumulate, tf32, split, page, offload, bool(expandable_segments))
    return estimate_source(source, inputs, question, import_options)


def verify(
    source: StrPath, *, steps: int = 3, import_options: Mapping[str, Any] | None = None, **options: Any
) -> Document:
    """Run a PyTorch model's step eagerly and under a plan, in a process of its own, as `recompute verify` does.

    It checks `planner.torch.apply`, or the compile backend if `runtime="compile"` or an option that only that has.
    """
    from .importing.child import run_in_child

    require_installed("torch", "torch")
    report: Document = run_in_child(
        "torch.trial:verify_source",
        source=os.fspath(source),
        options=dict(import_options or {}),
        steps=steps,
        **options,
    )
    return report


def _checked(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, not {type(graph).__name__}. Call planner.load on it first.")
    return graph
