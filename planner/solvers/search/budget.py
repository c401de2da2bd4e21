"""The budget planner: the least added time under a peak, with a bound on how much less any plan could add."""

from __future__ import annotations

from dataclasses import replace

from ...memory.problem import Problem
from ...memory.simulate import simulate
from ..task import Control, Solution, Task
from ..views import restore
from ._kernel import Draft
from .fitting import construct, polish, squeeze
from .lowest import lowest
from .state import Attempt, Search
from .tightening import tighten, tighten_jointly

# Shares of the effort asked for.
_EFFORT_AT_LOWEST_PEAK = 0.25
_EFFORT_OF_SETTLING = 0.03


def solve(problem: Problem, task: Task) -> Solution:
    if task.budget_bytes is not None and _baseline_fits(problem, task.budget_bytes):
        return Solution(problem.baseline)
    search, effort = Search(problem, task.control), task.control.effort
    if task.max_added_us is not None:
        return _with_floor(search, _solution(problem, search, _lowest_within_time(search, task.max_added_us)))
    if task.budget_bytes is not None and (attempt := _within(search, task.budget_bytes, effort)).fits:
        squeeze(search, attempt)
        search.offer(attempt, _settled(search, attempt))
        tighten_jointly(search, attempt)
        return _solution(problem, search, attempt)
    lowest_bytes = lowest(search).peak_bytes
    # Every unmet budget gives the plan of "min", unless its own search has gone lower.
    earlier, search.front = search.front, list(search.descent)
    # A bound at a peak holds for every lower budget as well.
    attempt = _within(search, lowest_bytes, effort * _EFFORT_AT_LOWEST_PEAK)
    search.front += [draft for draft in earlier if draft.peak_bytes < attempt.best.peak_bytes]
    attempt = _lowest_seen(search, attempt, task.budget_bytes or 0)
    tighten_jointly(search, attempt)
    return _with_floor(search, _solution(problem, search, attempt))


def frontier(problem: Problem, control: Control, points: int = 12) -> list[Solution]:
    """Plans from the quickest to the lowest. Each has a lower peak than the one before, and takes no less time."""
    search = Search(problem, control)
    top, bottom = search.plain.peak_bytes, lowest(search).peak_bytes
    # Time climbs fastest near the lowest peak, so budgets are closest there.
    spans = max(1, points - 1)
    budgets = sorted({bottom + int((top - bottom) * (index / spans) ** 1.5) for index in range(spans + 1)})
    effort = control.effort / len(budgets)
    for budget_bytes in budgets:
        _within(search, budget_bytes, effort)
    peaks = sorted({search.attempt(budget_bytes, effort).best.peak_bytes for budget_bytes in budgets})
    solutions = [_solution(problem, search, _proved(search, peak_bytes, effort)) for peak_bytes in peaks]
    return [_with_floor(search, solution) for solution in _undominated(problem, solutions)]


def _baseline_fits(problem: Problem, budget_bytes: int) -> bool:
    return not problem.has_always and simulate(problem, problem.baseline).figures.peak_bytes <= budget_bytes


def _within(search: Search, budget_bytes: int, effort: float) -> Attempt:
    """The quickest draft found that fits or, failing that, the lowest."""
    attempt = search.attempt(budget_bytes, effort)
    construct(search, attempt)
    if not attempt.fits:
        # The way down to the lowest peak passes through drafts for every budget above it.
        lowest(search)
        search.offer_trimmed(attempt, min(search.front, key=attempt.rank))
    if attempt.fits and effort:
        tighten(search, attempt)
    # Annealing at the budget may yet get a little under the lowest peak found.
    if budget_bytes >= max(search.proofs.least_peak_bytes, attempt.best.peak_bytes * 0.95):
        polish(search, attempt)
    return attempt


def _lowest_seen(search: Search, attempt: Attempt, budget_bytes: int) -> Attempt:
    """A search for a quicker draft may pass through a lower one, which may even meet the budget."""
    while (aim_bytes := max(budget_bytes, min(draft.peak_bytes for draft in search.front))) < attempt.best.peak_bytes:
        attempt = _proved(search, aim_bytes, attempt.effort)
    return attempt


def _settled(search: Search, attempt: Attempt) -> Draft:
    """Of equally quick drafts the lowest, so that a tighter budget does not come back with a higher peak."""
    work = attempt.effort * _EFFORT_OF_SETTLING * search.drafts.annealing_work
    return search.drafts.settle(attempt.best, work) if work else attempt.best


def _lowest_within_time(search: Search, max_added_us: float) -> Attempt:
    def best_bytes() -> int:
        allowed_us = max_added_us + search.drafts.tick_us * search.drafts.op_count
        return min((d.peak_bytes for d in search.front if d.added_us <= allowed_us), default=search.plain.peak_bytes)

    effort, floor_bytes = search.control.effort, lowest(search).peak_bytes - 1
    # Bisect the whole range quickly, then the last few percent with care.
    for reach, rounds, round_effort in ((1.0, 10, 0.0), (0.1, 4, effort / 8)):
        too_low = max(floor_bytes, int(best_bytes() * (1 - reach)))
        for _ in range(rounds):
            if best_bytes() - too_low <= 1 or search.control.should_stop:
                break
            middle = (too_low + best_bytes()) // 2
            _within(search, middle, round_effort)
            too_low = middle if best_bytes() > middle else too_low
    return _proved(search, best_bytes(), effort * _EFFORT_AT_LOWEST_PEAK)


def _proved(search: Search, peak_bytes: int, effort: float) -> Attempt:
    attempt = search.attempt(peak_bytes, effort)
    construct(search, attempt)
    tighten(search, attempt)
    return attempt


def _undominated(problem: Problem, solutions: list[Solution]) -> list[Solution]:
    """Highest peak first, from the baseline if it is valid. Judged by the simulator, which times views exactly."""
    measured = [(simulate(problem, solution.schedule).figures, solution) for solution in solutions]
    measured.sort(key=lambda pair: (pair[0].peak_bytes, pair[0].time_us))
    front = measured[:1]
    for figures, solution in measured[1:]:
        if figures.time_us < front[-1][0].time_us:
            front.append((figures, solution))
    baseline = simulate(problem, problem.baseline).figures
    if not problem.has_always:
        front = [pair for pair in front if pair[0].peak_bytes < baseline.peak_bytes]
        front.append((baseline, Solution(problem.baseline)))
    return [solution for _, solution in reversed(front)]


def _solution(problem: Problem, search: Search, attempt: Attempt) -> Solution:
    graph, draft = search.graph, attempt.best
    if _baseline_fits(problem, draft.peak_bytes):
        return Solution(problem.baseline)
    runs = search.drafts.kernel.postpone_reruns(draft).runs
    return Solution(restore(problem, graph.views, graph.ops_of(runs)), attempt.least_added_us)


def _with_floor(search: Search, solution: Solution) -> Solution:
    proofs = search.proofs
    return replace(solution, least_peak_bytes=proofs.least_peak_bytes, least_peak_reason=proofs.least_peak_reason())
