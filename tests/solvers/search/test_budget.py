"""The budget planner, on graphs whose best plans can be worked out by hand."""

from itertools import pairwise
from threading import Event

import pytest

import planner
from planner.pipeline.planning import make_plan
from planner.solvers.task import Control
from tests.builders import FEATURES, SIZE, chain, document, graph, op, problem_of, random_document


def test_a_budget_that_the_baseline_meets_changes_nothing():
    plan = planner.plan(planner.load(chain(4)), "100%")
    assert plan.schedule.forward == ("h1", "h2", "h3", "h4")
    assert (plan.recomputed, plan.status, plan.gap) == ([], "optimal", 0)


def test_one_value_less_costs_one_rerun():
    source = planner.load(chain(8))
    plan = planner.plan(source, planner.plan(source, "100%").peak_bytes - SIZE)
    assert plan.time_us == plan.lower_bound_us == plan.baseline.time_us + 1
    assert plan.status == "optimal"


def test_the_lowest_peak_of_a_chain_reruns_ops_several_times():
    plan = planner.plan(planner.load(chain(10)), "min")
    # The input, the output, and one gradient op's two inputs and result.
    assert plan.peak_bytes == plan.lower_bound_bytes == 5 * SIZE
    assert max(plan.schedule.reruns.values()) > 1


def test_reordering_is_used_before_any_rerun():
    wide = {"a": 1000, "b": 1000}
    source = graph(["a = tile x", "b = tile x", "p = sum a", "q = sum b", "y = add p q"], sizes=wide)
    plan = planner.plan(source, 1300)
    assert (plan.baseline.peak_bytes, plan.peak_bytes, plan.recomputed) == (2200, 1300, [])


def test_a_value_is_dropped_and_made_again_inside_one_phase():
    lines = ["a = tile x", "p = sum a", "b = tile p", "q = sum b", "y = add a q"]
    plan = planner.plan(graph(lines, sizes={"a": 1000, "b": 1000}), 1300)
    assert plan.schedule.forward == ("a", "p", "b", "q", "a", "y")


def test_an_infeasible_budget_names_the_op_and_its_values():
    plan = planner.plan(
        graph(["wide = tile x", "wider = exp wide", "y = sum wider"], sizes={"wide": 900, "wider": 900}), 1000
    )
    assert (plan.status, plan.lower_bound_bytes, plan.fits) == ("infeasible", 1900, False)
    assert plan.reason.startswith('"wider" needs') and '"wide"' in plan.reason


def test_infeasibility_counts_what_cannot_be_made_again():
    forward = [op("mask = bernoulli x", random=True), "p = sum mask", "wide = tile p", "q = sum wide", "y = mul mask q"]
    plan = planner.plan(graph(forward, sizes={"mask": 500, "wide": 500}), 1100)
    assert (plan.status, plan.lower_bound_bytes) == ("infeasible", 1200)
    assert 'held across it ("mask")' in plan.reason


def test_as_the_budget_falls_the_peak_never_rises_and_the_time_never_falls():
    source = planner.load("sample:transformer")
    plans = [planner.plan(source, f"{share}%", effort=0.05) for share in range(100, 0, -10)]
    assert plans[5].fits and not plans[-1].fits
    for loose, tight in pairwise(plans):
        assert tight.peak_bytes <= loose.peak_bytes
        assert tight.time_us >= loose.time_us


def test_a_lower_plan_that_the_search_passes_through_is_the_one_given():
    seen = []
    plan = planner.plan(planner.load("sample:transformer"), "778MiB", effort=0.02, progress=seen.append)
    assert plan.fits
    assert plan.lower_bound_us <= plan.time_us
    assert not [progress for progress in seen if progress.peak_bytes < plan.peak_bytes]


def test_the_same_input_gives_the_same_plan():
    first, second = (planner.plan(planner.load("sample:transformer"), "45%", effort=0.2) for _ in range(2))
    assert first.to_json() == second.to_json()


def test_a_largest_slowdown_buys_the_lowest_peak_within_it():
    plan = planner.plan(planner.load(chain(10)), max_slowdown="10%")
    assert plan.time_us == 22
    assert plan.peak_bytes == plan.baseline.peak_bytes - 2 * SIZE


def test_a_slowdown_that_always_marks_exceed_is_said():
    source = graph([op("h = sin x", recompute="always"), "y = sin h"], ["dx = mul h dy"])
    assert "more time than the slowdown allows" in planner.plan(source, max_slowdown="1%").notes[-1]


def test_a_stopped_search_gives_its_best_plan_so_far():
    def stop_once_it_fits(progress):
        if progress.peak_bytes <= budget_bytes:
            control.stop.set()

    problem = problem_of(chain(60))
    budget_bytes, control = 12 * SIZE, Control(effort=1000, stop=Event(), progress=stop_once_it_fits)
    plan = make_plan(problem, budget_bytes, control=control)
    assert plan.fits
    assert "stopped early" in plan.notes[-1]


def test_a_write_in_backward_does_not_stop_its_storage_being_made_again():
    forward = [op("h = sin x", recompute="always"), "y = sum h"]
    backward = [op("scale: = mul_ h dy", writes=["h"]), "dx = cos h"]
    assert planner.plan(graph(forward, backward)).schedule.backward == ("h", "scale", "dx")


@pytest.mark.parametrize("budget", [None, 5 * SIZE])
def test_a_forward_op_that_only_backward_reads_waits_for_its_reader(budget):
    forward = ["r1 = cos x", "r2 = tan x", "r3 = exp x", "y = sum x"]
    backward = ["d3 = mul r3 dy", "d2 = mul r2 d3", "dx = mul r1 d2"]
    plan = planner.plan(planner.load(document(forward, backward)), budget)
    assert plan.schedule.backward[-5:] == ("d3", "r2", "d2", "r1", "dx")
    assert plan.recomputed == []


def test_a_tiny_graphs_lowest_peak_is_proved():
    for seed in range(15):
        plan = planner.plan(planner.load(random_document(seed, 4, FEATURES - {"always"})), "min")
        assert plan.peak_bytes == plan.lower_bound_bytes, seed
