import pytest

import planner
from planner.analysis.explain import _request_behind, explain_name, explain_peak
from planner.pipeline.planning import plan_for
from planner.pipeline.request import Request
from planner.solvers.task import Control
from tests.builders import document, op, problem_of
from tests.layered import stack

QUICK = Control(effort=0)


def explained(source, name=None, budget=None, **settings):
    goal = Request(budget, control=QUICK)
    plan = plan_for(problem_of(source, **settings), goal)
    return explain_peak(plan) if name is None else explain_name(plan, name, goal)


def test_repeated_layers_are_one_row_and_the_rows_add_up_to_the_peaks():
    found = explained(stack(4))
    layers = found["live"][0]
    assert (layers["name"], layers["layers"], layers["added_us"]) == ("layers.*", 4, 4)
    assert {part["name"] for part in layers["parts"]} == {"up", "act", "down"}
    assert sum(part["bytes"] for part in layers["parts"]) == layers["bytes"]
    assert sum(row["bytes"] for row in found["live"]) == found["peak_bytes"]
    assert sum(row["baseline_bytes"] for row in found["live"]) == 8700


def test_a_saved_value_has_a_reason_and_the_price_of_recomputing_it():
    found = explained(stack(), "up0")
    [value], [other] = found["values"], found["alternatives"]
    assert value["fate"] == "saved"
    assert "only cheap ops" in " ".join(value["why"])
    assert (other["option"], other["pattern"]) == ("--recompute", "name:up0")
    assert other["change"] == {"peak_bytes": -1000, "saved_bytes": -1000, "time_us": 2}


def test_a_recomputed_value_has_the_price_of_keeping_it():
    [other] = explained(stack(), "act0")["alternatives"]
    assert (other["option"], other["change"]["peak_bytes"], other["change"]["time_us"]) == ("--keep", 1000, -1)


def test_under_a_budget_the_other_choice_is_planned_for_the_same_budget():
    # 1,000 B must go. With act0 kept, act1 goes in its place, at the same price.
    source = stack(3)
    name = plan_for(problem_of(source), Request(5600, control=QUICK)).recomputed[0]
    [other] = explained(source, name, 5600)["alternatives"]
    assert (other["fits"], other["change"]["time_us"]) == (True, 0)
    assert (other["no_longer_recomputed"], len(other["now_recomputed"])) == ([name], 1)


def test_a_module_gets_both_choices():
    found = explained(stack(), "layers.1")
    assert {value["name"] for value in found["values"]} == {"up1", "act1", "down1"}
    assert [other["option"] for other in found["alternatives"]] == ["--keep", "--recompute"]


@pytest.mark.parametrize(
    ("name", "fate", "why"),
    [
        ("x", "input", "live throughout"),
        ("mask", "saved", "is random and not replayable"),
        ("flat", "saved", "a view of mask"),
        ("a", "temporary", "Backward does not read it"),
        ("idle", "unused", "feeds no result"),
        ("y", "output", "to the end"),
        ("dx", "gradient", "to the end"),
    ],
)
def test_what_the_planner_cannot_change_has_no_alternative(name, fate, why):
    forward = [op("mask = rand x", random=True), "flat = view mask", "idle = sin x", "a = mul x flat", "y = neg a"]
    found = explained(document(forward, ["dx = mul flat dy"]), name)
    assert (found["values"][0]["fate"], found["alternatives"]) == (fate, [])
    assert why in " ".join(found["values"][0]["why"])


def test_an_override_is_named_as_the_reason():
    assert "matches --keep" in " ".join(explained(stack(), "act0", keep=["gelu"])["values"][0]["why"])


def test_an_impossible_choice_is_reported_and_not_raised():
    forward = ["a = add x buffer", op("update: = add_ buffer", writes=["buffer"]), "y = sin a"]
    [other] = explained(document(forward, ["dx = mul a dy"]), "a")["alternatives"]
    assert "changes in place" in other["error"]


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(planner.InputError, match='Did you mean "down1"'):
        explained(stack(), "dwon1")


def test_a_plan_file_is_compared_under_the_goal_that_it_had():
    graph = planner.load(stack())
    cut, plain = planner.plan(graph), {"schedule": planner.plan(graph, "100%").to_json()["schedule"]}
    assert _request_behind(planner.check(graph, cut), Request(control=QUICK)).budget is None
    assert _request_behind(planner.check(graph, plain), Request(control=QUICK)).budget == cut.baseline.peak_bytes


def test_logits_and_the_optimizer_are_named_as_beyond_help():
    wide, weight = {"shape": [8, 8192], "dtype": "int8"}, {"shape": [4, 8192], "dtype": "int8"}
    source = document(
        ["logits = matmul x w", "loss = cross_entropy logits"],
        ["dlogits = cross_entropy_grad logits dloss", "dw = matmul x dlogits"],
        {"logits": wide, "dlogits": wide, "w": weight, "dw": weight},
        parameters=["w"],
    )
    obstacles = {entry["kind"]: entry for entry in explained(source, optimizer="adam")["obstacles"]}
    assert obstacles["logits"]["bytes"] == 2 * 8 * 8192 + 100
    assert "chunks" in obstacles["logits"]["remedy"]
    assert obstacles["optimizer state"]["bytes"] == 2 * 4 * 8192


@pytest.mark.parametrize(("op_type", "kind"), [("softmax", "attention scores"), ("log_softmax", "logits")])
def test_a_square_loss_is_not_taken_for_attention(op_type, kind):
    source = document(["a = sin x", f"b = {op_type} a", "y = sum b"], sizes=dict.fromkeys("ab", "int8[2, 1024, 1024]"))
    assert [entry["kind"] for entry in explained(source)["obstacles"]] == [kind]


def test_the_peak_and_a_value_are_told_by_line_of_code():
    source = stack(4)
    for entry in source["forward"]:
        if entry["outputs"][0].startswith("up"):
            entry["attrs"] = {"source": "net.py:7"}
    found = explained(source)
    up = next(part for part in found["live"][0]["parts"] if part["name"] == "up")
    assert [(line["source"], line["bytes"]) for line in found["lines"]] == [("net.py:7", up["bytes"])]
    assert [row["source"] for row in found["live"]][:2] == ["net.py:7", None]
    assert explained(source, "up0")["values"][0]["source"] == "net.py:7"
