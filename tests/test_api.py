import json
import re
import subprocess
import sys

import pytest

import planner
from tests.builders import chain, document, op

CHAIN = planner.load(chain(8))


def test_a_graph_loads_from_a_path_or_a_document(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(json.dumps(chain(8)))
    assert planner.load(path) == planner.load(str(path)) == CHAIN


def test_text_has_every_name_that_a_release_documented():
    released = """
        page_text graph_text schema_text write_text check_writable parse_size parse_share means_lowest parse_device
        DEVICES optimizer_named OPTIMIZERS format_bytes format_time format_change counted listed printable base_name
        verdicts goal_text miss_text split_sentences sample_path sample_paths
    """
    assert [name for name in released.split() if not hasattr(planner.text, name)] == []


def test_without_a_budget_there_is_no_bound():
    plan = planner.plan(CHAIN)
    assert (plan.solver, plan.budget_bytes, plan.lower_bound_us, plan.fits) == ("mincut", None, None, True)
    assert (plan.baseline.peak_bytes, plan.baseline.saved_bytes, plan.baseline.time_us) == (1100, 700, 16)


@pytest.mark.parametrize(("budget", "budget_bytes"), [(880, 880), ("880", 880), ("80%", 880), ("1 KB", 1000)])
def test_a_budget_is_bytes_a_size_or_a_share(budget, budget_bytes):
    plan = planner.plan(CHAIN, budget, effort=0.1)
    assert plan.baseline.time_us <= plan.lower_bound_us <= plan.time_us
    assert plan.peak_bytes <= plan.budget_bytes == budget_bytes


def test_a_budget_that_cannot_be_met_raises_nothing_and_gives_the_lowest_peak():
    plan = planner.plan(CHAIN, 300, effort=0.1)
    assert (plan.fits, plan.status, plan.peak_bytes) == (False, "infeasible", 500)


def test_the_same_input_gives_the_same_plan():
    assert planner.plan(CHAIN, "60%", effort=0.2).to_json() == planner.plan(CHAIN, "60%", effort=0.2).to_json()


def test_no_time_at_all_still_gives_a_valid_plan():
    plan = planner.plan(CHAIN, "min", time_limit=0)
    assert planner.check(CHAIN, plan).peak_bytes == plan.peak_bytes
    assert any("stopped early" in note for note in plan.notes)


def test_a_saved_plan_replays_under_its_own_dimensions(tmp_path):
    graph = planner.load(document(["y = sin x"], sizes={"y": "int8[batch]"}))
    planner.plan(graph, dims={"batch": 50}).save(tmp_path / "plan.json")
    assert planner.check(graph, tmp_path / "plan.json").peak_bytes == 150
    assert planner.check(graph, tmp_path / "plan.json", dims={"batch": 70}).peak_bytes == 170


def test_unbound_dimensions_are_counted_and_warned_of():
    plan = planner.plan(planner.load(document(["y = sin x"], sizes=dict.fromkeys("xy", "int8[batch]"))))
    assert plan.unbound_values == 2
    assert re.search("says nothing about real memory.*--dim batch=N", plan.notes[0])


def test_a_plan_for_another_graph_is_refused():
    with pytest.raises(planner.InvalidSchedule, match="made for another graph"):
        planner.check(planner.load(chain(8, "cos")), planner.plan(CHAIN))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "a budget is a whole number of bytes"),
        ({"budget": 0.6}, '"60%"'),
        ({"budget": float("nan")}, "a budget is a whole number of bytes"),
        ({"solver": "exakt"}, 'Did you mean "exact"?'),
        ({"solver": "exact"}, "needs a budget"),
        ({"budget": "min", "max_slowdown": "10%"}, "not both"),
        ({"effort": -1}, "effort must be from 0"),
        ({"time_limit": float("nan")}, "a time limit is a number of seconds"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(planner.InputError, match=re.escape(message)):
        planner.plan(CHAIN, **options)


def test_a_document_in_place_of_a_graph_says_what_to_do():
    with pytest.raises(TypeError, match=r"planner\.load"):
        planner.plan(chain(2))


ODD_GRAPHS = {
    "no_ops": {"values": {}, "backward": []},
    "input_is_output": {"values": {"x": "int8[4]"}, "inputs": ["x"], "outputs": ["x"], "backward": []},
    "grad_output_is_gradient": document(["y = sin x"], sizes={"dy": 5}, grad_outputs=["dy"], gradients=["dy"]),
    "no_bytes": document(["a = sin x", "y = sin a"], ["dx = mul a dy"], dict.fromkeys(("x", "a", "y", "dy", "dx"), 0)),
    "no_time": document([op("a = sin x", time_us=0), op("y = sin a", time_us=0)], [op("dx = mul a dy", time_us=0)]),
    "only_views": document(["v = view x", "y = view v"], ["dx = view dy"]),
    "only_backward": document([], ["a = sin dy", "dx = mul a x"]),
}


@pytest.mark.parametrize("name", ODD_GRAPHS)
def test_a_graph_with_nothing_to_gain_is_planned_by_every_solver(name):
    graph = planner.load(ODD_GRAPHS[name])
    for options in ({}, {"budget": "min"}, {"budget": 0}, {"max_slowdown": 0}, {"budget": "min", "solver": "exact"}):
        plan = planner.plan(graph, effort=0.1, **options)
        assert (plan.peak_bytes, plan.time_us) == (plan.baseline.peak_bytes, plan.baseline.time_us), options


def test_every_public_name_exists():
    assert [getattr(planner, name).__name__ for name in planner.__all__] == planner.__all__


def test_help_imports_nothing_heavy():
    code = "import sys, cli.main\ntry: cli.main.main()\nexcept SystemExit: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert "click" in done.stderr.split()
    assert not {"numpy", "networkx", "ortools", "rich", "torch", "jax", "paddle", "onnx"} & set(done.stderr.split())


def test_the_answers_are_public_and_agree_with_the_plan():
    graph = planner.load("sample:transformer")
    plan = planner.plan(graph, "60%", effort=0)
    assert sum(row["bytes"] for row in planner.explain(plan).to_json()["live"]) == plan.peak_bytes
    assert max(planner.inspect(plan).live_bytes) == plan.peak_bytes
    assert max(planner.inspect(graph).live_bytes) == plan.baseline.peak_bytes
    assert planner.frontier(plan, points=2, effort=0).quickest_within(plan.peak_bytes).time_us <= plan.time_us
    assert planner.plan_modules(graph, checkpoint="layers.0", effort=0).modules == ["layers.0"]
    found = planner.fit(graph, plan.peak_bytes, "batch", effort=0)
    assert found.largest_without_plan < graph.dims["batch"] <= found.largest


def test_the_version_is_the_installed_one():
    from importlib.metadata import version

    assert planner.__version__ == version("recompute-planner")
