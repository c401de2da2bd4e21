"""Raises the bound for a draft that fits: more points, then whole storages, then several points at once."""

from __future__ import annotations

from .. import or_tools
from ..bounds.priced_cut import branch_and_bound, proved_by
from .drafts import THRIFTY
from .fitting import prove_at, repair, start_from_cuts
from .state import Attempt, Search

_MOST_POINTS = 24
# Several points at once take CP-SAT, which is slow to load and to answer.
_JOINT_POINTS = 3
_JOINT_MOST_OPS = 600
_JOINT_FAR = 2e-3  # a share of the baseline's time
_JOINT_WORK = 0.3  # in CP-SAT's deterministic seconds


def tighten(search: Search, attempt: Attempt) -> None:
    """The cuts that come up on the way are offered as drafts too."""
    search.announce("proving a bound", attempt)
    cuts_allowed = int(attempt.effort * min(800, 200_000 / search.drafts.op_count + 8))
    for op in search.fullest(attempt.best, min(cuts_allowed // 8, _MOST_POINTS)):
        if search.is_done(attempt):
            return
        if _comes_close(search, attempt, op) and prove_at(search, attempt, op):
            start_from_cuts(search, attempt, op)
    if attempt.point is None or search.is_done(attempt):
        return
    point, cuts = search.proofs.at(attempt.point)
    room_bytes = attempt.budget_bytes - point.own_bytes
    bound_us, cut = branch_and_bound(cuts, room_bytes, attempt.best.added_us, cuts_allowed, search.drafts.should_stop)
    attempt.least_added_us = max(attempt.least_added_us, bound_us)
    if cut and search.proofs is search.cuts and (start := search.draft_of(attempt.point, cut)):
        repair(search, attempt, start, THRIFTY)


def tighten_jointly(search: Search, attempt: Attempt) -> None:
    """It comes last and only raises the bound, so that the plan is the same without OR-Tools."""
    is_small = search.drafts.op_count <= _JOINT_MOST_OPS * attempt.effort
    if attempt.point is None or not (is_small and search.is_far(attempt, _JOINT_FAR)) or search.is_done(attempt):
        return
    if not (attempt.fits and or_tools.may_help(search.control)):
        return
    from ..bounds.joint import chain_of, least_added_us

    search.announce("proving a bound", attempt)
    points = search.proofs.networks
    chain = chain_of(points, [attempt.point, *search.fullest(attempt.best, _MOST_POINTS)], _JOINT_POINTS)
    work = _JOINT_WORK * attempt.effort
    bound_us = least_added_us(points, chain, attempt.budget_bytes, work, search.drafts.should_stop)
    attempt.least_added_us = max(attempt.least_added_us, bound_us)


def _comes_close(search: Search, attempt: Attempt, op: int) -> bool:
    """One cut at the known price shows whether a point is worth the several that its own price takes."""
    if attempt.point is None:
        return True
    point, cuts = search.proofs.at(op)
    cut = cuts.at_price(attempt.price)
    return cut is not None and proved_by(cut, attempt.budget_bytes - point.own_bytes) > 0.95 * attempt.least_added_us
