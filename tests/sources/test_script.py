"""Each test starts a child process, as the command does."""

import json
import subprocess
import sys

import pytest

import planner

TRAIN = """
import torch
from cli import WIDTH

print("loading")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))

    def forward(self, x, target):
        from planner import SCALE

        return (SCALE * self.layers(x) - target).square().mean()


def build(batch=4):
    return Net().cuda(), {"x": torch.ones(batch, WIDTH), "target": torch.ones(batch, 1)}
"""


def write(folder, text, name="train.py"):
    (folder / name).write_text(text)
    return str(folder / name)


def test_script_with_its_own_cli_and_planner_modules_imports_to_standard_output(tmp_path):
    pytest.importorskip("torch")
    write(tmp_path, "WIDTH = 8", "cli.py")
    write(tmp_path, "SCALE = 2", "planner.py")
    command = [sys.executable, "-m", "cli.main", "import", f"{write(tmp_path, TRAIN)}:build", "--batch", "6"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    graph = json.loads(done.stdout)
    assert graph["dims"] == {"batch": 6}
    assert graph["values"]["x"]["shape"] == ["batch", 8]
    assert "loading" in done.stderr


def test_script_may_return_a_jax_function(tmp_path):
    pytest.importorskip("jax")
    text = (
        "import jax.numpy as jnp\nbuild = lambda: (lambda w, x: jnp.sin(x @ w).sum(), (jnp.ones((3, 2)), jnp.ones(3)))"
    )
    graph = planner.load(write(tmp_path, text))
    assert [graph.values[name].shape for name in graph.gradients] == [(3, 2)]


# The word jax in these scripts spares each of them the loading of PyTorch.
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def biuld(): pass", 'no function "build". Did you mean "biuld"'),
        ("def build():\n    return 1 / 0", "train.py, line 2: ZeroDivisionError"),
        ("def build(:", r"SyntaxError.*train.py, line 1"),
        ("def build(): pass", "expected a PyTorch model or a JAX function"),
        ("import sys; sys.exit(2)", "the script exits while it is loaded"),
        ("import os; os._exit(7)", "stopped early, with exit code 7"),
        ("import sys; sys.modules['jax'] = None; import jax", r'pip install "\.\[jax\]"'),
    ],
)
def test_failing_script_gets_one_plain_message(tmp_path, text, message):
    with pytest.raises(planner.PlannerError, match=message):
        planner.load(write(tmp_path, f"{text}  # jax") + ":build")


def test_a_graph_names_no_folder_of_its_script(tmp_path):
    pytest.importorskip("torch")
    (folder := tmp_path / "client work").mkdir()
    text = "import torch\ndef build(): return torch.nn.Linear(8, 8), torch.ones(4, 8)"
    graph = planner.load(write(folder, text) + "::build", static=True)
    assert graph.meta["source"] == "train.py::build"
    assert "client" not in planner.text.graph_text(graph)
