import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import planner
from cli.main import recompute
from planner.importing.locating import read_source_json
from tests.builders import document

CONVOLUTION = document(
    ["y = conv2d x w"], sizes={"x": "float32[batch,3,8,8]", "w": "float32[3,3,1,1]", "y": "float32[batch,3,8,8]"}
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "graphs").mkdir()
    (tmp_path / "model.json").write_text(json.dumps(CONVOLUTION))
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04\xff")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("planner.importing.child.run_in_child", lambda *_, **__: pytest.fail("started an importer"))
    return tmp_path


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("modle.json", {"batch": 2}, 'no such file. Did you mean "model.json"'),
        ("model.jsn", {}, 'no such file. Did you mean "model.json"'),
        ("graphs/mlp", {"batch": 2}, "no such file.$"),
        ("org/llama-3.1-8B", {}, "no such file. For a Hugging Face model of that name, add --batch and --seq"),
        ("train.py:build", {"batch": 2}, "train.py: no such file"),
        ("net.onnx", {}, "no such file"),
        ("graphs", {}, "has no config.json"),
        ("model.pt", {}, "holds weights, not a graph"),
        ("model.json", {"seq": 2}, 'no dimension is named "seq"'),
        ("model.json", {"dtype": "bf16"}, "--dtype does not apply"),
        ("model.json", {"bach": 2}, 'Did you mean "batch"'),
        ("model.json", {"batch": 0}, "batch must be a whole number"),
    ],
)
def test_source_that_cannot_be_read_starts_no_importer(folder, source, options, message):
    with pytest.raises(planner.InputError, match=message):
        planner.load(source, **options)


def test_only_a_configuration_may_hold_infinity(folder):
    (folder / "config.json").write_text('{"model_type": "mamba2", "time_step_limit": [0, Infinity]}')
    assert read_source_json("config.json")["time_step_limit"] == [0, float("inf")]
    (folder / "config.json").write_text('{"values": {"x": {"bytes": Infinity}}}')
    with pytest.raises(planner.InputError, match="not a JSON number"):
        planner.load("config.json")


def test_graph_file_gets_no_default_workspace(folder):
    assert planner.load("model.json").forward[0].workspace_bytes == 0


def test_graph_file_loads_no_framework(folder):
    code = "import planner, sys; planner.load('model.json'); print(*{'torch', 'jax', 'onnx', 'numpy'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_import_writes_a_graph_with_the_batch_as_its_default(folder):
    assert CliRunner().invoke(recompute, ["import", "model.json", "--batch", "5", "-o", "out.json.gz"]).exit_code == 0
    assert planner.load("out.json.gz").dims == {"batch": 5}


@pytest.mark.parametrize("command", ["import", "plan"])
def test_no_command_overwrites_the_script(folder, command):
    (folder / "train.py").write_text("kept")
    assert CliRunner().invoke(recompute, [command, "train.py:build", "-o", "train.py"]).exit_code == 2
    assert (folder / "train.py").read_text() == "kept"
