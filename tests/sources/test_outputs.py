import json

import pytest

import planner
from planner.text import check_not_input, sample_path
from tests.cli.commands import run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    for name in ("train.py", "layers.py", "graph.json", "model/config.json", "plan.json"):
        (tmp_path / name).write_text("kept")
    (tmp_path / "soft").symlink_to("train.py")
    (tmp_path / "hard").hardlink_to(tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("source", "output"),
    [
        *((f"train.py{ending}", "train.py") for ending in ("", ":", ":build", "::build", ":::build()", ":a:b.py")),
        ("./model/../train.py::build", "soft"),
        ("train.py::build", "hard"),
        ("graph.json", "absent/../graph.json"),
        ("model/", "model/config.json"),
    ],
)
@pytest.mark.parametrize("command", ["import -o", "plan --dot", "fit --device t4 -o", "estimate --html"])
def test_no_spelling_lets_an_output_replace_the_source(command, source, output, folder):
    assert "is the input too" in run(*command.split(), output, source, code=2).stderr


def test_a_module_that_the_script_may_import_is_not_replaced(folder):
    assert "holds code or weights" in run("import", "train.py", "-o", "layers.py", code=2).stderr


def test_a_sample_is_not_replaced():
    with pytest.raises(planner.InputError, match="is the input too"):
        check_not_input(sample_path("mlp"), "sample:mlp")


def test_an_earlier_output_is_replaced(folder):
    run("plan", "sample:mlp", "-o", "plan.json")
    assert "schedule" in json.loads((folder / "plan.json").read_text())


def test_the_page_of_the_python_estimate_does_not_replace_the_source(folder):
    with pytest.raises(planner.InputError, match="is the input too"):
        planner.estimate("model", html="model/config.json")


def test_the_external_weights_of_an_onnx_model_are_not_replaced(folder):
    onnx, numpy = pytest.importorskip("onnx"), pytest.importorskip("numpy")
    weight = onnx.numpy_helper.from_array(numpy.ones(1024, "float32"), "w")
    result = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1024])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Sin", ["w"], ["y"])], "net", [], [result], [weight])
    onnx.save(onnx.helper.make_model(graph), "net.onnx", save_as_external_data=True, location="weights")
    assert "is the input too" in run("import", "net.onnx", "-o", "weights", code=2).stderr
