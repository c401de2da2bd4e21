"""The budget planner's plans and proofs on small random graphs, graded by the exact solver."""

from dataclasses import replace
from functools import cache
from statistics import mean

import pytest

from planner.memory.simulate import simulate
from planner.pipeline.solving import graded
from planner.solvers.exact import refinement as exact
from planner.solvers.search import budget
from planner.solvers.task import Control, Solution, Task
from tests.builders import FEATURES, problem_of, random_document

CONTROL = Control(effort=0.2)


def best_within(problem, budget_bytes):
    """From the baseline, so that no claim of the budget planner's is taken on trust."""
    task = Task(budget_bytes)
    solution = exact.improve(problem, task, Solution(problem.baseline))
    return graded(simulate(problem, problem.baseline), task, "exact", solution)


def planned(problem, budget_bytes):
    """The planner alone: `make_plan` would hand a missed budget on to the exact solver."""
    task = Task(budget_bytes, control=CONTROL)
    return graded(simulate(problem, problem.baseline), task, "budget", budget.solve(problem, task))


@cache
def contests():
    """The planner's plan beside the best one: at the lowest peak, just under it, and halfway up to the baseline's."""
    pairs = []
    for seed in range(50):
        problem = problem_of(random_document(seed, 6, FEATURES - {"always"}))
        lowest = best_within(problem, 0)
        assert lowest.lower_bound_bytes == lowest.peak_bytes, seed
        halfway = (lowest.peak_bytes + lowest.baseline.peak_bytes) // 2
        for budget_bytes in {lowest.peak_bytes - 1, lowest.peak_bytes, halfway}:
            best = best_within(problem, halfway) if budget_bytes == halfway else lowest
            best = replace(best, budget_bytes=budget_bytes, lower_bound_bytes=lowest.peak_bytes)
            pairs.append((seed, planned(problem, budget_bytes), best))
    return pairs


def test_the_bound_is_never_above_the_optimum():
    for seed, ours, best in contests():
        assert not best.fits or ours.lower_bound_us <= best.time_us + 1e-9, seed


def test_the_least_peak_is_never_above_the_lowest_peak():
    for seed, ours, best in contests():
        assert (ours.lower_bound_bytes or 0) <= best.lower_bound_bytes, seed


def test_optimal_and_infeasible_are_said_only_when_true():
    for seed, ours, best in contests():
        assert ours.status != "infeasible" or not best.fits, seed
        assert ours.status != "optimal" or ours.time_us == pytest.approx(best.time_us), seed


def test_the_planner_nearly_always_fits_and_is_near_the_optimum():
    possible = [(ours, best) for _, ours, best in contests() if best.fits]
    assert mean(ours.fits for ours, _ in possible) >= 0.8
    assert mean(ours.time_us / best.time_us for ours, best in possible if ours.fits) <= 1.01
