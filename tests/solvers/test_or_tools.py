"""Without OR-Tools, planning works, and what needs it says how to get it."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import planner
from planner.solvers import or_tools
from tests.builders import chain, document, op
from tests.layered import stack

HOW_TO_GET = r'pip install "\.\[exact\]"'


@pytest.fixture
def replace_or_tools(monkeypatch):
    """With None, or with what stands for the package."""

    def replace(package):
        for name in [name for name in sys.modules if name.startswith("ortools.")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "ortools", package)
        or_tools._why_unusable.cache_clear()

    yield replace
    or_tools._why_unusable.cache_clear()


def output_of(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_process_that_never_had_it_gives_every_answer():
    code = """
import sys
sys.modules["ortools"] = None
import planner
for name in ("mlp", "transformer"):
    graph = planner.load(f"sample:{name}")
    plans = [planner.plan(graph, effort=0.05, **goal) for goal in ({}, {"budget": "min"}, {"max_slowdown": 0.1})]
    plans += planner.frontier(graph, points=2, effort=0.1).points
    plans += [planner.explain(graph, budget="90%", effort=0.05).plan]
    plans += [planner.plan(graph, "90%", split=True, effort=0.05)]
    print(all(plan.fits for plan in plans))
print(planner.plan_modules(graph, checkpoint="layers.0", effort=0).modules)
"""
    assert output_of(code) == "True\nTrue\n['layers.0']\n"


def test_apply_never_loads_it_so_its_plans_cannot_depend_on_it():
    """The step has so few ops that a longer search would hand it to the exact solver."""
    pytest.importorskip("torch")
    code = """
import sys, torch, planner
from torch import nn
layers = (nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3))
model = planner.torch.apply(nn.Sequential(*layers), "min")
for _ in range(3):
    model(torch.randn(256, 32)).square().mean().backward()
    model.zero_grad()
print(bool(planner.torch.report(model).plan.recomputed), "ortools" in sys.modules)
"""
    assert output_of(code) == "True False\n"


def test_only_the_bound_of_a_larger_graph_is_weaker_without_it(replace_or_tools):
    graph = planner.load(chain(16))
    helped = planner.plan(graph, 700, effort=0.2)
    replace_or_tools(None)
    alone = planner.plan(graph, 700, effort=0.2)
    assert (alone.schedule, alone.notes) == (helped.schedule, ())
    assert alone.lower_bound_us < helped.lower_bound_us


def test_the_exact_solver_and_the_choice_of_modules_say_how_to_get_it(replace_or_tools):
    replace_or_tools(None)
    for split in (False, True):
        with pytest.raises(planner.PlannerError, match=f"exact solver needs OR-Tools.* not installed.*{HOW_TO_GET}"):
            planner.plan(planner.load("sample:mlp"), "min", solver="exact", split=split)
    with pytest.raises(planner.PlannerError, match=f"choosing modules .* not installed.*{HOW_TO_GET}"):
        planner.plan_modules(planner.load(stack(4)), 5000)


def test_an_always_that_only_the_exact_solver_can_honour_says_how_to_get_it(replace_or_tools):
    forward = [op("a = sin x", recompute="always"), op("w = add_ x", writes=["x"]), "y = mul a w"]
    graph = planner.load(document(forward, ["b = cos a", "dx = mul b dy"]))
    assert "b" in planner.plan(graph).schedule.forward
    replace_or_tools(None)
    with pytest.raises(planner.InputError, match=f'"a" is marked "always".*{HOW_TO_GET}'):
        planner.plan(graph)


def test_a_tiny_graph_whose_lowest_peak_is_in_doubt_says_what_could_settle_it(replace_or_tools):
    in_doubt, settled = planner.load("sample:mlp"), planner.load(chain(4))
    assert not any("OR-Tools" in note for note in planner.plan(in_doubt, "min", effort=0.05).notes)
    replace_or_tools(None)
    assert 'pip install ".[exact]"' in planner.plan(in_doubt, "min", effort=0.05).notes[-1]
    assert not any("OR-Tools" in note for note in planner.plan(settled, "min", effort=0.05).notes)


@pytest.mark.parametrize(("version", "reason"), [("9.7.2996", r"too old here \(9\.7"), ("10.0.1", "failed to import")])
def test_one_that_is_old_or_broken_is_done_without(replace_or_tools, tmp_path, version, reason):
    (tmp_path / "sat.py").write_text("raise RuntimeError('made for another protobuf')")
    replace_or_tools(SimpleNamespace(__version__=version, __path__=[str(tmp_path)], __spec__=None))
    graph = planner.load("sample:mlp")
    assert planner.plan(graph, "min", effort=0.05).recomputed
    with pytest.raises(planner.PlannerError, match=f"{reason}.*{HOW_TO_GET}"):
        planner.plan(graph, "min", solver="exact")


def test_the_extra_brings_a_version_that_is_accepted():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["exact"] == ["ortools>={}.{}".format(*or_tools._OLDEST)]
    assert not any("ortools" in requirement for requirement in project["dependencies"])
