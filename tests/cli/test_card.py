"""The card of --device as a budget, and as the measure of a peak."""

import pytest

import planner
from tests.cli.commands import QUICK, TRANSFORMER, printed_json, report, run, saved
from tests.layered import growing

T4 = ("--device", "t4")
TOO_LARGE = (TRANSFORMER, *T4, "--dim", "batch=1024")
T4_LEAVES = planner.text.parse_size("13GiB"), planner.text.parse_size("13.2GiB")  # of 14.56


def is_what_a_t4_leaves(budget_bytes):
    return T4_LEAVES[0] < budget_bytes < T4_LEAVES[1]


@pytest.mark.parametrize("command", ["plan", "plan --modules", "explain", "fit"])
def test_the_budget_device_is_what_the_card_leaves(command):
    found = printed_json(*command.split(), TRANSFORMER, *T4, "--budget", "Device", *QUICK)
    assert is_what_a_t4_leaves(found["budget_bytes"])
    assert not any("t4" in note for note in found["notes"])


def test_an_estimate_takes_the_same_budget():
    torch = pytest.importorskip("torch")
    found = planner.estimate(torch.nn.Linear(4, 4), torch.ones(2, 4), device="t4", budget="device")
    assert found.budget_bytes == planner.plan(planner.load("sample:mlp"), "device", device="t4").budget_bytes


def test_a_sharded_graph_leaves_room_for_the_collectives():
    from planner.importing.sharding import sharded

    graph = planner.load(TRANSFORMER)
    whole, shard = (planner.plan(each, "device", device="t4", effort=0) for each in (graph, sharded(graph, 2, False)))
    assert whole.budget_bytes - shard.budget_bytes == pytest.approx(2**30, rel=0.1)


def test_fit_needs_only_the_card():
    assert is_what_a_t4_leaves(printed_json("fit", TRANSFORMER, *T4, *QUICK)["peak_bytes"])
    assert "--device t4, or a --budget" in run("fit", TRANSFORMER, code=2).stderr


def test_the_report_of_fit_names_the_models_own_limit(tmp_path):
    graph = saved(tmp_path, growing(meta={"largest_dims": {"batch": 512}}))
    assert "takes a batch of at most 512" in report("fit", graph, *T4)


def test_rates_are_no_card():
    error = run("plan", TRANSFORMER, "--budget", "device", "--device", "100TFLOPS,900GB/s", code=1).stderr
    assert "has no memory size" in error


@pytest.mark.parametrize("command", ["plan", "plan --checkpoint layers.0", "explain", "inspect", "frontier"])
def test_a_peak_above_the_cards_memory_is_told(command):
    arguments = (*command.split(), *TOO_LARGE, *(() if command == "inspect" else QUICK))
    assert "does not fit on the t4" in report(*arguments)
    assert any("of its 14.56 GiB" in note for note in printed_json(*arguments)["notes"])


def test_check_and_fit_tell_it_too(tmp_path):
    run("plan", *TOO_LARGE, *QUICK, "-o", tmp_path / "plan.json")
    assert "does not fit on the t4" in report("check", TRANSFORMER, tmp_path / "plan.json")
    assert "does not fit on the t4" in report("fit", TRANSFORMER, *T4, "--budget", "80GiB", *QUICK)


def test_no_card_is_spoken_of_unless_one_is_named():
    assert "does not fit" not in report("plan", TRANSFORMER, "--dim", "batch=4096", *QUICK)
