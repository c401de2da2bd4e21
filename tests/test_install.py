"""An install leaves a project's own `cli` and `planner` alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(folder, *command):
    env = os.environ | {"PYTHONPATH": "."}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True).stdout


def test_the_names_of_our_other_folders_are_not_claimed(tmp_path):
    code = "from importlib.util import find_spec; print(find_spec('cli'), find_spec('sample_graphs'))"
    assert run(tmp_path, sys.executable, "-c", code) == "None None\n"


@pytest.mark.parametrize("theirs", ["cli.py", "planner.py"])
def test_the_command_is_ours_whatever_the_project_holds(tmp_path, theirs):
    (tmp_path / theirs).write_text("raise SystemExit('theirs ran')")
    assert "Peak memory" in run(tmp_path, Path(sys.executable).with_name("recompute"), "plan", "sample:mlp")


def test_a_project_with_its_own_planner_imports_both(tmp_path):
    (tmp_path / "planner.py").write_text("WHOSE = 'theirs'")
    code = "import recompute_planner as rp, planner; print(planner.WHOSE, rp.plan(rp.load('sample:mlp')).status)"
    assert run(tmp_path, sys.executable, "-c", code) == "theirs optimal\n"


def test_a_project_with_its_own_planner_trains_within_a_budget(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "planner.py").write_text("raise ImportError('theirs')")
    code = (
        "import recompute_planner as rp, torch; model = rp.torch.apply(torch.nn.Linear(2, 1), 'min'); "
        "model(torch.ones(2)).backward(); print(model.weight.grad.tolist())"
    )
    assert run(tmp_path, sys.executable, "-c", code) == "[[1.0, 1.0]]\n"


@pytest.mark.parametrize("names", [("planner", "recompute_planner"), ("recompute_planner", "planner")])
def test_both_names_give_the_same_modules(tmp_path, names):
    code = "import {0}.text as a, {1}.text as b, {0}, {1}; print(a is b, {0}.BudgetError is {1}.BudgetError)"
    assert run(tmp_path, sys.executable, "-c", code.format(*names)) == "True True\n"
