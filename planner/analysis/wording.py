"""Sentences about a plan, which the terminal and the page share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..ir.modules import Modules
from ..support.names import counted
from ..support.units import bytes_apart, format_bytes, format_change, times_apart

if TYPE_CHECKING:
    from ..ir.split import Split
    from ..pipeline.result import Plan

_STILL = 0.001  # a peak that falls by less than this share has not moved


def spelled_peaks(plan: Plan) -> dict[int, str]:
    """The text of each size that a report compares with the plan's peak."""
    sizes = plan.peak_bytes, plan.baseline.peak_bytes, plan.budget_bytes or 0, plan.lower_bound_bytes or 0
    return dict(zip(sizes, bytes_apart(*sizes), strict=True))


def figure_rows(plan: Plan) -> list[tuple[str, ...]]:
    """Each figure's name, the baseline's, the plan's, and the change."""
    before, spelled = plan.baseline, spelled_peaks(plan)
    peaks, saved = (before.peak_bytes, plan.peak_bytes), (before.saved_bytes, plan.saved_bytes)
    return [
        ("Peak memory", *(spelled[size] for size in peaks), format_change(*peaks)),
        ("Saved for backward", *bytes_apart(*saved), format_change(*saved)),
        ("Time", *times_apart(before.time_us, plan.time_us), format_change(before.time_us, plan.time_us)),
    ]


def goal_text(plan: Plan) -> str:
    if plan.solver == "check":
        return "the plan is valid"
    if plan.budget_bytes is None:
        return "whole modules" if plan.solver == "modules" else "minimum cut"
    return f"budget {spelled_peaks(plan)[plan.budget_bytes]}"


def verdicts(plan: Plan, has_budget: bool = True) -> Iterator[tuple[str, str]]:
    """Whether it fits, what is proved and what is split, each with its colour."""
    rival = _rival(plan)
    if not plan.fits:
        yield miss_text(plan), "red"
    elif plan.gap == 0:
        fits = f"It fits, and no {rival}{' that fits' * (rival == 'plan')} is quicker."
        yield (
            fits if has_budget else f"No {rival} {'with' if rival == 'plan' else 'and'} this peak is quicker.",
            "green",
        )
    elif plan.gap is not None:
        best = "the best possible" if rival == "plan" else f"the best {rival}"
        gap = f"at most {math.ceil(plan.gap * 1e4) / 100:.2f}% slower than {best}"
        yield f"It fits, and is {gap}." if has_budget else f"For this peak, it is {gap}.", "green"
    if plan.fits and plan.lower_bound_bytes:
        is_lowest = plan.lower_bound_bytes >= plan.peak_bytes
        floor = "a lower peak" if is_lowest else f"a peak below {spelled_peaks(plan)[plan.lower_bound_bytes]}"
        yield f"No {rival} has {floor}.", ""
    yield from ((sentence, "") for sentence in split_sentences(plan))
    if plan.peak_bytes > plan.baseline.peak_bytes:
        yield f"The peak rose. {_what_holds_it(plan)}", "yellow"
    elif plan.solver == "budget" and has_budget and plan.fits and plan.schedule == plan.simulations.before.schedule:
        yield "The peak did not move, as the baseline is already within the budget.", ""
    elif plan.peak_bytes >= plan.baseline.peak_bytes * (1 - _STILL):
        hint = " Try --budget min." if plan.budget_bytes is None else ""
        yield f"The peak did not move. {_what_holds_it(plan)}{hint}", "yellow"


def split_sentences(plan: Plan) -> list[str]:
    """One for each split, with those of repeated layers together."""
    alike: dict[tuple[int, int, bool], list[Split]] = defaultdict(list)
    for split in plan.splits:
        alike[split.chunks, split.rows, split.gradients_in_forward].append(split)
    sentences = []
    for (chunks, rows, is_early), splits in alike.items():
        named = dict.fromkeys(split.module or split.at for split in splits)
        places = ", ".join(Modules(plan.simulations.whole.graph).patterns(named))
        early = ", with its gradients made in forward" if is_early else ""
        sentences.append(f"Split: {places} runs in {chunks} chunks of {counted(-(-rows // chunks), 'row')}{early}.")
    return sentences or (["Nothing is split, as that gained nothing."] if plan.could_split else [])


def miss_text(plan: Plan) -> str:
    spelled = spelled_peaks(plan)
    budget, peak = spelled[plan.budget_bytes or 0], spelled[plan.peak_bytes]
    if plan.solver == "check":
        return f"The peak of {peak} is over the plan's budget of {budget}."
    if plan.status == "infeasible":
        lowest = "With whole modules the peak" if plan.solver == "modules" else "The lowest peak found"
        return f"The budget of {budget} is infeasible: {plan.reason}. {lowest} is {peak}."
    if plan.solver == "modules":
        return f"With whole modules the peak is {peak}, which is over the budget of {budget}."
    return f"No plan was found within {budget}, though none is ruled out. The lowest peak found is {peak}."


def _rival(plan: Plan) -> str:
    """What its bounds speak of."""
    return "plan with these splits" if plan.splits else "plan without splits" if plan.could_split else "plan"


def _what_holds_it(plan: Plan) -> str:
    from .timeline import Timeline

    peak = Timeline(plan.simulations.after).peak
    parts = [f"{role} {format_bytes(size)}" for role, size in list(peak["bytes_by_role"].items())[:3]]
    largest = [name[:40] for name in peak["storages"][:3]]
    if not parts:
        return "Nothing holds any memory."
    where = f"at {op[:40]}" if (op := peak["op"]) else "after the last op"
    return f"It is {where}, held by {', '.join(parts)} (largest: {', '.join(largest)})."
